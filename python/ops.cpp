// The ops that Python can ask for.

#include "python/ops.h"

#include <map>

#include "engine/context.h"
#include "engine/error.h"
#include "engine/formats/packing.h"
#include "engine/formats/quantise.h"
#include "ops/linear.h"
#include "ops/ops.h"
#include "ops/transformer.h"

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

Tensor moved(const Tensor& x, Device& device) {
  if (&x.device() == &device || !needs_gradient(x)) return x.to(device);
  const auto forward = [&device](const Call& c) { return Tensors{c.inputs[0].to(device)}; };
  const auto gradient = [&from = x.device()](const Call& c) { return Tensors{c.dy.to(from)}; };
  return apply({"to", Role::stored, forward, gradient, false, false, {}, OpKind::view},
               {{x, Role::stored, false}})[0];
}

Tensor wide(const Tensor& x) { return x.to(wide_for(x.format())); }

// number / x, with the number at full width.
Tensor reciprocal(double number, const Tensor& x) {
  const auto quotient = [number](const Tensor& t) {
    return Tensor::scalar(number, wide_for(t.format()), t.device()) / wide(t);
  };
  const auto forward = [=](const Call& c) { return Tensors{quotient(c.inputs[0]).to(c.output)}; };
  const auto gradient = [=](const Call& c) {
    return Tensors{-wide(c.dy) * quotient(c.inputs[0]) / wide(c.inputs[0])};
  };
  return apply({"divide", Role::compute, forward, gradient}, {{x}})[0];
}

Tensor layer(Args a, bool is_trained) {
  const detail::Ambient& now = detail::ambient();
  Tensor x = as_floating(a.x[0]), weight = a.x[1],
         bias = a.x.size() > 2 ? as_floating(a.x[2]) : Tensor();
  if (now.frame) weight = as_loaded(weight, is_trained, now.frame->path, int64_t(now.frame->reach));
  if (now.recipe == nullptr) {
    // `linear` would round the others to the input's format, however narrow.
    Format widest = x.format();
    for (const Tensor& other : a.x) {
      if (is_floating(other.format())) widest = holding(widest, other.format());
    }
    x = cast(x, widest);
  } else if (bias && bias.owner() == nullptr) {
    bias = cast(bias, wide_for(now.frame->formats.accumulate));
  }
  return linear(x, {weight, bias}, a.integers.empty() ? Role::compute : Role::logits);
}

// The number is at the width of the tensor that it is compared with.
Tensor compare(Args a, Tensor (*op)(const Tensor&, const Tensor&)) {
  const Tensor& x = a.x[0];
  const Tensor y =
      a.x.size() > 1 ? a.x[1] : Tensor::scalar(a.number, wide_for(x.format()), x.device());
  return a.integers.empty() ? op(x, y) : op(y, x);
}

// x is [tokens, heads * head_size], of rows of one length. The integers are that and the head size.
Rows rows_of(Args a) {
  const int64_t length = a.integers.at(0);
  return Rows(std::vector<int32_t>(a.x[0].size(0) / length, int32_t(length)), a.x[0].device());
}

Tensor turn(Args a) {
  thread_local std::map<std::pair<int64_t, double>, Rotary> known;
  const std::pair key(a.integers.at(1), a.number);
  if (!known.contains(key)) {
    std::vector<double> frequencies(key.first / 2);
    for (size_t i = 0; i < frequencies.size(); ++i) {
      frequencies[i] = math::pow(a.number, -2.0 * double(i) / double(key.first));
    }
    // Each has a table as long as the longest row.
    if (known.size() >= 8) known.clear();
    known.emplace(key, Rotary(frequencies));
  }
  return rope(a.x[0], known.at(key), rows_of(a));
}

// Python gets indices as numbers, which fp64 holds exactly.
Tensor choose(Args a) {
  const detail::Ambient& now = detail::ambient();
  auto on_choice = now.on_choice;
  const detail::Bare bare;
  detail::ambient().on_choice = std::move(on_choice);
  const Top top = topk(a.x[0], a.integers.at(0));
  return Tensor::from({top.indices.begin(), top.indices.end()}, top.values.shape(), fp64);
}

Tensor optional(Args a, size_t place) { return a.x.size() > place ? a.x[place] : Tensor(); }

int axis(Args a, size_t place = 0) {
  const int64_t given = a.integers.at(place);
  if (given != int(given)) refuse("there is no axis {}.", given);
  return int(given);
}

std::vector<int32_t> indices(Args a) { return {a.integers.begin(), a.integers.end()}; }

}  // namespace

std::string name_of(const Device& device) {
  return device.gpu() < 0 ? "cpu" : fmt::format("cuda:{}", device.gpu());
}

Device& device_named(std::string_view name, const Tensor& x) {
  return gpu_index(name) == x.device().gpu() ? x.device() : open_device(name);
}

