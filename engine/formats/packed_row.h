#pragma once

// The bytes of a packed matrix, for every back end.

#include "engine/formats/scale_math.h"

namespace guardbit::element {

/// Between the values of a floating or integer format and their codes of `bits` bits. A floating
/// code has its sign on top, and an integer's counts up from the least.
class Codec {
 public:
  Codec(const Format& f, int bits)
      : is_integer_(f.grid.exponent_bits == 0 ? 1 : 0),
        fraction_bits_(f.grid.fraction_bits),
        least_(is_integer_ != 0 ? least_code(f) : 0),
        rebias_(is_integer_ != 0 ? 0 : math::bias<float> - exponent_bias(f)),
        sign_(1U << (bits - 1)),
        normal_(is_integer_ != 0 ? 1 : float(std::ldexp(1.0, 1 - exponent_bias(f)))),
        steps_(float(1 << fraction_bits_)) {}

  /// For a finite value of the format.
  GUARDBIT_HOST_DEVICE uint32_t code(float x) const {
    const uint32_t floating = magnitude(std::fabs(x)) | (math::to_bits(x) >> 31) * sign_;
    const auto whole = uint32_t(int32_t(x * is_integer_) - least_);
    return is_integer_ != 0 ? whole : floating;
  }
  GUARDBIT_HOST_DEVICE float value(uint32_t code) const {
    if (is_integer_ != 0) return float(int32_t(code) + least_);
    return (code & sign_) != 0 ? -size(code - sign_) : size(code);
  }

  /// The same for a floating code without its sign.
  GUARDBIT_HOST_DEVICE uint32_t magnitude(float size) const {
    const uint32_t normal = (math::to_bits(size) - (rebias_ << 23)) >> (23 - fraction_bits_);
    return size >= normal_ ? normal
                           : uint32_t(int32_t((size < normal_ ? size : 0) / normal_ * steps_));
  }
  GUARDBIT_HOST_DEVICE float size(uint32_t code) const {
    if (code >> fraction_bits_ == 0) return float(code) / steps_ * normal_;
    return math::from_bits<float>((code << (23 - fraction_bits_)) + (rebias_ << 23));
  }

 private:
  float is_integer_;  // 1 or 0, which a vector of floats can choose by.
  int32_t fraction_bits_, least_;
  uint32_t rebias_, sign_;
  float normal_, steps_;
};

/// One row of a packed matrix: an fp32 scale for the whole row, a scale for each block, a byte for
/// each zero point, and codes of 4 or 8 bits, the first of two in the high half of its byte. A
/// value is (level - zero point) * (block's scale * row's scale). A row that held a NaN or an
/// infinity has a NaN scale. The host builds it.
struct PackedRow {
  int64_t columns, block, blocks, scale_bytes, code_bits, zero_points_at, codes_at, bytes;
  bool has_powers;
  /// A scale over the outer one may lie just below the inner scale, and a code is cut toward zero.
  float nudge;
  Codec of_elements, of_scales;

  PackedRow(const Format& f, int64_t columns)
      : columns(columns),
        block(f.scaling.length > 0 ? f.scaling.length : columns),
        blocks(f.scaling.length > 0 ? (columns + block - 1) / block : 0),
        scale_bytes(guardbit::scale_bytes(f)),
        code_bits(guardbit::code_bits(f) <= 4 ? 4 : 8),
        zero_points_at(4 + blocks * scale_bytes),
        codes_at(zero_points_at + (f.scaling.zero_point ? std::max<int64_t>(blocks, 1) : 0)),
        bytes((codes_at + (columns * code_bits + 7) / 8 + 3) / 4 * 4),
        has_powers(scale_format(f).grid.specials == Specials::positive),
        nudge(float(1 + unit_roundoff(scale_format(f)) / 2)),
        of_elements(f, int(code_bits)),
        of_scales(scale_format(f), 32) {}

  GUARDBIT_HOST_DEVICE float scale(const uint8_t* row, int64_t index) const {
    const float outer = *reinterpret_cast<const float*>(row);
    if (blocks == 0) return outer;
    const uint32_t code = scale_bytes == 1   ? row[4 + index]
                          : scale_bytes == 2 ? reinterpret_cast<const uint16_t*>(row + 4)[index]
                                             : reinterpret_cast<const uint32_t*>(row + 4)[index];
    return (has_powers ? decode_e8m0(code) : of_scales.size(code)) * outer;
  }

  GUARDBIT_HOST_DEVICE float zero_point(const uint8_t* row, int64_t index) const {
    return codes_at > zero_points_at ? of_elements.value(row[zero_points_at + index]) : 0;
  }

  GUARDBIT_HOST_DEVICE uint32_t code(const uint8_t* row, int64_t column) const {
    if (code_bits == 8) return row[codes_at + column];
    return (row[codes_at + column / 2] >> (column % 2 == 0 ? 4 : 0)) & 15U;
  }

  /// Writes all that comes before the codes. `scales` have `outer` in them, and are null if the
  /// format has none. `finite` says whether every code is.
  GUARDBIT_HOST_DEVICE void put_scales(const float* scales, const float* zero_points, float outer,
                                       bool finite, uint8_t* row) const {
    for (int64_t i = 0; i < blocks; ++i) {
      finite &= math::is_finite(scales[i]);
      const float inner = outer == 1 ? scales[i] : scales[i] / outer * nudge;
      const uint32_t code =
          !(inner > 0) ? 0 : (has_powers ? math::to_bits(inner) >> 23 : of_scales.magnitude(inner));
      for (int64_t byte = 0; byte < scale_bytes; ++byte)
        row[4 + i * scale_bytes + byte] = uint8_t(code >> 8 * byte);
    }
    for (int64_t i = 0; i < codes_at - zero_points_at; ++i)
      row[zero_points_at + i] = uint8_t(of_elements.code(zero_points[i]));
    if (blocks == 0) outer = scales != nullptr ? scales[0] : 1;
    *reinterpret_cast<float*>(row) = finite ? outer : +math::not_a_number<float>;
  }
};

/// What each code of a packed format stands for.
struct PackedLevels {
  float of_code[256] = {};

  PackedLevels(const Format& f, const PackedRow& layout) {
    for (uint32_t code = 0; code < 1U << layout.code_bits; ++code)
      of_code[code] = is_table(f) ? f.grid.levels->values[code] : layout.of_elements.value(code);
  }
};

/// Calls `work` with an object whose `code` gives a value's code.
template <class Work>
void with_encoder(const Format& f, const PackedRow& layout, const Work& work) {
  if (!is_table(f)) return work(layout.of_elements);
  f.grid.levels->count <= 16 ? work(LevelRounder<float, 16>(f))
                             : work(LevelRounder<float, Levels::most>(f));
}

}  // namespace guardbit::element
