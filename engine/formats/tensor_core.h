#pragma once

// Which tensor cores have a model, and its two numbers. After Khattak and Mikaitis.

#include "engine/formats/format.h"

namespace guardbit {

/// An instruction adds `block` products at a time, each cut to `kept_bits` below the largest.
struct CoreModel {
  Core core = Core::none;
  Format operand;
  int block = 0, kept_bits = 0;
};

// clang-format off
inline constexpr auto core_models = std::to_array<CoreModel>({
    {Core::v100, fp16,  4, 23},
    {Core::a100, fp16,  8, 24},
    {Core::a100, bf16,  8, 24},
    {Core::a100, tf32,  4, 24},
    {Core::h100, fp16, 16, 25},
    {Core::h100, bf16, 16, 25},
    {Core::h100, tf32,  8, 25},
    {Core::h100, e4m3, 32, 13},
    {Core::h100, e5m2, 32, 13},
});
// clang-format on

constexpr std::string_view name_of(Core core) {
  return std::array{"none", "v100", "a100", "h100"}[size_t(core)];
}

/// The model for operands of these formats, however they were rounded or scaled; or null. Only the
/// two 8-bit formats mix.
constexpr const CoreModel* core_model(Core core, const Format& a, const Format& b) {
  const auto model_of = [core](const Format& f) -> const CoreModel* {
    for (const CoreModel& model : core_models) {
      if (model.core == core && f.grid == model.operand.grid) return &model;
    }
    return nullptr;
  };
  const CoreModel *first = model_of(a), *second = model_of(b);
  const bool mix = code_bits(a) == 8 && code_bits(b) == 8 && second != nullptr;
  return first == second || mix ? first : nullptr;
}

}  // namespace guardbit
