// How an op that Python asks for is run: on a tape of its own, or on that of a run.

#include <algorithm>
#include <mutex>
#include <set>

#include "engine/error.h"
#include "engine/roles.h"
#include "engine/tape.h"
#include "ops/ops.h"
#include "python/binding.h"

namespace guardbit::python {
namespace {

Tensor new_handle(const Tensor& x) { return as_floating(x).broadcast(x.shape()); }

Optionals optionals(const Tensors& tensors) {
  Optionals all;
  for (const Tensor& x : tensors) all.push_back(x ? std::optional(x) : std::nullopt);
  return all;
}

// One op, on a tape of its own. No context or tape is left open between calls from Python.
class Step {
 public:
  /// The op's name and scope, what went in, and what came out.
  using Seen = std::tuple<std::string, std::string, Optionals, Optionals>;

  Step(std::string_view op, const Tensors& inputs, const std::vector<bool>& wanted, double number,
       std::vector<int64_t> integers, std::string format, const Code* code, const Recipe* recipe,
       std::string path, int reach, Key seed, bool observed) {
    const detail::Bare bare;
    detail::Frame frame{.path = std::move(path), .seed = seed_of(seed), .reach = Reach(reach)};
    frame.count_ops_in(std::make_shared<detail::Frame::Counts>());
    if (recipe != nullptr) frame.formats = recipe->at(frame.path, frame.reach);
    if (frame.formats.wide() == fp64) detail::check_product(fp64, fp64, frame.formats.accumulate);
    if (observed) {
      frame.observers =
          std::make_shared<std::vector<Observer>>(1, [this](const Event& e) { note(e); });
    }
    detail::ambient().recipe = recipe;
    detail::ambient().seed = frame.seed;
    detail::ambient().frame = std::make_shared<detail::Frame>(std::move(frame));

    Arguments arguments{{}, number, std::move(integers), std::move(format), code};
    for (size_t i = 0; i < inputs.size(); ++i) {
      // A handle for each use, so that the tape sums no two terms of one gradient.
      arguments.x.push_back(wanted.at(i) || inputs[i].owner() != nullptr ? new_handle(inputs[i])
                                                                         : inputs[i]);
      watched_.push_back(wanted.at(i) ? arguments.x[i] : Tensor());
      if (!watched_[i]) continue;
      if (!tape_) tape_.emplace();
      tape_->watch(watched_[i]);
    }
    result = run_op(op, std::move(arguments));
  }

  ~Step() {
    const detail::Bare bare;  // The collector may come in the middle of another op.
    tape_.reset();
  }
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  Optionals backward(const Tensor& dy) {
    tape_.value().backward(result, dy);
    Tensors gradients;
    for (const Tensor& x : watched_) gradients.push_back(x ? tape_->gradient(x) : x);
    return optionals(gradients);
  }

  std::vector<Seen> take_events() { return std::exchange(seen_, {}); }

  Tensor result;

 private:
  void note(const Event& e) {
    // What follows a result is the op's own business.
    const bool forward = e.pass == Pass::forward;
    seen_.emplace_back(e.op.name, e.scope, optionals(forward ? e.call.inputs : Tensors{e.call.dy}),
                       optionals(forward ? Tensors{e.results[0]} : e.results));
  }

