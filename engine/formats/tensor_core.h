#pragma once

// Which tensor cores have a model, and its numbers. After Khattak and Mikaitis.

#include "engine/formats/format.h"

namespace guardbit {

/// An instruction adds `block` products at a time, each cut to `kept_bits` below the largest.
struct CoreModel {
  Core core = Core::none;
  Format operand;
  int block = 0, kept_bits = 0;
  /// Whether the block goes through the fp16 unit in two halves, of alternate pairs of terms. Their
  /// sum starts from zero, and joins the running sum with an ordinary fp32 addition.
  bool in_halves = false;

  /// The least exponent by which an operand of this format is aligned.
  constexpr int least_exponent(const Format& f) const { return min_exponent(in_halves ? fp16 : f); }
  /// Where a half's p-th term lies in the block, counted from that half's first.
  static constexpr int place_in_half(int p) { return p / 2 * 4 + p % 2; }
  /// From the H100 on, no block is aligned below 2^-133.
  constexpr bool has_floor() const { return core >= Core::h100; }
};

// clang-format off
inline constexpr auto core_models = std::to_array<CoreModel>({
    {Core::v100, fp16,  4, 23},
    {Core::a100, fp16,  8, 24},
    {Core::a100, bf16,  8, 24},
    {Core::a100, tf32,  4, 24},
    {Core::ada,  fp16,  8, 24},
    {Core::ada,  bf16,  8, 24},
    {Core::ada,  tf32,  4, 24},
    {Core::ada,  e4m3, 16, 13},
    {Core::ada,  e5m2, 16, 13},
    {Core::h100, fp16, 16, 25},
    {Core::h100, bf16, 16, 25},
    {Core::h100, tf32,  8, 25},
    {Core::h100, e4m3, 32, 13},
    {Core::h100, e5m2, 32, 13},
    {Core::b200, fp16, 16, 25},
    {Core::b200, bf16, 16, 25},
    {Core::b200, tf32,  8, 25},
    {Core::b200, e4m3, 32, 25, true},
    {Core::b200, e5m2, 32, 25, true},
});
// clang-format on

constexpr std::string_view name_of(Core core) {
  return std::array{"none", "v100", "a100", "ada", "h100", "b200"}[size_t(core)];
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
