// An optimizer's rule whose step is written in Python.

#include "train/optimizers/rule.h"
#include "python/binding.h"

namespace guardbit::python {
namespace {

using Covers = std::function<bool(std::string name, Shape shape)>;
/// lr, t, beta1, beta2, eps and the parameter's own weight decay.
using Numbers = std::tuple<double, int64_t, double, double, double, double>;
/// From the weights, the gradient and the state, to the new weights and state in the same shape.
using PythonStep =
    std::function<Tensors(std::string name, Tensors tensors, Numbers, uint64_t seed)>;

OptimizerRule rule_of(const std::string& title, const std::string& name,
                      const std::vector<std::tuple<std::string, bool>>& state,
                      const std::vector<std::string>& flags, bool takes_whole, const Covers& covers,
                      const PythonStep& step) {
  OptimizerRule rule{.name = name, .title = title, .flags = flags, .takes_whole = takes_whole};
  for (const auto& [kept, is_divisor] : state) {
    rule.state.push_back(
        {kept, rule.state.empty() ? &Formats::first_moment : &Formats::second_moment, is_divisor});
  }
  if (covers)
    rule.covers = [covers](const Module&, const Parameter& p) { return covers(p.name, p.shape); };
  rule.step = [step](const OptimizerRule::Piece& piece, const OptimizerRule::Step& now) {
    Tensors given{piece.weights, piece.gradient};
    given.insert(given.end(), piece.state.begin(), piece.state.end());
    // Copies, since Python may return or keep one of those that are about to be overwritten.
    for (Tensor& x : given) x = x.to(cpu()).clone();
    const OptimizerOptions& o = now.options;
    const Tensors found =
        step(piece.parameter->name, std::move(given),
             {now.lr, now.t, o.beta1, o.beta2, o.eps, piece.decays ? o.weight_decay : 0},
             piece.seed.noise(0));
    piece.weights.assign(found.at(0));
    for (size_t i = 0; i < piece.state.size(); ++i) piece.state[i].assign(found.at(i + 1));
  };
  return rule;
}

}  // namespace

void define_rules(nb::module_& m) {
  using nb::arg;
  const nb::class_<OptimizerRule> rule(m, "Rule");
  m.def("own_rule", rule_of, arg(), arg(), arg(), arg(), arg(), arg().none(), arg());
}

}  // namespace guardbit::python