Format dtype_named(std::string_view name) {
  const Format format = parse_format(name);
  const bool has_codes = !is_floating(format);
  if (format.transform != Transform{} || format.accumulator != Accumulator{} ||
      (has_codes && (is_stochastic(format) || !detail::can_pack(format)))) {
    refuse(
        "\"{}\" is no dtype: no tensor can be stored in it. Use guardbit.round for its values, or "
        "guardbit.matmul for an accumulator.",
        name);
  }
  return format;
}

Tensor as_loaded(const Tensor& weight, bool is_trained, std::string_view path, int64_t reach) {
  const Recipe* recipe = detail::ambient().recipe;
  if (recipe == nullptr || weight.owner() != nullptr) return weight;
  const Formats formats = recipe->at(path, Reach(reach));
  const Format& format = is_trained ? formats.compute : formats.frozen;
  if (weight.format() == format) return cast(weight, format);
  // A cast to codes and scales takes no seed.
  const Tensor values = as_floating(weight);
  return is_scaled(format) && is_stochastic(format) ? round_to(values, format)
                                                    : cast(values, format);
}

Tensor run_op(std::string_view name, Arguments arguments) {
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
    {"power", [](Args a) { return pow(a.x[0], a.x[1]); }},
    {"power_number", [](Args a) { return pow(a.x[0], a.number); }},
    {"equal", [](Args a) { return compare(a, equal); }},
    {"less", [](Args a) { return compare(a, less); }},
    {"less_equal", [](Args a) { return compare(a, less_equal); }},
    {"where", [](Args a) { return where(a.x[0], a.x[1], a.x[2]); }},
    {"abs", [](Args a) { return abs(a.x[0]); }},
    {"sign", [](Args a) { return sign(a.x[0]); }},
    {"clamp", [](Args a) { return clamp(a.x[0], a.x[1].to_vector<double>().at(0), a.x[1].to_vector<double>().at(1)); }},
    {"negate", [](Args a) { return -a.x[0]; }},
    {"exp", [](Args a) { return exp(a.x[0]); }},
    {"log", [](Args a) { return log(a.x[0]); }},
    {"sqrt", [](Args a) { return sqrt(a.x[0]); }},
    {"relu", [](Args a) { return relu(a.x[0]); }},
    {"sigmoid", [](Args a) { return sigmoid(a.x[0]); }},
    {"tanh", [](Args a) { return tanh(a.x[0]); }},
    {"silu", [](Args a) { return silu(a.x[0]); }},
    {"gelu", [](Args a) { return gelu(a.x[0]); }},
    {"exact_gelu", [](Args a) { return exact_gelu(a.x[0]); }},
    {"swiglu", [](Args a) { return swiglu(a.x[0], a.x[1]); }},
    {"dropout", [](Args a) { return dropout(a.x[0], a.number); }},
    {"add_residual", [](Args a) { return add_residual(a.x[0], a.x[1]); }},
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
    {"scatter_add", [](Args a) { return scatter_add(a.x[0], indices(a), a.x[1]); }},
    {"topk", choose},
    {"cast", [](Args a) { return cast(a.x[0], dtype_named(a.format)); }},
    {"round", [](Args a) { return round_to(a.x[0], parse_format(a.format)); }},
    {"matmul", [](Args a) { return matmul(a.x[0], a.x[1]); }},
    {"cross_entropy", [](Args a) { return cross_entropy(a.x[0], indices(a), a.number).total; }},
    {"rms_norm", [](Args a) { return rms_norm(a.x[0], a.x[1], a.number); }},
    {"layer_norm", [](Args a) { return layer_norm(a.x[0], a.x[1], optional(a, 2), a.number); }},
    {"rope", turn},
    {"attention", [](Args a) { return attention(a.x[0], a.x[1], a.x[2], optional(a, 3)); }},
    {"causal_attention", [](Args a) { return causal_attention(a.x[0], a.x[1], a.x[2], rows_of(a), a.integers.at(1)); }},
  };
  static const std::map<std::string_view, Tensor (*)(Args)> ops_that_read_codes{
    {"linear", [](Args a) { return layer(a, true); }},
    {"frozen_linear", [](Args a) { return layer(a, false); }},
    {"embedding", [](Args a) { return embedding(a.x[0], indices(a)); }},
    {"as_loaded", [](Args a) { return as_loaded(a.x[0], a.number != 0, detail::ambient().frame->path, a.integers.at(0)); }},
    {"code", [](Args a) { return a.code->run(a.x); }},
  };
  // clang-format on

  if (name == "to") return moved(arguments.x[0], device_named(arguments.format, arguments.x[0]));
  // Tensors on the CPU follow the others to their GPU, and to its exact kernels if a run has those.
  Device* device = &cpu();
  for (const Tensor& x : arguments.x) {
    Device& own = x.device();
    if (&own != &cpu() && (device == &cpu() || &own.exact() == &own)) device = &own;
  }
  for (Tensor& x : arguments.x) x = moved(x, *device);
  if (ops_that_read_codes.contains(name)) return ops_that_read_codes.at(name)(arguments);
  for (Tensor& x : arguments.x) x = as_floating(x);
  return ops.at(name)(arguments);
}

}  // namespace guardbit::python
