// The kernels that write and read packed rows.

#include "ops/cpu/targets.h"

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

const uint8_t* row_for(const Unpack& u, const element::PackedRow& layout, int64_t i) {
  return static_cast<const uint8_t*>(u.packed.data) +
         (u.indices != nullptr ? u.indices[i] : i) * layout.bytes;
}

void read_scales(const Format& format, const element::PackedRow& layout, const uint8_t* row,
                 float* to) {
  const Grid grid = scale_format(format).grid;
  if (layout.blocks == 0 || (grid != fp16.grid && grid != fp32.grid)) {
    for (int64_t k = 0; k < std::max<int64_t>(layout.blocks, 1); ++k) to[k] = layout.scale(row, k);
    return;
  }
  // These have their format's own codes.
  decode({const_cast<uint8_t*>(row + 4), grid == fp16.grid ? fp16 : fp32}, layout.blocks, to);
  const float outer = *reinterpret_cast<const float*>(row);
#pragma omp simd
  for (int64_t k = 0; k < layout.blocks; ++k) to[k] *= outer;
}

template <class T>
void read_integers(const Format& format, const element::PackedRow& layout, const uint8_t* row,
                   T* to) {
  const uint8_t* const codes = row + layout.codes_at;
  const int32_t least = element::least_code(format);
  const int64_t columns = layout.columns;
  // NOLINTNEXTLINE(bugprone-branch-clone): it does not look inside an OpenMP loop.
  if (layout.code_bits == 8) {
#pragma omp simd
    for (int64_t j = 0; j < columns; ++j) to[j] = T(codes[j] + least);
  } else {
#pragma omp simd
    for (int64_t j = 0; j < columns / 2; ++j) {
      to[2 * j] = T((codes[j] >> 4) + least);
      to[2 * j + 1] = T((codes[j] & 15) + least);
    }
    if (columns % 2 == 1) to[columns - 1] = T((codes[columns / 2] >> 4) + least);
  }
}

void unpack_codes(const Unpack& u) {
  const element::PackedRow layout(u.packed.format, u.columns);
  parallel_for(u.rows, 4 * rows_per_task(u.columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t i = begin; i < end; ++i) {
      const uint8_t* const row = row_for(u, layout, i);
      read_scales(u.packed.format, layout, row, u.scales + i * layout.blocks);
      read_integers(u.packed.format, layout, row, static_cast<int8_t*>(u.out.data) + i * u.columns);
    }
  });
}

template <class T>
void unpack_as(const Unpack& u) {
  const Format& format = u.packed.format;
  const int64_t columns = u.columns;
  const element::PackedRow layout(format, columns);
  const element::PackedLevels levels(format, layout);
  // What each byte holds: one value or two.
  const int64_t each = 8 / layout.code_bits, blocks = ceil_div(columns, layout.block);
  std::array<std::array<T, 2>, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte)
    table[byte] = {levels.of_code[each == 1 ? byte : byte >> 4], levels.of_code[byte & 15]};
  parallel_for(u.rows, rows_per_task(columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> values(columns + 1), spread(columns + lanes<T>);
    const Scratch<float> of_blocks(blocks);
    T *const x = values, *const s = spread;
    for (int64_t i = begin; i < end; ++i) {
      const uint8_t* const row = row_for(u, layout, i);
      if (is_integer(format)) {
        read_integers(format, layout, row, x);
      } else {
        const uint8_t* codes = row + layout.codes_at;
        for (int64_t j = 0; j < columns; j += each) memcpy(x + j, &table[*codes++], 2 * sizeof(T));
      }
      if (format.scaling.zero_point) {
        for (int64_t k = 0; k < blocks; ++k) of_blocks[k] = layout.zero_point(row, k);
        spread_scales<T>(of_blocks, layout.block, 0, columns, s);
#pragma omp simd
        for (int64_t j = 0; j < columns; ++j) x[j] -= s[j];
      }
      read_scales(format, layout, row, of_blocks);
      spread_scales<T>(of_blocks, layout.block, 0, columns, s);
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) x[j] *= s[j];
      encode(x, columns, u.out + i * columns);
    }
  });
}

}  // namespace

void pack_rows(const PackRows& p) {
  const element::PackedRow layout(p.out.format, p.codes.columns);
  element::with_encoder(p.out.format, layout,
                        [&](const auto& encoder) HWY_ATTR { pack_rows_with(p, layout, encoder); });
}

void unpack(const Unpack& u) {
  if (u.scales != nullptr) return unpack_codes(u);
  any_fp64({u.out}) ? unpack_as<double>(u) : unpack_as<float>(u);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