  std::optional<Tape> tape_;
  Tensors watched_;
  std::vector<Seen> seen_;
};

// Summed wide, in order, and rounded once to the first one's format.
Tensor total(const Tensors& terms) {
  if (terms.size() == 1) return terms[0];
  const Format& format = terms.at(0).format();
  const Tensor sum = terms[0].to(wide_for(format)).clone();
  for (size_t i = 1; i < terms.size() && sum.count() > 0; ++i) {
    if (terms[i].shape() != sum.shape()) {
      refuse("a gradient has the shape {}, and its tensor {}.", to_string(terms[i].shape()),
             to_string(sum.shape()));
    }
    const Tensor term = terms[i].to(sum.device()).contiguous();
    sum.device().add(std::array{sum.array(), term.array()}, sum.array(), sum.count());
  }
  return sum.to(format);
}

// Under the context and on the tape that `train`, `compare` or `diagnose` has opened.
Tensor run_in_job(std::string_view op, const Tensors& inputs, double number,
                  std::vector<int64_t> integers, std::string format, const Code* code,
                  bool is_recording, bool is_wide, std::optional<Key> seed) {
  detail::Ambient& now = detail::ambient();
  if (now.recipe == nullptr) refuse("a model's ops must run in the thread that calls its loss.");
  const auto restore = [tape = now.tape, frame = now.frame](detail::Ambient* ambient) {
    ambient->tape = tape;
    ambient->frame = frame;
  };
  const std::unique_ptr<detail::Ambient, decltype(restore)> guard(&now, restore);
  if (!is_recording) now.tape = nullptr;
  if (seed || is_wide) now.frame = std::make_shared<detail::Frame>(*now.frame);
  if (is_wide) now.frame->formats.compute = now.frame->formats.wide();
  if (seed) {
    now.frame->seed = seed_of(*seed);
    now.frame->count_ops_in(std::make_shared<detail::Frame::Counts>());
  }
  Tensor result = run_op(op, {inputs, number, std::move(integers), std::move(format), code});
  const bool is_an_input = std::ranges::count(inputs, result.id(), &Tensor::id) > 0;
  if (!is_an_input || !is_floating(result.format())) return result;

  // A cast with nothing to do returns its input. Python gets a handle of its own, from a view that
  // takes no place among the module's ops, since other recipes do not have it.
  uint64_t& ops = *now.frame->own_ops;
  const uint64_t place = ops;
  result = reshape(result, result.shape());
  ops = place;
  return result;
}

// An op's name must outlive it.
std::string_view lasting(const std::string& name) {
  static std::mutex mutex;
  static auto& names = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return *names.insert(name).first;
}

// Each is given wide tensors and a seed. Forward returns the result, and then what it saves.
using Forward = std::function<Tensors(Tensors inputs, uint64_t seed)>;
using Backward = std::function<Optionals(Tensor dy, Tensors saved, uint64_t seed)>;

Code own_op(const std::string& name, const Forward& forward, const Backward& backward) {
  const auto widened = [](const Call& c, const Tensor& x) {
    return new_handle(x.to(c.formats.wide()));
  };
  Op op{.name = lasting(name)};
  op.forward = [=](const Call& c) {
    Tensors inputs;
    for (const Tensor& x : c.inputs) inputs.push_back(widened(c, x));
    Tensors results = forward(std::move(inputs), c.seed.noise(0));
    results.at(0) = as_floating(results.at(0)).to(c.inputs[0].device()).to(c.output);
    return results;
  };
  op.gradient = [=](const Call& c) {
    Tensors gradients;
    for (const std::optional<Tensor>& x :
         backward(widened(c, c.dy), {c.outputs.begin() + 1, c.outputs.end()}, c.seed.noise(1))) {
      gradients.push_back(x ? x->to(c.dy.device()) : Tensor());
    }
    return gradients;
  };
  return {[op](const Tensors& tensors) {
    std::vector<Input> inputs;
    for (const Tensor& x : tensors) inputs.push_back({x, Role::compute, false});
    return apply(op, inputs)[0];
  }};
}

}  // namespace

void define_steps(nb::module_& m) {
  using nb::arg;
  const nb::call_guard<Released> released;
  const nb::class_<Code> code(m, "Code");
  nb::class_<Step>(m, "Step")
      .def(nb::init<std::string_view, const Tensors&, const std::vector<bool>&, double,
                    std::vector<int64_t>, std::string, const Code*, const Recipe*, std::string, int,
                    Key, bool>(),
           arg(), arg(), arg(), arg(), arg(), arg(), arg().none(), arg().none(), arg(), arg(),
           arg(), arg(), released)
      .def_prop_ro("result", [](const Step& step) { return step.result; })
      .def("backward", &Step::backward, released)
      .def("take_events", &Step::take_events);
  m.def("run_in_job", run_in_job, arg(), arg(), arg(), arg(), arg(), arg().none(), arg(), arg(),
        arg().none(), released);
  m.def("needs_gradient", needs_gradient);
  m.def("own_op", own_op);
  m.def("total", total, released);
}

}  // namespace guardbit::python
