#include "engine/roles.h"

#include <fmt/ranges.h>

#include "engine/error.h"
#include "engine/formats/tensor_core.h"
#include "engine/text.h"

namespace guardbit::detail {
namespace {

// Trained state is sharded in units of this many elements, and no block may lie across two.
constexpr int unit = 1024;

void check_trained_state(std::string_view role, const Format& f) {
  if (f.scaling.extent == Scaling::block && unit % f.scaling.length == 0 &&
      f.scaling.rule != ScaleRule::e4m3)
    return;
  refuse(
      "{0} cannot be {1}: trained state is sharded in units of {2} elements, so each scale must "
      "stand alone and cover a block that divides {2}. Use {0}=e4m3/block256, or mxfp8.",
      role, f.name, unit);
}

void check_core(const Format& a, const Format& b, const Format& accumulate) {
  const std::string_view gpu = name_of(accumulate.accumulator.core);
  const CoreModel* model = core_model(accumulate.accumulator.core, a, b);
  if (model == nullptr) {
    std::vector<std::string_view> known;
    for (const CoreModel& m : core_models) {
      if (m.core == accumulate.accumulator.core) known.push_back(m.operand.name);
    }
    refuse("there is no model of the {} multiplying {} by {}, only of {}. Add matmul={}.", gpu,
           a.name, b.name, fmt::join(known, ", "), known.front());
  }
  if (a.scaling.length > 0 || b.scaling.length > 0) {
    refuse(
        "the {} cannot scale blocks inside its sum, as {} needs. Use a scale for the tensor or "
        "the row, or accumulate=fp32.",
        gpu, (a.scaling.length > 0 ? a : b).name);
  }
  if (accumulate.accumulator.promote % model->block != 0) {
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
  if (kind != "accumulate" && (f.accumulator != Accumulator{})) {
    refuse("{0} is a way to sum, which {1} does not do. Write accumulate={0}.", f.name, role);
  }
  if (kind != "matmul" && (f.transform != Transform{})) {
    refuse("{0} acts on both operands of a product, so {1} cannot take it. Write matmul={0}.",
           f.name, role);
  }
  if (kind == "accumulate" && f.grid.fraction_bits == fp64.grid.fraction_bits && f != fp64) {
    refuse("a sum in fp64 takes no options. Write accumulate=fp64, not {}.", f.name);
  }
  if (!is_scaled(f) || kind == "matmul") return f;
  if (is_state) {
    check_trained_state(role, f);
  } else if (kind == "accumulate") {
    refuse(
        "a running sum has no scale, so it cannot be {}. Integer operands are summed in int32 "
        "unasked; otherwise use a format such as accumulate=fp16.",
        f.name);
  } else if (kind != "frozen") {
    refuse(
        "{0} has scales along a product's summed axis, and {1} has no such axis. Use matmul={0} "
        "for the operands of linear layers, or frozen={0} with a LoRA adapter.",
        f.name, role);
  } else if (code_bits(f) > 8) {
    refuse(
        "frozen weights with scales are packed in 4 or 8 bits, and {0} has {1}. Use "
        "matmul.weight={0}.",
        f.name, code_bits(f));
  }
  return f;
}

void check_product(const Format& a, const Format& b, const Format& accumulate) {
  if (a.transform.hadamard != b.transform.hadamard) {
    refuse(
        "{} cannot be multiplied by {}: a rotation cancels only if both operands have it. Set "
        "it for the whole pass, as in matmul.wgrad={}.",
        a.name, b.name, (a.transform.hadamard > b.transform.hadamard ? a : b).name);
  }
  if (accumulate.accumulator.core != Core::none) return check_core(a, b, accumulate);
  for (const Format& operand : {a, b}) {
    if (operand.storage == Storage::f64 && accumulate.storage != Storage::f64) {
      refuse("{} operands cannot be summed in {}. Use accumulate=fp64.", operand.name,
             accumulate.name);
    }
  }
}

}  // namespace guardbit::detail
