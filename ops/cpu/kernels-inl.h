// What the CPU kernel files share. Highway includes it once for each instruction set.

#if defined(GUARDBIT_OPS_CPU_KERNELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GUARDBIT_OPS_CPU_KERNELS_INL_H
#undef GUARDBIT_OPS_CPU_KERNELS_INL_H
#else
#define GUARDBIT_OPS_CPU_KERNELS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <vector>

#include "engine/parallel.h"
#include "ops/cpu/gemm/tiles.h"
#include "ops/cpu/memory.h"
#include "ops/kernels/kernels.h"
#include "ops/kernels/orders.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// codec.cpp: T is float or double. An Array goes by reference, since copying one that was just made
// waits for every earlier store, cache misses included.

template <class T>
void decode(const Array& from, int64_t count, T* to);
template <class T>
void encode(const T* from, int64_t count, const Array& to);
/// Rounds to `format` without leaving T. `to` may be `from`.
template <class T>
void round_values(const T* from, int64_t count, const Format& format, T* to);
/// The same, or stochastically if the format says so, with the noise of indices from `first` on.
template <class T>
void round_values(const T* from, int64_t count, const Format& format, T* to, Seed seed,
                  int64_t first);
/// `count` elements from (i, j) along the matrix's consecutive direction, scaled and rounded to
/// `format`. The result is in `buffer`, or in the matrix itself if nothing had to change.
template <class T>
const T* read_run(const Matrix& m, int64_t i, int64_t j, int64_t count, const Format& format,
                  T* buffer);

template <class T>
inline constexpr Format format_of = sizeof(T) == 8 ? fp64 : fp32;

/// The elements as T: in place if that is how they are stored, else in `buffer`.
template <class T>
const T* read(const Array& from, int64_t count, T* buffer) {
  if (from.format.storage == format_of<T>.storage) return static_cast<const T*>(from.data);
  decode(from, count, buffer);
  return buffer;
}

/// Where to compute the values for `to`, before `write`.
template <class T>
T* staging(const Array& to, T* buffer) {
  return to && to.format == format_of<T> ? static_cast<T*>(to.data) : buffer;
}

template <class T>
void write(const T* values, int64_t count, const Array& to) {
  if (to && values != to.data) encode(values, count, to);
}

inline bool any_fp64(std::initializer_list<Array> arrays) {
  return std::any_of(arrays.begin(), arrays.end(),
                     [](const Array& a) { return a && a.format.storage == Storage::f64; });
}

/// A matrix of one column has both strides 1. Its scales then say which way a run may go.
inline bool has_consecutive_rows(const Matrix& m) {
  return m.scales != nullptr ? !m.scales_by_column : m.column_stride == 1;
}

/// round_to_bf16 without its care for a NaN, whose carry could reach the sign. See `plain_nan`.
template <class D, class V>
HWY_INLINE V nearest_bf16(D d, V x) {
  const hn::RebindToSigned<D> w;
  const auto bits = hn::BitCast(w, x);
  const auto carry = hn::Add(hn::And(hn::ShiftRight<16>(bits), hn::Set(w, 1)), hn::Set(w, 0x7fff));
  return hn::BitCast(d, hn::And(hn::Add(bits, carry), hn::Set(w, -0x10000)));
}

/// x, but a NaN has no low bits, and nor then has a product with it.
HWY_INLINE float plain_nan(float x) { return std::isnan(x) ? math::not_a_number<float> : x; }

/// `read_run` for loops over many short runs: it compares the formats once, and widens the usual
/// ones without a call. The matrix and the format must outlive it.
template <class T>
class Runs {
 public:
  Runs(const Matrix& m, const Format& format)
      : m_(m),
        format_(format),
        plain_(m.scales == nullptr && holds(format, m.array.format) ? m.array.format.storage
                                                                    : Storage::packed),
        int8_to_bf16_(m.scales != nullptr && format == bf16) {}

  /// Whether a run is read where it lies.
  bool in_place() const { return plain_ == format_of<T>.storage; }

  /// Whether a run goes to the buffer without a call, if its length is a multiple of 16.
  bool only_widens() const {
    return (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3) && std::is_same_v<T, float> &&
           (plain_ == Storage::bf16 || plain_ == Storage::f16);
  }

