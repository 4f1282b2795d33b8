// Exact sums of squares, and hashes. ops/kernels/digest_math.h has their arithmetic.

#include "ops/cpu/targets.h"

#include <mutex>

#include "ops/cpu/kernels-inl.h"
#include "ops/kernels/digest_math.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

using element::ExactSum;
static_assert(strip <= ExactSum::longest);

// Magnitudes order as their bits do, and comparisons of integers vectorise.
template <class T>
struct Extremes {
  T least, largest;  // The first passes over zeros.

  Extremes(const T* x, int64_t count) {
    math::Bits<T> low = math::to_bits(math::infinity<T>) - 1, high = 0;
#pragma omp simd reduction(min : low) reduction(max : high)
    for (int64_t i = 0; i < count; ++i) {
      const math::Bits<T> size = math::to_bits(std::fabs(x[i]));
      high = std::max(high, size);
      low = std::min(low, size - 1);
    }
    least = math::from_bits<T>(low + 1);
    largest = math::from_bits<T>(high);
  }
};

// The usual case in one pass: a strip of floats that lie within a factor of 2^18. What one
// extraction leaves of their squares then spans so few bits that a plain sum of it is exact.
HWY_NOINLINE std::array<double, 2> close_squares(const float* x, double shift) {
  const hn::ScalableTag<double> d;
  const hn::Rebind<float, decltype(d)> narrow;
  // Several sums at once, since each addition waits for the one before it.
  constexpr int chains = 4;
  hn::Vec<decltype(d)> shifted[chains], rests[chains];
#pragma GCC unroll 4
  for (int c = 0; c < chains; ++c) shifted[c] = hn::Set(d, shift), rests[c] = hn::Zero(d);
  for (const float* const end = x + strip; x != end; x += int64_t{chains} * lanes<double>) {
    fetch(uintptr_t(x + strip));
#pragma GCC unroll 4
    for (int c = 0; c < chains; ++c) {
      // A float's square is exact in a double, so these round only as `split_off` does.
      const auto value = hn::PromoteTo(d, hn::LoadU(narrow, x + c * lanes<double>));
      const auto sum = hn::MulAdd(value, value, shifted[c]);
      rests[c] = hn::Add(rests[c], hn::MulAdd(value, value, hn::Sub(shifted[c], sum)));
      shifted[c] = sum;
    }
  }
  auto lead = hn::Zero(d), rest = hn::Zero(d);
#pragma GCC unroll 4
  for (int c = 0; c < chains; ++c) {
    lead = hn::Add(lead, hn::Sub(shifted[c], hn::Set(d, shift)));
    rest = hn::Add(rest, rests[c]);
  }
  return {hn::GetLane(hn::SumOfLanes(d, lead)), hn::GetLane(hn::SumOfLanes(d, rest))};
}

template <class T>
void add_squares(const T* x, int64_t count, double* digits) {
  const auto add = [&](double sum) {
    ExactSum::spread(sum, [&](int i, double amount) { digits[i] += amount; });
  };
  const Extremes<T> sizes(x, count);
  double top = double(sizes.largest) * double(sizes.largest);
  if (!ExactSum::fits(top)) return add(top * HUGE_VAL);
  if constexpr (std::is_same_v<T, float>) {
    if (count == strip && top > 0 && sizes.largest <= 0x1p18 * sizes.least) {
      for (const double sum : close_squares(x, ExactSum::shifter(top))) add(sum);
      return;
    }
  }
  alignas(64) double terms[strip];
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) terms[i] = double(x[i]) * double(x[i]);
  while (top > 0) {
    const double shift = ExactSum::shifter(top);
    double sum = 0;
    int64_t left = 0;
#pragma omp simd reduction(+ : sum) reduction(max : left)
    for (int64_t i = 0; i < count; ++i) {
      sum += ExactSum::split_off(terms[i], shift);
      left = std::max(left, int64_t(math::to_bits(std::fabs(terms[i]))));
    }
    add(sum);
    top = math::from_bits<double>(left);
  }
}

template <class T>
HWY_NOINLINE uint32_t hash_of(const T* x, int64_t count, int64_t first, const Split& split) {
  uint32_t hash = 0;
  for (int64_t at = 0, length = 0; at < count; at += length) {
    length = split.adjoining(first + at, count - at);
    const auto index = uint32_t(split.whole(first + at));
#pragma omp simd reduction(+ : hash)
    for (int32_t i = 0; i < int32_t(length); ++i) hash += element::hashed(x[at + i], index + i);
  }
  return hash;
}

template <class T>
uint32_t digest_piece(const Run& run, int64_t begin, int64_t end, double* digits) {
  uint32_t hash = 0;
  for (int64_t i = begin; i < end; i += strip) {
    alignas(64) T buffer[strip];
    const int64_t count = std::min(strip, end - i);
    const T* x = read(run.array + i, count, buffer);
    if (run.squares == nullptr) prefetch(run.array + (i + 2 * strip), strip);
    if (run.hash != nullptr) hash += hash_of(x, count, run.first + i, run.split);
    if (run.squares != nullptr) add_squares(x, count, digits);
  }
  return hash * run.times;
}

}  // namespace

void digest(std::span<const Run> runs) {
  std::mutex mutex;
  for_pieces(runs, 8 * task_size, [&](const Run& run, int64_t begin, int64_t end) HWY_ATTR {
    double digits[ExactSum::digits] = {};
    const uint32_t hash = any_fp64({run.array}) ? digest_piece<double>(run, begin, end, digits)
                                                : digest_piece<float>(run, begin, end, digits);
    const std::lock_guard lock(mutex);
    if (run.hash != nullptr) *run.hash = uint32_t(uint64_t(*run.hash) + hash);
    for (int i = 0; run.squares != nullptr && i < ExactSum::digits; ++i)
      run.squares[i] += digits[i];
  });
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
