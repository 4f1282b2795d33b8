#include "lab/telemetry/measure.h"

#include <algorithm>
#include <bit>
#include <mutex>

#include "engine/parallel.h"
#include "ops/kernels/kernels.h"
#include "ops/ops.h"

namespace guardbit::detail {
namespace {

// A thread takes `piece` elements at a time, and widens `chunk` of them into its first cache.
constexpr int64_t piece = 1 << 16, chunk = 2048;

// A tensor's values in row-major order, read a chunk at a time.
class Values {
 public:
  explicit Values(const Tensor& x) : x_(x.to(cpu())) {
    const bool has_codes = is_scaled(x.format()) || x.format().storage == Storage::packed;
    x_ = (has_codes ? x_.to(fp32) : x_).contiguous();
    array_ = x_.array();
  }

  int64_t count() const { return x_.count(); }
  bool is_double() const { return wide_for(array_.format) == fp64; }

  template <class T>
  const T* read(int64_t first, int64_t count, std::array<T, chunk>& buffer) const {
    const Format& format = sizeof(T) == 8 ? fp64 : fp32;
    if (array_.format == format) return static_cast<const T*>(array_.data) + first;
    cpu().convert({array_ + first, 1, {count}, {1}}, {{buffer.data(), format}, 1, {count}, {1}});
    return buffer.data();
  }

  // Calls visit(values, count) on each chunk of [begin, end).
  template <class T, class Visit>
  void walk(int64_t begin, int64_t end, const Visit& visit) const {
    std::array<T, chunk> buffer;
    for (int64_t at = begin; at < end; at += chunk) {
      const int64_t count = std::min(chunk, end - at);
      visit(read(at, count, buffer), count);
    }
  }

 private:
  Tensor x_;
  Array array_;
};

template <class T>
double peak_of(const Values& values, int64_t begin, int64_t end) {
  T most = 0, poison = 0;
  values.walk<T>(begin, end, [&](const T* x, int64_t count) {
    T high = 0, bad = 0;
#pragma omp simd reduction(max : high) reduction(+ : bad) simdlen(16)
    for (int64_t i = 0; i < count; ++i) {
      high = high > std::abs(x[i]) ? high : std::abs(x[i]);
      bad += x[i] * 0;
    }
    most = std::max(most, high);
    poison += bad;
  });
  return poison == 0 ? most : INFINITY;
}

// TensorStats before its counts become shares.
struct Counts {
  static constexpr int lowest = -1074;
  std::vector<int64_t> by_exponent = std::vector<int64_t>(1024 - lowest);
  int64_t zero = 0, nonfinite = 0;
  double smallest = INFINITY, largest = 0;

  void add(double value) {
    const double size = std::abs(value);
    if (size == 0 || !std::isfinite(size)) {
      ++(size == 0 ? zero : nonfinite);
      return;
    }
    ++by_exponent[std::ilogb(size) - lowest];
    smallest = std::min(smallest, size);
    largest = std::max(largest, size);
  }
};

// One piece of zeros and normal floats, which nearly all are, counted from their bits.
struct FloatCounts {
  // Neighbours tend to share an exponent, and would wait for each other in a single table.
  static constexpr int tables = 8;
  std::array<std::array<uint32_t, 256>, tables> by_field{};
  float smallest = INFINITY, largest = 0;

  void add(const float* x, int64_t count) {
    std::array<uint8_t, chunk> fields;
    float low = smallest, high = largest;
#pragma omp simd reduction(min : low) reduction(max : high) simdlen(16)
    for (int64_t i = 0; i < count; ++i) {
      const float size = std::abs(x[i]), nonzero = size == 0 ? INFINITY : size;
      fields[i] = uint8_t(std::bit_cast<uint32_t>(size) >> 23);
      low = low < nonzero ? low : nonzero;
      high = high > size ? high : size;
    }
    smallest = low;
    largest = high;
    int64_t i = 0;
    for (; i + tables <= count; i += tables) {
#pragma GCC unroll 8
      for (int table = 0; table < tables; ++table) ++by_field[table][fields[i + table]];
    }
    for (; i < count; ++i) ++by_field[0][fields[i]];
  }

  int64_t total(int field) const {
    int64_t sum = 0;
    for (const auto& table : by_field) sum += table[field];
    return sum;
  }

  bool is_ordinary() const { return total(255) == 0 && smallest >= 0x1p-126F; }