  HWY_INLINE const T* operator()(int64_t i, int64_t j, int64_t count, T* buffer) const {
    const int64_t at = i * m_.row_stride + j * m_.column_stride;
    if (in_place()) return static_cast<const T*>(m_.array.data) + at;
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
    if constexpr (std::is_same_v<T, float>) {
      if (count % 16 == 0 && plain_ == Storage::bf16)
        return widen<hwy::bfloat16_t>(at, count, buffer);
      if (count % 16 == 0 && plain_ == Storage::f16)
        return widen<hwy::float16_t>(at, count, buffer);
      if (count % 16 == 0 && int8_to_bf16_) {
        return dequantise(at, count, m_.scales[m_.scales_by_column ? j : i], buffer);
      }
    }
#endif
    return read_run(m_, i, j, count, format_, buffer);
  }

 private:
  template <class Half>
  HWY_INLINE const T* widen(int64_t at, int64_t count, T* to) const {
    const hn::ScalableTag<T> d;
    const hn::Rebind<Half, decltype(d)> half;
    const Half* const from = static_cast<const Half*>(m_.array.data) + at;
#pragma GCC unroll 4
    for (int64_t x = 0; x < count; x += hn::MaxLanes(d)) {
      hn::StoreU(hn::PromoteTo(d, hn::LoadU(half, from + x)), d, to + x);
    }
    return to;
  }

  HWY_INLINE const T* dequantise(int64_t at, int64_t count, T scale, T* to) const {
    const hn::ScalableTag<T> d;
    const hn::RebindToSigned<decltype(d)> words;
    const hn::Rebind<int8_t, decltype(d)> bytes;
    const int8_t* const from = static_cast<const int8_t*>(m_.array.data) + at;
    const auto scales = hn::Set(d, plain_nan(scale));
    for (int64_t x = 0; x < count; x += hn::MaxLanes(d)) {
      const auto codes = hn::ConvertTo(d, hn::PromoteTo(words, hn::LoadU(bytes, from + x)));
      hn::StoreU(nearest_bf16(d, hn::Mul(codes, scales)), d, to + x);
    }
    return to;
  }

  const Matrix& m_;
  const Format& format_;
  Storage plain_;  // `packed` if the elements need more than widening.
  bool int8_to_bf16_;
};

/// Asks for a cache line, which need not exist.
HWY_INLINE void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-no-int-to-ptr)
}

/// Asks for elements that the hardware would not foresee, because they start a new row.
HWY_INLINE void prefetch(const Array& from, int64_t count) {
  const int64_t bytes = count * element_bytes(from.format);
  for (int64_t at = 0; at < bytes; at += 64) fetch(uintptr_t(from.data) + at);
}

/// Elementwise kernels widen this many elements at a time, which stay in L1.
inline constexpr int64_t strip = 512;
/// Enough elements for a task to outweigh handing it to a thread.
inline constexpr int64_t task_size = 8192;
inline int64_t rows_per_task(int64_t width) { return ceil_div(task_size, width); }

/// Calls body(tensor, begin, end) for each `length` elements of each tensor, across the threads.
template <class Tensor, class Body>
void for_pieces(std::span<const Tensor> tensors, int64_t length, const Body& body) {
  std::vector<int64_t> starts{0};
  for (const Tensor& t : tensors) starts.push_back(starts.back() + ceil_div(t.count, length));
  parallel_for(starts.back(), 1, [&](int64_t piece, int64_t) HWY_ATTR {
    const int64_t i = std::upper_bound(starts.begin(), starts.end(), piece) - starts.begin() - 1;
    const int64_t begin = (piece - starts[i]) * length;
    body(tensors[i], begin, std::min(begin + length, tensors[i].count));
  });
}

// rows.cpp: sums in 32 lanes and a fixed tree, whatever the vector width.

template <class T>
T sum_of(const T* x, int64_t count);
template <class T>
T dot(const T* x, const T* y, int64_t count);
/// A NaN may or may not be passed over.
template <class T>
T largest(const T* x, int64_t count);
/// to = exp((x - top) * scale), for whole groups of `sum_lanes` elements of which none is above
/// top.
template <class T>
void exponentials(const T* x, int64_t count, T top, T scale, T* to);

