#include <cmath>
#include <limits>

#include "engine/error.h"
#include "engine/tape.h"
#include "ops/reference/cases.h"

namespace guardbit::reference {
namespace {

Tensor draw(const Operand& operand, Seed seed) {
  if (operand.kind == Kind::absent) return {};
  std::vector<double> values(element_count(operand.shape));
  const Seed binades = seed.with("binades");
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = operand.low + (operand.high - operand.low) * seed.uniform(i);
    if (operand.spread == Spread::whole) values[i] = std::round(values[i]);
    if (operand.spread == Spread::near_zero && i % 2 == 1) {
      values[i] = std::ldexp(values[i], -int(binades.bits(i) % 24));
    }
  }
  return Tensor::from(values, operand.shape, fp64);
}

bool is_parameter(Kind kind) { return kind == Kind::trained || kind == Kind::frozen; }

// A parameter's gradient stays wide until all its uses are summed.
Format gradient_format(Kind kind, const Formats& formats) {
  switch (kind) {
    case Kind::residual: return formats.residual;
    case Kind::logits: return formats.logits;
    case Kind::trained: return formats.wide();
    default: return formats.compute;
  }
}

Format result_format(Role role, const Formats& formats, const Tensor& first_input) {
  switch (role) {
    case Role::residual: return formats.residual;
    case Role::logits: return formats.logits;
    case Role::wide: return formats.wide();
    case Role::stored: return first_input.format();
    default: return formats.compute;
  }
}

void require_shape(std::string_view what, const Tensor& x, const Shape& shape) {
  if (x.shape() != shape) {
    fail("{} has shape {}, expected {}", what, to_string(x.shape()), to_string(shape));
  }
}

}  // namespace

Draw draw(const Case& c) {
  const Seed seed = Seed{}.with(c.name);
  Draw drawn;
  for (const Operand& operand : c.operands) {
    drawn.inputs.push_back(draw(operand, seed.with(drawn.inputs.size())));
  }
  if (c.start == Start::random) drawn.dy = draw(Operand{c.shape}, seed.with("dy"));
  if (c.start == Start::one) drawn.dy = Tensor::scalar(1, fp64);
  return drawn;
}

Tensor laid_out(const Tensor& x, Layout layout, Device& device) {
  if (layout == Layout::plain) return x.clone().to(device);
  if (layout == Layout::transposed) {
    return laid_out(x.transposed(), Layout::sliced, device).transposed();
  }
  Shape shape = layout == Layout::shifted ? Shape{x.count()} : x.shape();
  const int64_t width = shape.back();
  shape.back() = (width + 2) | 1;
  const Tensor nan = Tensor::scalar(std::numeric_limits<double>::quiet_NaN(), x.format());
  const Tensor buffer = nan.broadcast(shape).clone();
  const auto inside = [&](const Tensor& whole) {
    const Tensor part = whole.sliced(-1, 1, 1 + width);
    return layout == Layout::shifted ? part.reshaped(x.shape()) : part;
  };
  inside(buffer).assign(x);
  return inside(buffer.to(device));
}

