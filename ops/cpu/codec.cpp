// Between stored formats and float or double, and the kernels that do nothing else.

#include "ops/cpu/targets.h"

#include "engine/formats/rounders.h"
#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

constexpr bool has_f16c = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;

// The F16C instructions do what decode_fp16 and encode_fp16 do. Each returns how far it got.
int64_t decode_fp16_natively([[maybe_unused]] const uint16_t* from, int64_t count,
                             [[maybe_unused]] float* to) {
  int64_t i = 0;
  if constexpr (has_f16c) {
    const hn::ScalableTag<float> d;
    const hn::Rebind<hwy::float16_t, decltype(d)> half;
    const auto* codes = reinterpret_cast<const hwy::float16_t*>(from);
    for (; i + lanes<float> <= count; i += lanes<float>) {
      hn::StoreU(hn::PromoteTo(d, hn::LoadU(half, codes + i)), d, to + i);
    }
  }
  return i;
}

int64_t encode_fp16_natively([[maybe_unused]] const float* from, int64_t count,
                             [[maybe_unused]] uint16_t* to) {
  int64_t i = 0;
  if constexpr (has_f16c) {
    const hn::ScalableTag<float> d;
    const hn::Rebind<hwy::float16_t, decltype(d)> half;
    auto* codes = reinterpret_cast<hwy::float16_t*>(to);
    for (; i + lanes<float> <= count; i += lanes<float>) {
      hn::StoreU(hn::DemoteTo(half, hn::LoadU(d, from + i)), half, codes + i);
    }
  }
  return i;
}

// The compiler's own loops for these spend most of their time moving halves between lanes.
int64_t decode_bf16_natively([[maybe_unused]] const uint16_t* from, [[maybe_unused]] int64_t count,
                             [[maybe_unused]] float* to) {
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<float> d;
  const hn::Rebind<hwy::bfloat16_t, decltype(d)> half;
  const auto* codes = reinterpret_cast<const hwy::bfloat16_t*>(from);
#pragma GCC unroll 2
  for (; i <= count - lanes<float>; i += lanes<float>) {
    hn::StoreU(hn::PromoteTo(d, hn::LoadU(half, codes + i)), d, to + i);
  }
#endif
  return i;
}

int64_t encode_bf16_natively([[maybe_unused]] const float* from, [[maybe_unused]] int64_t count,
                             [[maybe_unused]] uint16_t* to) {
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<float> d;
  const hn::RebindToUnsigned<decltype(d)> words;
  const hn::Repartition<uint16_t, decltype(d)> halves;
  const auto rounded = [&](const float* at) HWY_ATTR {
    const auto x = hn::LoadU(d, at), nan = hn::BitCast(d, hn::Set(words, 0x7fff0000U));
    return hn::BitCast(halves, hn::IfThenElse(hn::Eq(x, x), nearest_bf16(d, x), nan));
  };
  for (; i + 2 * int64_t{lanes<float>} <= count; i += 2 * int64_t{lanes<float>}) {
    hn::StoreU(hn::ConcatOdd(halves, rounded(from + i + lanes<float>), rounded(from + i)), halves,
               to + i);
  }
#endif
  return i;
}

template <class From, class To>
void cast_values(const From* from, int64_t count, To* to) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = To(from[i]);
}

// The same rounding as Rounder's, in a third of the instructions, for the two usual formats.
bool round_to_half(const float* from, int64_t count, const Format& format, float* to) {
  if (format.storage == Storage::bf16) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = round_to_bf16(from[i]);
    return true;
  }
  if (format.storage != Storage::f16 || !has_f16c) return false;
  uint16_t codes[strip];
  for (int64_t i = 0; i < count; i += strip) {
    encode(from + i, std::min(strip, count - i), {codes, fp16});
    decode({codes, fp16}, std::min(strip, count - i), to + i);
  }
  return true;
}

}  // namespace

template <class T>
void round_values(const T* from, int64_t count, const Format& format, T* to) {
  if (holds(format, format_of<T>)) {
    if (to != from) std::copy_n(from, count, to);
    return;
  }
  if constexpr (std::is_same_v<T, float>) {
    if (round_to_half(from, count, format, to)) return;
  }
  element::with_rounder<T>(format, [=](const auto round) HWY_ATTR {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = round(from[i]);
  });
}

template <class T>
void decode(const Array& from, int64_t count, T* to) {
  const auto* codes = static_cast<const uint16_t*>(from.data);
  switch (from.format.storage) {
    case Storage::f64: return cast_values(static_cast<const double*>(from.data), count, to);
    case Storage::f32: return cast_values(static_cast<const float*>(from.data), count, to);
    case Storage::i32: return cast_values(static_cast<const int32_t*>(from.data), count, to);
    case Storage::i8: return cast_values(static_cast<const int8_t*>(from.data), count, to);
    case Storage::packed: return;  // Only `unpack` reads it.
    case Storage::bf16: {
      int64_t done = 0;
      if constexpr (std::is_same_v<T, float>) done = decode_bf16_natively(codes, count, to);
      for (int64_t i = done; i < count; ++i) to[i] = decode_bf16(codes[i]);
      return;
    }
    case Storage::f16: {
      int64_t done = 0;
      if constexpr (std::is_same_v<T, float>) done = decode_fp16_natively(codes, count, to);
#pragma omp simd
      for (int64_t i = done; i < count; ++i) to[i] = decode_fp16(codes[i]);
    }
  }
}