// microkernel.cpp

/// The block of the result that is held in registers.
inline constexpr int tile_rows = 6;
inline constexpr int tile_vectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;
template <class T>
inline constexpr int lanes = int(hn::MaxLanes(hn::ScalableTag<T>()));
template <class T>
inline constexpr int panel = tile_vectors * lanes<T>;

/// The scale of each of `count` elements from `column` on, in blocks of `width`. `to` has room for
/// a vector more.
template <class T>
void spread_scales(const float* scales, int64_t width, int64_t column, int64_t count, T* to) {
  if (width == 1) return decode<T>({const_cast<float*>(scales + column), fp32}, count, to);
  const hn::ScalableTag<T> d;
  for (int64_t j = 0, block = column / width; j < count; ++block) {
    const auto scale = hn::Set(d, T(scales[block]));
    const int64_t end = std::min(count, (block + 1) * width - column);
    for (; j < end; j += lanes<T>) hn::StoreU(scale, d, to + j);
    j = end;
  }
}

/// Columns [j, j + n) of rows [i, i + k) of a matrix, rounded to `format`, as panels of
/// [k, Width], the last one filled up with zeros. Width is panel<T> or tile_rows.
template <int Width, class T>
void pack(const Matrix& m, int64_t i, int64_t k, int64_t j, int64_t n, const Format& format, T* to);

/// Cache lines that `multiply` asks for, one every few products. Asked for in a burst, they would
/// fill the core's queue of misses and stall it.
struct Wanted {
  struct Bytes {
    uintptr_t first = 0, end = 0;
  };
  Bytes now;
  const Bytes* later = nullptr;  // They end with an empty one.
};

/// c = scale * a b, or with `add`, c += scale * a b. Rows of c have room for whole vectors.
template <class T>
struct Block {
  int64_t m, n, k;
  const T* a;
  int64_t a_row, a_step;
  const T* b;  // From `pack`.
  int64_t b_panel;
  T* c;
  int64_t c_row;
  bool add = false;
  T scale = 1;
  Wanted* wanted = nullptr;
  bool paired = false;  // Whether a and b are from `pair_up`, and k counts pairs.
};

template <class T>
void multiply(const Block<T>& block);

// pairs.cpp

/// Plain scalars imitate the instruction, and so every machine tests what is built around it.
inline constexpr bool has_pairs = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_SCALAR;
bool multiplies_pairs();

/// From [rows, Width] bf16 values to [rows / 2, Width] words. Returns the least magnitude but zero.
template <int Width>
float pair_up(const float* from, int64_t rows, float* to);
/// Whether pairs with these least magnitudes give the bits of FMAs.
bool stays_normal(float least_a, float least_b);

template <class D, class V>
HWY_INLINE void add_pair(D, [[maybe_unused]] V& sum, [[maybe_unused]] V a, [[maybe_unused]] V b) {
#if HWY_TARGET == HWY_AVX3
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#elif HWY_TARGET == HWY_SCALAR
  const auto flushed = [](float x) { return std::fabs(x) < 0x1p-126F ? 0 * x : x; };
  for (const int shift : {0, 16}) {
    const auto half = [&](V word) {
      return flushed(math::from_bits<float>(math::to_bits(word.raw) << shift & 0xffff0000U));
    };
    sum.raw = flushed(std::fma(half(a), half(b), sum.raw));
  }
#endif
}

// integer_gemm.cpp

/// a b for i8 matrices: the exact sums, each rounded once to T.
template <class T>
void integer_sums(const Matrix& a, const Matrix& b, T* to, int64_t to_row);
/// totals += the product, for one that `has_block_sums`. They have room for whole tiles.
void add_block_sums(const Product& p, float* totals, int64_t pitch);
/// The rows that those two take at once.
inline constexpr int64_t integer_tile_rows = 48;

/// a b + c, rounded once. Highway's scalar MulAdd rounds twice.
template <class D, class V>
HWY_INLINE V fused(D d, V a, V b, V c) {
  if constexpr (HWY_TARGET == HWY_SCALAR) {
    return hn::Set(d, std::fma(hn::GetLane(a), hn::GetLane(b), hn::GetLane(c)));
  } else {
    return hn::MulAdd(a, b, c);
  }
}