  void add_to(Counts& all) const {
    all.zero += total(0);
    for (int field = 1; field < 255; ++field) {
      all.by_exponent[field - 127 - Counts::lowest] += total(field);
    }
    all.smallest = std::min<double>(all.smallest, smallest);
    all.largest = std::max<double>(all.largest, largest);
  }
};

Difference unmasked_difference(const double* a, const double* b, int64_t count, double factor) {
  Difference sum;
  for (int64_t i = 0; i < count; ++i) {
    if (a[i] == -INFINITY && b[i] == -INFINITY) continue;
    sum += {(factor * a[i] - b[i]) * (factor * a[i] - b[i]), b[i] * b[i]};
  }
  return sum;
}

std::vector<Difference> differences(const Tensor& x, const Tensor& truth, double factor,
                                    int64_t run) {
  const Values found(x), exact(truth);
  const int64_t count = exact.count();
  std::vector<Difference> runs(ceil_div(count, run));
  parallel_for(std::ssize(runs), ceil_div(piece, run), [&](int64_t first, int64_t last) {
    std::array<double, chunk> buffer;
    for (int64_t r = first; r < last; ++r) {
      int64_t at = r * run;
      exact.walk<double>(at, std::min(count, at + run), [&](const double* b, int64_t n) {
        const double* a = found.read(at, n, buffer);
        double error = 0, size = 0;
#pragma omp simd reduction(+ : error, size) simdlen(8)
        for (int64_t i = 0; i < n; ++i) {
          error += (factor * a[i] - b[i]) * (factor * a[i] - b[i]);
          size += b[i] * b[i];
        }
        runs[r] +=
            std::isinf(size) ? unmasked_difference(a, b, n, factor) : Difference{error, size};
        at += n;
      });
    }
  });
  return runs;
}

// A prime, so that a channel of large values is spread over the buckets whatever the width is.
constexpr int64_t buckets = 1021;

// The signs for the `round`-th run of `buckets` elements: a random window on one random table.
const double* signs_for(int64_t round) {
  constexpr int64_t windows = 1 << 13;
  static const std::vector<double> table = [] {
    std::vector<double> signs(windows + buckets);
    for (size_t i = 0; i < signs.size(); ++i) signs[i] = Seed{1}.bits(i) % 2 == 0 ? 1 : -1;
    return signs;
  }();
  return &table[Seed{2}.bits(round) % windows];
}

}  // namespace

double peak(const Tensor& x) {
  if (!x) return 0;
  const Values values(x);
  std::vector<double> peaks(ceil_div(values.count(), piece) + 1);
  parallel_for(values.count(), piece, [&](int64_t begin, int64_t end) {
    peaks[begin / piece] =
        (values.is_double() ? peak_of<double> : peak_of<float>)(values, begin, end);
  });
  return *std::max_element(peaks.begin(), peaks.end());
}

TensorStats measure(const Tensor& x, const Format& format) {
  TensorStats stats{.format = std::string(format.name), .count = x.count()};
  if (!is_scaled(format)) {
    stats.range = {smallest_subnormal(format), smallest_normal(format), largest_finite(format)};
  }
  if (stats.count == 0) return stats;

  const Values values(x);
  Counts all;
  std::mutex mutex;
  parallel_for(values.count(), piece, [&](int64_t begin, int64_t end) {
    FloatCounts quick;
    if (!values.is_double()) {
      values.walk<float>(begin, end, [&](const float* v, int64_t n) { quick.add(v, n); });
    }
    const std::lock_guard lock(mutex);
    if (!values.is_double() && quick.is_ordinary()) return quick.add_to(all);
    values.walk<double>(begin, end, [&](const double* v, int64_t n) {
      for (int64_t i = 0; i < n; ++i) all.add(v[i]);
    });
  });

  stats.overflowed = double(all.nonfinite) / double(stats.count);
  stats.zero = double(all.zero) / double(stats.count);
  if (all.largest == 0) return stats;
  stats.smallest = all.smallest;
  stats.largest = all.largest;
  stats.first_exponent = std::ilogb(all.smallest);
  int64_t subnormal = 0;
  for (int e = stats.first_exponent; e <= std::ilogb(all.largest); ++e) {
    stats.histogram.push_back(all.by_exponent[e - Counts::lowest]);
    if (std::ldexp(1.0, e) < stats.range.smallest_normal) subnormal += stats.histogram.back();
  }
  stats.subnormal = double(subnormal) / double(stats.count);
  return stats;
}

void merge(TensorStats& into, const TensorStats& more) {
  if (more.count == 0) return;
  // By way of whole counts, so that the order of merging changes nothing.
  for (const auto share : {&TensorStats::overflowed, &TensorStats::zero, &TensorStats::flushed,
                           &TensorStats::subnormal}) {
    into.*share = (std::round(into.*share * double(into.count)) +
                   std::round(more.*share * double(more.count))) /
                  double(into.count + more.count);
  }
  into.count += more.count;
  if (more.histogram.empty()) return;
  if (into.histogram.empty()) {
    into.smallest = more.smallest;
    into.first_exponent = more.first_exponent;
  }
  into.smallest = std::min(into.smallest, more.smallest);
  into.largest = std::max(into.largest, more.largest);
  const int first = std::min(into.first_exponent, more.first_exponent);
  into.histogram.insert(into.histogram.begin(), into.first_exponent - first, 0);
  into.first_exponent = first;
  const size_t offset = more.first_exponent - first;
  into.histogram.resize(std::max(into.histogram.size(), offset + more.histogram.size()));
  for (size_t i = 0; i < more.histogram.size(); ++i)
    into.histogram[offset + i] += more.histogram[i];
}

double median_magnitude(const TensorStats& stats) {
  int64_t all = 0, below = 0;
  for (const int64_t count : stats.histogram) all += count;
  for (size_t i = 0; i < stats.histogram.size(); ++i) {
    below += stats.histogram[i];
    if (2 * below >= all) return std::ldexp(1.5, stats.first_exponent + int(i));
  }
  return 0;
}

double Difference::relative() const {
  if (error == 0) return 0;
  return std::isfinite(error) && std::isfinite(truth) ? std::sqrt(error / truth) : INFINITY;
}

Difference difference(const Tensor& x, const Tensor& truth, double factor) {
  if (x.count() != truth.count()) return {INFINITY, 1};
  Difference all;
  for (const Difference& run : differences(x, truth, factor, piece)) all += run;
  return all;
}

std::vector<Difference> row_differences(const Tensor& x, const Tensor& truth) {
  return differences(x, truth, 1, truth.rank() > 0 && truth.count() > 0 ? truth.size(-1) : 1);
}

Sketch::Sketch(const Tensor& x, double factor) {
  const Values values(x);
  constexpr int64_t rounds_in_piece = 64;
  std::vector<Sketch> pieces(ceil_div(values.count(), rounds_in_piece * buckets));
  parallel_for(ceil_div(values.count(), buckets), rounds_in_piece,
               [&](int64_t first, int64_t last) {
                 std::vector<double>& own = pieces[first / rounds_in_piece].sums_;
                 own.resize(std::min(buckets, values.count()));
                 double* const sums = own.data();
                 std::array<double, chunk> buffer;
                 for (int64_t round = first; round < last; ++round) {
                   const int64_t count = std::min(buckets, values.count() - round * buckets);
                   const double* v = values.read(round * buckets, count, buffer);
                   const double* signs = signs_for(round);
#pragma omp simd
                   for (int64_t i = 0; i < count; ++i)
                     sums[i] += v[i] == -INFINITY ? 0 : signs[i] * v[i];
                 }
               });
  for (const Sketch& part : pieces) add(part, factor);
}

void Sketch::add(const Sketch& more, double factor) {
  sums_.resize(std::max(sums_.size(), more.sums_.size()));
  for (size_t i = 0; i < more.sums_.size(); ++i) sums_[i] += factor * more.sums_[i];
}

double Sketch::squared_norm() const {
  double sum = 0;
  for (const double value : sums_) sum += value * value;
  return sum;
}

Difference Sketch::from(const Sketch& truth) const {
  Sketch error = *this;
  error.add(truth, -1);
  return {error.squared_norm(), truth.squared_norm()};
}

std::vector<double> sample(const Source& read, Range held, int64_t count, int64_t units) {
  const int64_t stride = ceil_div(ceil_div(count, unit_size), units) * unit_size;
  std::vector<double> values;
  for (int64_t at = round_up(held.begin, stride); at < held.end; at += stride) {
    const int64_t end = std::min(held.end, at + unit_size);
    const std::vector<double> unit = read(at - held.begin, end - held.begin).to_vector<double>();
    values.insert(values.end(), unit.begin(), unit.end());
  }
  return values;
}

Source slices_of(const Tensor& x) {
  return [x](int64_t begin, int64_t end) { return x.sliced(0, begin, end); };
}

Source weights_of(const Parameter& p) {
  if (!p.remainder) return slices_of(p.master);
  return [&p](int64_t begin, int64_t end) {
    return p.master.sliced(0, begin, end).to(fp64) + p.remainder.sliced(0, begin, end).to(fp64);
  };
}

Call widened(const Event& event, Call call, const Format& wide) {
  const auto widen = [&](Tensor& x) {
    if (x && x.format() != int32) x = x.to(wide);
  };
  call.formats = Formats::all(wide);
  call.output = wide;
  std::for_each(call.inputs.begin(), call.inputs.end(), widen);
  std::for_each(call.outputs.begin(), call.outputs.end(), widen);
  widen(call.dy);
  for (std::optional<Format>& format : call.wanted) {
    if (format) format = wide;
  }
  // What forward saved, such as softmax's sums, came from inner values that had been rounded.
  if (event.pass == Pass::backward && event.op.inner && !event.op.is_loss) {
    call.outputs = run(event.op, Pass::forward, call, nullptr);
  }
  return call;
}

}  // namespace guardbit::detail
