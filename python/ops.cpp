// The ops that Python can ask for.

#include "python/ops.h"

#include <map>

#include "engine/context.h"
#include "engine/error.h"
#include "engine/formats/quantise.h"
#include "ops/linear.h"
#include "ops/ops.h"

namespace guardbit::python {
namespace {

using Args = const Arguments&;

Format holding(const Format& a, const Format& b) {
  if (holds(a, b)) return a;
  return holds(b, a) ? b : (wide_for(a) == fp64 ? fp64 : wide_for(b));
}

// The result keeps x's format where that loses nothing. The gradient passes straight through.
Tensor round_to(const Tensor& x, const Format& format) {
  const auto forward = [=](const Call& c) {
    return Tensors{rounded(c.inputs[0], format, c.seed).to(c.output)};
  };
  const auto gradient = [](const Call& c) { return Tensors{c.dy}; };
  const Format kept = holds(x.format(), carrier(format)) ? x.format() : wide_for(carrier(format));
  return apply({.name = "round", .forward = forward, .gradient = gradient, .format = kept},
               {{x, Role::stored, false}})[0];
}

Tensor wide(const Tensor& x) { return x.to(wide_for(x.format())); }

// number / x, with the number at full width.
Tensor reciprocal(double number, const Tensor& x) {
  const auto quotient = [number](const Tensor& t) {
    return Tensor::scalar(number, wide_for(t.format())) / wide(t);
  };
  const auto forward = [=](const Call& c) { return Tensors{quotient(c.inputs[0]).to(c.output)}; };
  const auto gradient = [=](const Call& c) {
    return Tensors{-wide(c.dy) * quotient(c.inputs[0]) / wide(c.inputs[0])};
  };
  return apply({"divide", Role::compute, forward, gradient}, {{x}})[0];
}

// As `x * x` it would round each half of its gradient, and then their sum.
Tensor square(const Tensor& x) {
  const auto forward = [](const Call& c) {
    return Tensors{(wide(c.inputs[0]) * wide(c.inputs[0])).to(c.output)};
  };
  const auto gradient = [](const Call& c) { return Tensors{wide(c.dy) * wide(c.inputs[0]) * 2}; };
  return apply({"multiply", Role::compute, forward, gradient}, {{x}})[0];
}

// A model's parameter is given its format as it is loaded. This weight gets it here.
Tensor layer(Args a, Format Formats::* role) {
  const detail::Ambient& now = detail::ambient();
  Tensor x = a.x[0], weight = a.x[1], bias = a.x.size() > 2 ? a.x[2] : Tensor();
  if (now.recipe != nullptr) {
    const Format& format = now.frame->formats.*role;
    // A cast to codes and scales takes no seed.
    weight = is_scaled(format) && is_stochastic(format) ? round_to(weight, format)
                                                        : cast(weight, format);
    if (bias) bias = cast(bias, wide_for(now.frame->formats.accumulate));
  } else {
    // `linear` would round the others to the input's format, however narrow.
    Format widest = x.format();
    for (const Tensor& other : a.x) widest = holding(widest, other.format());
    x = cast(x, widest);
  }
  return linear(x, {weight, bias});
}

int axis(Args a, size_t place = 0) {
  const int64_t given = a.integers.at(place);
  if (given != int(given)) refuse("there is no axis {}.", given);
  return int(given);
}

std::vector<int32_t> indices(Args a) { return {a.integers.begin(), a.integers.end()}; }

}  // namespace

Format dtype_named(std::string_view name) {
  const Format format = parse_format(name);
  if (!is_floating(format) || format.transform.hadamard > 0 ||
      format.accumulator != Accumulator{}) {
    refuse(
        "\"{}\" is no dtype: it is more than a format of single numbers. Use guardbit.round for a "
        "scaled format, or guardbit.matmul for an accumulator.",
        name);
  }
  return format;
}

Tensor run_op(std::string_view name, const Arguments& arguments) {
  // clang-format off
  static const std::map<std::string_view, Tensor (*)(Args)> ops{
    {"add", [](Args a) { return a.x[0] + a.x[1]; }},
    {"subtract", [](Args a) { return a.x[0] - a.x[1]; }},
    {"multiply", [](Args a) { return a.x[0] * a.x[1]; }},
    {"divide", [](Args a) { return a.x[0] / a.x[1]; }},
    {"add_number", [](Args a) { return a.x[0] + a.number; }},
    {"subtract_number", [](Args a) { return a.x[0] - a.number; }},
    {"multiply_number", [](Args a) { return a.x[0] * a.number; }},
    {"divide_number", [](Args a) { return a.x[0] / a.number; }},
    {"reciprocal", [](Args a) { return reciprocal(a.number, a.x[0]); }},
    {"square", [](Args a) { return square(a.x[0]); }},
    {"negate", [](Args a) { return -a.x[0]; }},
    {"exp", [](Args a) { return exp(a.x[0]); }},
    {"log", [](Args a) { return log(a.x[0]); }},
    {"sqrt", [](Args a) { return sqrt(a.x[0]); }},
    {"relu", [](Args a) { return relu(a.x[0]); }},
    {"sigmoid", [](Args a) { return sigmoid(a.x[0]); }},
    {"tanh", [](Args a) { return tanh(a.x[0]); }},
    {"silu", [](Args a) { return silu(a.x[0]); }},
    {"gelu", [](Args a) { return gelu(a.x[0]); }},
    {"sum", [](Args a) { return a.integers.empty() ? sum(a.x[0]) : sum(a.x[0], axis(a)); }},
    {"mean", [](Args a) { return a.integers.empty() ? mean(a.x[0]) : mean(a.x[0], axis(a)); }},
    {"max", [](Args a) { return a.integers.empty() ? max(a.x[0]) : max(a.x[0], axis(a)); }},
    {"softmax", [](Args a) { return softmax(a.x[0]); }},
    {"log_softmax", [](Args a) { return log_softmax(a.x[0]); }},
    {"reshape", [](Args a) { return reshape(a.x[0], a.integers); }},
    {"broadcast_to", [](Args a) { return broadcast_to(a.x[0], a.integers); }},
    {"transpose", [](Args a) { return transpose(a.x[0], axis(a), axis(a, 1)); }},
    {"slice", [](Args a) { return slice(a.x[0], axis(a), a.integers[1], a.integers[2]); }},
    {"concatenate", [](Args a) { return concatenate(a.x, axis(a)); }},
    {"take_rows", [](Args a) { return take_rows(a.x[0], indices(a)); }},
    {"cast", [](Args a) { return cast(a.x[0], dtype_named(a.format)); }},
    {"round", [](Args a) { return round_to(a.x[0], parse_format(a.format)); }},
    {"matmul", [](Args a) { return matmul(a.x[0], a.x[1]); }},
    {"linear", [](Args a) { return layer(a, &Formats::compute); }},
    {"frozen_linear", [](Args a) { return layer(a, &Formats::frozen); }},
    {"cross_entropy", [](Args a) { return cross_entropy(a.x[0], indices(a), a.number).total; }},
  };
  // clang-format on
  return ops.at(name)(arguments);
}

}  // namespace guardbit::python
