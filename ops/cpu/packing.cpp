// The kernels that write and read packed rows.

#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/packing.cpp"
#include <hwy/foreach_target.h>

#include "engine/formats/packed_row.h"
#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

template <class Encoder>
void pack_rows_with(const PackRows& p, const element::PackedRow& layout, const Encoder& shared) {
  const Blocks& b = p.codes;
  parallel_for(b.rows, rows_per_task(b.columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    // Copies, since a store of bytes could otherwise change them, and the loops would stay scalar.
    const int64_t columns = b.columns;
    const Encoder encoder = shared;
    const Scratch<float> offsets(columns + lanes<float>);
    const Scratch<uint8_t> buffer(columns + 1);
    float* const zero_points = offsets;
    uint8_t* const codes = buffer;
    // Adding -0 changes nothing, not even a zero's sign.
    std::fill_n(zero_points, columns, -0.0F);
    codes[columns] = 0;
    for (int64_t i = begin; i < end; ++i) {
      const float* const x = static_cast<const float*>(b.array.data) + i * b.row_stride;
      const int64_t first = i / b.height * b.across();
      const auto of_row = [&](const float* all) { return all != nullptr ? all + first : all; };
      if (p.zero_points != nullptr)
        spread_scales(of_row(p.zero_points), b.width, 0, columns, zero_points);
      uint32_t largest = 0;
#pragma omp simd reduction(max : largest)
      for (int64_t j = 0; j < columns; ++j) {
        const uint32_t size = math::to_bits(x[j]) & 0x7fffffffU;
        largest = size > largest ? size : largest;
      }
      const bool finite = math::is_finite(math::from_bits<float>(largest));
      if (finite) {
#pragma omp simd
        for (int64_t j = 0; j < columns; ++j)
          codes[j] = uint8_t(encoder.code(x[j] + zero_points[j]));
      } else {
        std::fill_n(codes, columns, 0);
      }
      uint8_t* const row = static_cast<uint8_t*>(p.out.data) + i * layout.bytes;
      layout.put_scales(of_row(p.scales), of_row(p.zero_points),
                        p.outers != nullptr ? p.outers[p.by_rows ? i : 0] : 1, finite, row);
      uint8_t* const to = row + layout.codes_at;
      if (layout.code_bits == 8) {
        memcpy(to, codes, columns);
        continue;
      }
#pragma omp simd
      for (int64_t j = 0; j < (columns + 1) / 2; ++j) to[j] = codes[2 * j] << 4 | codes[2 * j + 1];
    }
  });
}

template <class T>
void unpack_as(Array packed, int64_t rows, int64_t columns, Array out) {
  const element::PackedRow layout(packed.format, columns);
  const element::PackedLevels levels(packed.format, layout);
  // What each byte holds: one value or two.
  const int64_t each = 8 / layout.code_bits, blocks = ceil_div(columns, layout.block);
  std::array<std::array<T, 2>, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte)
    table[byte] = {levels.of_code[each == 1 ? byte : byte >> 4], levels.of_code[byte & 15]};
  parallel_for(rows, rows_per_task(columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> values(columns + 1), spread(columns + lanes<T>);
    const Scratch<float> of_blocks(blocks);
    T *const x = values, *const s = spread;
    for (int64_t i = begin; i < end; ++i) {
      const uint8_t* row = static_cast<const uint8_t*>(packed.data) + i * layout.bytes;
      const uint8_t* codes = row + layout.codes_at;
      for (int64_t j = 0; j < columns; j += each) memcpy(x + j, &table[*codes++], 2 * sizeof(T));
      if (packed.format.scaling.zero_point) {
        for (int64_t k = 0; k < blocks; ++k) of_blocks[k] = layout.zero_point(row, k);
        spread_scales<T>(of_blocks, layout.block, 0, columns, s);
#pragma omp simd
        for (int64_t j = 0; j < columns; ++j) x[j] -= s[j];
      }
      for (int64_t k = 0; k < blocks; ++k) of_blocks[k] = layout.scale(row, k);
      spread_scales<T>(of_blocks, layout.block, 0, columns, s);
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) x[j] *= s[j];
      encode(x, columns, out + i * columns);
    }
  });
}

}  // namespace

void pack_rows(const PackRows& p) {
  const element::PackedRow layout(p.out.format, p.codes.columns);
  element::with_encoder(p.out.format, layout,
                        [&](const auto& encoder) HWY_ATTR { pack_rows_with(p, layout, encoder); });
}

void unpack(Array packed, int64_t rows, int64_t columns, Array out) {
  any_fp64({out}) ? unpack_as<double>(packed, rows, columns, out)
                  : unpack_as<float>(packed, rows, columns, out);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