/// total = scale * sum for the first chunk, and total += scale * sum for the others.
template <class D, class V>
HWY_INLINE void add_chunk(D d, V sum, float scale, bool first, float* total) {
  const V factor = hn::Set(d, scale);
  hn::StoreU(first ? hn::Mul(factor, sum) : fused(d, factor, sum, hn::LoadU(d, total)), d, total);
}

/// sum += a b, in an unrolled loop that needs nearly every register. x86 has three forms of FMA,
/// and given the choice GCC moves the sums around until it spills them.
template <class D, class V>
HWY_INLINE void add_product([[maybe_unused]] D d, V& sum, V a, V b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if constexpr (sizeof(hn::TFromD<D>) == 4) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  } else {
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  }
#else
  sum = fused(d, a, b, sum);
#endif
}

/// Makes the compiler forget where an address or offset came from, so that it uses the value as it
/// is, and derives no pointers that each need an instruction to step.
template <class T>
HWY_INLINE void pin(T& value) {
  asm volatile("" : "+r"(value));
}

/// Makes the compiler finish a vector here, and so keep the source's order.
template <class V>
HWY_INLINE void pin_vector([[maybe_unused]] V& vector) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  asm volatile("" : "+v"(vector.raw));
#endif
}

/// The element that lies `bytes` past `base`.
template <class T>
HWY_INLINE const T* offset_by(const T* base, int64_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(base) + bytes);
}

// gemm.cpp

/// Adds the addend to finished sums, whose rows lie `pitch` apart, and rounds them into the result.
template <class T>
void finish(const Gemm& g, const Place& place, T* sums, int64_t pitch);

/// Copies the running totals of `g.start` to where the sums will grow, unless they lie there.
template <class T>
void start_sums(const Gemm& g, const Place& place, T* sums, int64_t pitch) {
  for (int64_t i = 0; i < place.rows; ++i) {
    const Array from = g.start.at(place.row + i, place.column);
    if (from.data != sums + i * pitch) decode(from, place.columns, sums + i * pitch);
  }
}

// one_row.cpp, one_row_codes.cpp and thin.cpp: products whose time goes into reading one operand.
// Each gives the bits of the general kernel, or returns false if the product is not of its kind.

bool multiply_one_row(const Gemm& g);
bool multiply_one_row_of_codes(const Gemm& g);
bool multiply_thin(const Gemm& g);

// attention/

/// Turns rows of scores, `pitch` apart, into probabilities. The first is that of this head and
/// query and sees `visible` keys, and each later query sees one more. All are filled up with zeros
/// to whole groups of lanes. `log_sums` is optional.
template <class T>
void softmax_of_scores(const Attention& a, int64_t head, int64_t query, int64_t visible,
                       int64_t rows, T* scores, int64_t pitch, T* log_sums);
/// For decoding, in float.
void attend_one_query(const Attention& a);

// The kernels of ops/kernels/kernels.h.

void convert(const View& from, const View& to);
void add(std::span<const Array> terms, Array out, int64_t count);
void block_maxima(const Blocks& in, Counted counted, Array maxima);
void block_scales(const ScaleBlocks& s);
void round_blocks(const RoundBlocks& r);
void hadamard(const Blocks& in, Array out);
void pack_rows(const PackRows& p);
void unpack(const Unpack& u);
void gather_rows(const GatherRows& g);
void scatter_rows(const ScatterRows& s);
void gemm(const Gemm& g);
/// For what is not `is_plain`.
void modelled_gemm(const Gemm& g);
bool packed_gemm(const Gemm& g);
void map(const Map& m);
void dropout(const Dropout& d);
void digest(std::span<const Run> runs);
void adamw(std::span<const AdamTensor> tensors, const element::AdamSettings& settings,
           const element::StepTotals* totals);
void reduce(const Reduce& r);
void norm(const RowNorm& n, Array y);
void norm_gradient(const RowNorm& n, const NormGradient& g);
void rope(const Rope& r);
void softmax(const Softmax& s);
void cross_entropy(const CrossEntropy& c);
void attention(const Attention& a);
void attention_gradient(const Attention& a, const AttentionGradient& g);

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