template <class T>
void encode(const T* from, int64_t count, const Array& to) {
  if (auto* wide = static_cast<double*>(to.data); to.format.storage == Storage::f64) {
    cast_values(from, count, wide);
    return round_values(wide, count, to.format, wide);
  }
  if (to.format == fp32) return cast_values(from, count, static_cast<float*>(to.data));
  if constexpr (std::is_same_v<T, double>) {
    // Going through float first would round twice. Rounded here, the rest of the way is exact.
    double rounded[strip];
    float narrowed[strip];
    for (int64_t i = 0; i < count; i += strip) {
      const int64_t n = std::min(strip, count - i);
      round_values(from + i, n, to.format, rounded);
      cast_values(rounded, n, narrowed);
      encode(narrowed, n, to + i);
    }
  } else if (to.format.storage == Storage::f32) {
    round_values(from, count, to.format, static_cast<float*>(to.data));
  } else if (auto* codes = static_cast<uint16_t*>(to.data); to.format.storage == Storage::bf16) {
    const int64_t done = encode_bf16_natively(from, count, codes);
#pragma omp simd
    for (int64_t i = done; i < count; ++i) codes[i] = encode_bf16(from[i]);
  } else {
    const int64_t done = encode_fp16_natively(from, count, codes);
#pragma omp simd
    for (int64_t i = done; i < count; ++i) codes[i] = encode_fp16(from[i]);
  }
}

template <class T>
const T* read_run(const Matrix& m, int64_t i, int64_t j, int64_t count, const Format& format,
                  T* buffer) {
  const T* values = read(m.at(i, j), count, buffer);
  if (m.scales != nullptr) {
    const T scale = m.scales[m.scales_by_column ? j : i];
#pragma omp simd
    for (int64_t x = 0; x < count; ++x) buffer[x] *= scale;
  }
  if (holds(format, m.array.format)) return values;
  round_values(values, count, format, buffer);
  return buffer;
}

template void decode(const Array&, int64_t, float*);
template void decode(const Array&, int64_t, double*);
template void encode(const float*, int64_t, const Array&);
template void encode(const double*, int64_t, const Array&);
template void round_values(const float*, int64_t, const Format&, float*);
template void round_values(const double*, int64_t, const Format&, double*);
template const float* read_run(const Matrix&, int64_t, int64_t, int64_t, const Format&, float*);
template const double* read_run(const Matrix&, int64_t, int64_t, int64_t, const Format&, double*);

namespace {

template <class Word>
void copy_words(const void* from, int64_t from_stride, void* to, int64_t to_stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    static_cast<Word*>(to)[i * to_stride] = static_cast<const Word*>(from)[i * from_stride];
  }
}

void copy_bits(const Array& from, int64_t from_stride, void* to, int64_t to_stride, int64_t count) {
  const int64_t width = element_bytes(from.format);
  if (from_stride == 1 && to_stride == 1) return void(memmove(to, from.data, count * width));
  switch (width) {
    case 1: return copy_words<uint8_t>(from.data, from_stride, to, to_stride, count);
    case 2: return copy_words<uint16_t>(from.data, from_stride, to, to_stride, count);
    case 4: return copy_words<uint32_t>(from.data, from_stride, to, to_stride, count);
    default: return copy_words<uint64_t>(from.data, from_stride, to, to_stride, count);
  }
}

template <class T>
void convert_strip(Array from, int64_t from_stride, Array to, int64_t to_stride, int64_t count) {
  alignas(64) char dense[strip * sizeof(double)];
  T buffer[strip];
  if (from_stride != 1) {
    copy_bits(from, from_stride, dense, 1, count);
    from.data = dense;
  }
  const T* values = read(from, count, buffer);
  if (to_stride == 1) return encode(values, count, to);
  alignas(64) char encoded[strip * sizeof(double)];
  encode(values, count, {encoded, to.format});
  copy_bits({encoded, to.format}, 1, to.data, to_stride, count);
}

}  // namespace

void convert(const View& from, const View& to) {
  const int last = from.rank - 1;
  const int64_t strips = ceil_div(from.shape[last], strip);
  int64_t lines = 1;
  for (int axis = 0; axis < last; ++axis) lines *= from.shape[axis];
  const bool same = from.array.format == to.array.format;
  const auto convert_one =
      any_fp64({from.array, to.array}) ? convert_strip<double> : convert_strip<float>;

  const int64_t grain = rows_per_task(std::min(strip, from.shape[last]));
  parallel_for(lines * strips, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t column = piece % strips * strip;
      Array source = from.array + column * from.strides[last];
      Array target = to.array + column * to.strides[last];
      for (int64_t axis = last - 1, line = piece / strips; axis >= 0; line /= from.shape[axis--]) {
        source = source + line % from.shape[axis] * from.strides[axis];
        target = target + line % from.shape[axis] * to.strides[axis];
      }
      const int64_t count = std::min(strip, from.shape[last] - column);
      same ? copy_bits(source, from.strides[last], target.data, to.strides[last], count)
           : convert_one(source, from.strides[last], target, to.strides[last], count);
    }
  });
}

template <class T>
void gather_rows_as(const GatherRows& g) {
  const int64_t width = g.table.columns;
  parallel_for(g.count, rows_per_task(width), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> row(width);
    for (int64_t i = begin; i < end; ++i) {
      const T* values = read_run<T>(g.table, g.indices[i], 0, width, format_of<T>, row);
      encode(values, width, g.out + i * width);
    }
  });
}

void gather_rows(const GatherRows& g) {
  any_fp64({g.table.array, g.out}) ? gather_rows_as<double>(g) : gather_rows_as<float>(g);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
