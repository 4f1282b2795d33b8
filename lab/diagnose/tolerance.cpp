#include "lab/diagnose/tolerance.h"

#include "lab/diagnose/diagnose.h"

namespace guardbit {

// Above what small pretrained models show, but for the 4-bit products and the worst of the 8-bit
// ones, which do ruin their gradients. docs/reference/diagnosis.md has the measurements.
double detail::tolerance_for(const Format& f) {
  if (is_scaled(f)) return code_bits(f) > 6 ? 0.3 : 0.8;
  if (f == fp64) return 1e-9;
  if (f.grid.fraction_bits > fp16.grid.fraction_bits) return 2e-4;
  return f.grid.fraction_bits == fp16.grid.fraction_bits ? 0.02 : 0.1;
}

double detail::scaled_tolerance(const Formats& f) {
  const MatmulFormats& m = f.matmul;
  const AttentionFormats& a = f.attention;
  double tolerance = 0;
  for (const Format& format :
       {f.frozen, m.forward_input, m.forward_weight, m.dgrad_grad, m.dgrad_weight, m.wgrad_grad,
        m.wgrad_input, a.query, a.key, a.value, a.probabilities, a.grad}) {
    if (is_scaled(format)) tolerance = std::max(tolerance, tolerance_for(format));
  }
  return tolerance;
}

double default_tolerance(const Recipe& recipe) {
  const std::string& text = recipe.text();
  const Formats preset = Recipe(text.substr(0, text.find(','))).at("");
  return std::max(detail::tolerance_for(preset.matmul.forward_input),
                  detail::scaled_tolerance(recipe.at("", Reach::always)));
}

}  // namespace guardbit