Outcome evaluate(const Case& c, const Draw& drawn, const Recipe& recipe, Device& device) {
  const Formats formats = recipe.at("");
  const size_t count = c.operands.size();
  Module model;
  std::vector<Parameter*> parameters(count);
  for (size_t i = 0; i < count; ++i) {
    const Operand& operand = c.operands[i];
    if (!is_parameter(operand.kind)) continue;
    const bool base_weight = operand.kind == Kind::frozen && operand.shape.size() == 2;
    parameters[i] =
        model.add_parameter(std::to_string(i), operand.shape, tensor_source(drawn.inputs[i]),
                            base_weight ? Reach::always : Reach::none);
    parameters[i]->trainable = operand.kind == Kind::trained;
  }
  fill(model, recipe, device);

  Outcome outcome{.inputs = Tensors(count), .gradients = Tensors(count)};
  const Observer note_seed = [&](const Event& event) {
    if (event.pass == Pass::forward) outcome.seed = event.call.seed;
  };
  const Context context(recipe, Seed{1}, {note_seed});
  Tape tape([&](Parameter& parameter, const Tensor& gradient) {
    outcome.gradients[std::stoul(parameter.name)] = gradient.reshaped(parameter.shape);
  });
  for (size_t i = 0; i < count; ++i) {
    const Operand& operand = c.operands[i];
    if (parameters[i]) {
      outcome.inputs[i] = parameters[i]->value;
    } else if (drawn.inputs[i]) {
      const Tensor values = drawn.inputs[i].to(gradient_format(operand.kind, formats));
      outcome.inputs[i] = laid_out(values, operand.layout, device);
      if (drawn.dy) tape.watch(outcome.inputs[i]);
    }
  }

  outcome.results = c.run(outcome.inputs);
  require_shape("the result", outcome.results[0], c.shape);
  if (drawn.dy) {
    outcome.dy = drawn.dy.to(outcome.results[0].format()).to(device);
    // A copy, so that the reference reads what was given even if backward writes over it.
    tape.backward(outcome.results[0], outcome.dy.clone());
    for (size_t i = 0; i < count; ++i) {
      if (parameters[i] || !outcome.inputs[i]) continue;
      outcome.gradients[i] = tape.gradient(outcome.inputs[i]);
      require_shape("a gradient", outcome.gradients[i], c.operands[i].shape);
    }
  }
  // The parameters end with this function.
  for (const Parameter* parameter : model.parameters()) parameter->value.set_owner(nullptr);
  return outcome;
}

Bounded stored(const Tensor& x, const Format& wide) {
  if (!x) return {};
  const int64_t columns = x.rank() == 0 ? 1 : x.size(-1);
  if (x.format() != int8) return {x.to(cpu()).to_vector<double>(), columns, wide};
  std::vector<int8_t> codes(x.count());
  x.device().download(codes.data(), x.data(), x.bytes());
  return Bounded({codes.begin(), codes.end()}, columns, wide) *
         reshaped(stored(x.scales(), wide), 1);
}

std::vector<Comparison> comparisons(const Case& c, const Outcome& outcome, const Recipe& recipe) {
  const Formats formats = recipe.at("");
  Given given{.dy = stored(outcome.dy, formats.wide()), .formats = formats, .seed = outcome.seed};
  for (const Tensor& input : outcome.inputs) given.inputs.push_back(stored(input, formats.wide()));
  Expected expected = c.expect(given);

  std::vector<Comparison> all;
  for (size_t i = 0; i < expected.results.size(); ++i) {
    const Role role = i == 0 ? c.output : Role::wide;
    all.push_back({fmt::format("result {}", i), outcome.results.at(i),
                   std::move(expected.results[i]),
                   result_format(role, formats, outcome.inputs[0])});
  }
  for (size_t i = 0; outcome.dy && i < c.operands.size(); ++i) {
    const Kind kind = c.operands[i].kind;
    if (kind == Kind::absent || kind == Kind::frozen) continue;
    all.push_back({fmt::format("gradient {}", i), outcome.gradients[i],
                   std::move(expected.gradients.at(i)), gradient_format(kind, formats)});
  }
  return all;
}

std::string first_mismatch(const Comparison& comparison) {
  const auto& [what, got, expected, format] = comparison;
  if (!got) return fmt::format("{} is missing", what);
  if (got.format() != format || got.count() != expected.count()) {
    return fmt::format("{} has {} elements of {}, expected {} of {}", what, got.count(),
                       got.format().name, expected.count(), format.name);
  }
  const std::vector<double> values = got.to(cpu()).to_vector<double>();
  const Bounded allowed = rounded(expected, format);
  for (size_t i = 0; i < values.size(); ++i) {
    const double value = values[i], centre = expected.value[i], bound = expected.error[i];
    if (std::isfinite(bound) && std::fabs(value - allowed.value[i]) <= allowed.error[i]) continue;
    if (bound == 0 && std::isnan(centre) && std::isnan(value)) continue;
    // The slower test, which also holds at the edge of the format's range.
    const double low = nearest(centre - bound, format), high = nearest(centre + bound, format);
    if (std::isfinite(bound) && low <= value && value <= high) continue;
    return fmt::format("{}, element {} of {}: got {}, expected {} within {:.3g}, so {} to {} in {}",
                       what, i, to_string(got.shape()), value, centre, bound, low, high,
                       format.name);
  }
  return {};
}

}  // namespace guardbit::reference
