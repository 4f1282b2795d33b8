#include "train/warnings.h"

#include <algorithm>

#include "engine/error.h"

namespace guardbit {
namespace {

bool has_short_range(const Format& f) { return f.exponent_bits < fp32.exponent_bits; }
bool has_few_digits(const Format& f) { return f.fraction_bits < fp32.fraction_bits; }

bool gradients_can_underflow(const Formats& f) {
  return has_short_range(f.compute) || has_short_range(f.residual) ||
         has_short_range(f.matmul.dgrad_grad) || has_short_range(f.matmul.wgrad_grad) ||
         has_short_range(f.reduce) || has_short_range(f.grads);
}

class Warnings {
 public:
  template <class... Args>
  void add(bool applies, fmt::format_string<Args...> text, Args&&... args) {
    if (!applies) return;
    std::string line = fmt::format(text, std::forward<Args>(args)...);
    if (std::find(lines.begin(), lines.end(), line) == lines.end())
      lines.push_back(std::move(line));
  }

  std::vector<std::string> lines;
};

void warn_about_training(Warnings& w, const Formats& f, const Settings& s) {
  w.add(
      has_few_digits(f.weights),
      "Trained weights are {}: an update smaller than about {:.2g} of its weight is rounded away. "
      "weights=fp32 keeps it.",
      f.weights.name, unit_roundoff(f.weights));
  w.add(has_short_range(f.second_moment),
        "Adam's second moment is {}, which flushes the squares of small gradients to zero. The run "
        "is likely to diverge; moments=fp32 cures it.",
        f.second_moment.name);
  w.add(!has_short_range(f.second_moment) && 1 - s.betas[1] < unit_roundoff(f.second_moment),
        "Adam's second moment is {}, too coarse for beta2 = {}: it cannot decay, and stalls below "
        "its true value. moments.second=fp32 cures it.",
        f.second_moment.name, s.betas[1]);
  w.add(has_few_digits(f.grads) && s.batch > *s.micro_batch,
        "Gradients are summed over micro-batches in {}, with a rounding for each. grads=fp32 "
        "avoids that.",
        f.grads.name);
}

}  // namespace

std::vector<std::string> recipe_warnings(const Assembly& a, const Recipe& recipe, const Settings& s,
                                         bool training) {
  Warnings w;
  bool can_underflow = false;
  for (const Module* module : a.model->modules()) {
    const Formats f = recipe.at(module->path());
    can_underflow |= gradients_can_underflow(f);
    w.add(has_few_digits(f.scores),
          "Attention scores are rounded to {} before the softmax, which {}. scores=fp32 avoids it.",
          f.scores.name, has_short_range(f.scores) ? "can overflow" : "blurs large ones");
    w.add(has_few_digits(f.logits),
          "Logits are rounded to {}, which blurs large ones. logits=fp32 avoids it.",
          f.logits.name);
    for (const Parameter* p : module->own_parameters()) {
      if (!training || !p->trainable) continue;
      warn_about_training(w, p->formats, s);
      const Format stored = stored_format(a.spec, *p).value_or(p->formats.weights);
      w.add(
          !holds(stored, p->formats.weights) && holds(p->formats.weights, stored),
          "The checkpoint is {0}. The tensors that are trained, and only those, are upcast to {1} "
          "masters; weights={0} turns that off.",
          stored.name, p->formats.weights.name);
    }
  }
  const bool scaled = recipe.loss_scaling().dynamic || recipe.loss_scaling().initial != 1;
  w.add(training && can_underflow && !scaled,
        "Gradients pass through fp16 with no loss scale, so small ones become zero. Add "
        "scale=dynamic.");
  w.add(training && !can_underflow && scaled,
        "{} needs no loss scale, since it has at least the range of fp32. The scale is applied, "
        "and does no harm.",
        recipe.at("").compute.name);
  w.add(*s.seq_len > a.spec.config.positions,
        "--seq-len {} is past the {} positions that this model was made for.", *s.seq_len,
        a.spec.config.positions);
  return w.lines;
}

}  // namespace guardbit
