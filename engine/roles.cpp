#include "engine/roles.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "engine/error.h"
#include "engine/formats/tensor_core.h"
#include "engine/text.h"

namespace guardbit::detail {
namespace {

// Trained state is sharded in units of this many elements, and no block may lie across two.
constexpr int unit = 1024;

void check_trained_state(std::string_view role, const Format& f) {
  if (f.scaling.extent == Scaling::block && unit % f.scaling.length == 0 &&
      f.scaling.rule != ScaleRule::nested)
    return;
  refuse(
      "{0} cannot be {1}: trained state is sharded in units of {2} elements, so each scale must "
      "stand alone and cover a block that divides {2}. Use {0}=e4m3/block256, or mxfp8.",
      role, f.name, unit);
}

void check_cache(std::string_view role, const Format& f) {
  if (f.scaling.extent == Scaling::row || f.scaling.extent == Scaling::block) return;
  refuse(
      "{0} cannot be {1}: a cache grows a token at a time, so no scale can span tokens. Use "
      "{0}=e4m3/row, which has a scale for each token and head, or blocks.",
      role, f.name);
}

// Options and kinds of format that only some roles can take.
void check_options(std::string_view role, const Format& f) {
  const std::string_view kind = split(role, '.')[0];
  const bool is_operand = kind == "matmul" || kind == "attention";
  if (kind != "accumulate" && (f.accumulator != Accumulator{})) {
    refuse("{0} is a way to sum, which {1} does not do. Write accumulate={0}.", f.name, role);
  }
  if (f.transform.smooth && role != "attention" && role != "attention.key")
    refuse("{0} is for attention's keys, so {1} cannot take it. Write attention.key={0}.", f.name,
           role);
  const bool is_for_layers = f.transform.outliers > 0 || f.transform.reuse || f.scaling.history > 0;
  if ((kind != "matmul" && is_for_layers) ||
      (!is_operand && (f.transform.hadamard > 0 || f.function != nullptr))) {
    refuse("{0} is for the operands of a product, so {1} cannot take it. Write matmul={0}.", f.name,
           role);
  }
  const auto names = [&](std::string_view part) {
    return role.find(part) != std::string_view::npos;
  };
  if (f.transform.reuse && (names(".forward") || names(".grad"))) {
    refuse(
        "{0} has no operand of forward's to reuse. Write matmul.dgrad.weight={1} or "
        "matmul.wgrad.input={1}.",
        role, f.name);
  }
  if (!is_table(f)) return;
  if (kind == "accumulate")
    refuse("a running sum cannot be kept in the table {}. Use a floating format.", f.name);
  const std::span levels(f.grid.levels->values.data(), f.grid.levels->count);
  const bool is_masked = kind == "compute" || role == "attention" || names("attention.prob") ||
                         names("attention.grad");
  if (is_masked && std::ranges::count(levels, 0.0F) == 0)
    refuse("{} cannot be {}: attention's mask needs a level of 0. Add one.", role, f.name);
}

void check_core(const Format& a, const Format& b, const Format& accumulate, std::string_view role) {
  const std::string_view gpu = name_of(accumulate.accumulator.core);
  const CoreModel* model = core_model(accumulate.accumulator.core, a, b);
  if (model == nullptr) {
    std::vector<std::string_view> known;
    for (const CoreModel& m : core_models) {
      if (m.core == accumulate.accumulator.core) known.push_back(m.operand.name);
    }
    refuse("there is no model of the {} multiplying {} by {}, only of {}. Add {}={}.", gpu, a.name,
           b.name, fmt::join(known, ", "), role, known.front());
  }
  const int promote = accumulate.accumulator.promote;
  for (const Format& operand : {a, b}) {
    const int length = operand.scaling.length;
    if (length == 0 || (promote > 0 && length % promote == 0)) continue;
    refuse(
        "the {0} cannot scale blocks inside its sum, as {1} needs, but only as it promotes. Use "
        "accumulate{2}=fp32{3}.",
        gpu, operand.name, role == "matmul" ? "" : ".attention",
        length % model->block == 0 ? fmt::format(", or {}/promote{}", gpu, length) : "");
  }
  if (promote % model->block != 0) {
    refuse(
        "the {0} adds {1} products of {2} at once, so promotion must come at a multiple of {1}. "
        "Use accumulate={0}/promote128.",
        gpu, model->block, a.name);
  }
}

}  // namespace

Format format_for(std::string_view role, std::string_view value) {
  const std::string_view kind = split(role, '.')[0];
  const bool is_state =
      kind == "weights" || kind == "grads" || kind == "reduce" || kind == "moments";
  Format f = parse_format(value);
  // A shard has no rows, so an integer that names no scale takes blocks.
  if (is_state && f.scaling.extent == Scaling::row &&
      value.find("/row") == std::string_view::npos) {
    f = parse_format(std::string(value) + "/block256");
  }
  check_options(role, f);
  if (kind == "accumulate" && f.grid.fraction_bits == fp64.grid.fraction_bits && f != fp64) {
    refuse("a sum in fp64 takes no options. Write accumulate=fp64, not {}.", f.name);
  }
  if (!is_scaled(f) || kind == "matmul" || kind == "attention") return f;
  if (kind == "cache") check_cache(role, f);
  if (is_state) {
    check_trained_state(role, f);
  } else if (kind == "accumulate") {
    refuse(
        "a running sum has no scale, so it cannot be {}. Integer operands are summed in int32 "
        "unasked; otherwise use a format such as accumulate=fp16.",
        f.name);
  } else if (kind != "frozen" && kind != "cache") {
    refuse(
        "{0} has scales along a product's summed axis, and {1} has no such axis. Use matmul={0} "
        "for the operands of linear layers, or frozen={0} with a LoRA adapter.",
        f.name, role);
  } else if (code_bits(f) > 8) {
    refuse("with scales, {2} is packed in 4 or 8 bits, and {0} has {1}. Use {3}={0}.", f.name,
           code_bits(f), role, kind == "cache" ? "attention" : "matmul.weight");
  }
  return f;
}

void check_product(const Format& a, const Format& b, const Format& accumulate,
                   std::string_view role) {
  if (a.transform.hadamard != b.transform.hadamard) {
    refuse(
        "{} cannot be multiplied by {}: a rotation cancels only if both operands have it. Set "
        "it for the whole pass, as in {}={}.",
        a.name, b.name, role == "matmul" ? "matmul.wgrad" : role,
        (a.transform.hadamard > b.transform.hadamard ? a : b).name);
  }
  if (accumulate.accumulator.core != Core::none) return check_core(a, b, accumulate, role);
  for (const Format& operand : {a, b}) {
    if (operand.storage == Storage::f64 && accumulate.storage != Storage::f64) {
      refuse("{} operands cannot be summed in {}. Use accumulate=fp64.", operand.name,
             accumulate.name);
    }
  }
}

void check_passes(const MatmulFormats& m, const Format& accumulate) {
  check_product(m.forward_input, m.forward_weight, accumulate);
  check_product(m.dgrad_grad, m.dgrad_weight, accumulate);
  check_product(m.wgrad_grad, m.wgrad_input, accumulate);
  for (const auto& [later, first] :
       {std::pair{m.dgrad_weight, m.forward_weight}, {m.wgrad_input, m.forward_input}}) {
    if (!later.transform.reuse || (first.transform.hadamard == 0 && first.transform.outliers == 0))
      continue;
    refuse("{} cannot reuse {}, which forward holds rotated or in two parts. Leave out /reuse.",
           later.name, first.name);
  }
}

void check_attention(const AttentionFormats& f) {
  check_product(f.query, f.key, f.accumulate, "attention");
  check_product(f.probabilities, f.value, f.accumulate, "attention");
  for (Format other : {f.query, f.key, f.value, f.probabilities}) {
    // In backward, a rotation that only one operand has is left out.
    other.transform.hadamard = f.grad.transform.hadamard;
    check_product(f.grad, other, f.accumulate, "attention");
  }
}

}  // namespace guardbit::detail
