// The gradient norm, the hashes and AdamW. A step has hundreds of tensors, many of them small, so
// one launch works through a table of them.

#include <vector>

#include "ops/cuda/kernels/elements.h"
#include "ops/kernels/digest_math.h"

namespace guardbit::detail::cuda {
namespace {

// Entries that each own a stretch of the launch's jobs, from their `first_job` on.
template <class Entry>
struct Table {
  const Entry* entries;
  int size;

  __device__ __forceinline__ const Entry& owner(int64_t job) const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (entries[middle].first_job <= job) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return entries[low];
  }
};

template <class Entry>
struct JobList {
  std::vector<Entry> entries;
  int64_t jobs = 0;

  void add(Entry entry, int64_t job_count) {
    entry.first_job = jobs;
    if (job_count > 0) entries.push_back(entry);
    jobs += job_count;
  }

  template <class Launch>
  void run(Stream& stream, const Launch& launch_with) const {
    if (jobs == 0) return;
    const Scratch table(stream, entries.size() * sizeof(Entry));
    stream.upload(table.data(), entries.data(), entries.size() * sizeof(Entry));
    launch_with(Table<Entry>{table.data<Entry>(), int(entries.size())});
  }
};

using element::ExactSum;

struct DigestEntry {
  Slot slot;
  int64_t count, first;
  Split split;
  double *squares, *hash;
  uint32_t times;
  bool packs;
  int64_t first_job;
};

// A block's share, long enough for the blocks not to queue for the sums that they all add to.
constexpr int64_t digest_stretch = 1 << 16;
// A lane's terms of one extraction, which it holds in registers.
constexpr int lane_terms = 2 * pack_size;
static_assert(lane_terms * warp_size <= ExactSum::longest);

struct BlockDigest {
  double digits[ExactSum::digits], hash;
};

__device__ __forceinline__ void add_squares(double (&terms)[lane_terms], BlockDigest& sums) {
  const auto largest = [&] {
    double top = 0;
#pragma unroll
    for (const double term : terms) top = math::maximum(top, std::fabs(term));
#pragma unroll
    for (int mask = warp_size / 2; mask > 0; mask /= 2)
      top = math::maximum(top, exchange(top, mask));
    return top;
  };
  for (double top = largest(); top != 0; top = largest()) {
    double sum = 0;
#pragma unroll
    for (double& term : terms) sum += ExactSum::split_off(term, ExactSum::shifter(top));
    sum = ExactSum::fits(top) ? lane_sum(sum) : top * math::infinity<double>;
    if (threadIdx.x % warp_size == 0) {
      ExactSum::spread(sum, [&](int i, double amount) { add_atomically(sums.digits[i], amount); });
    }
    if (!math::is_finite(sum)) return;
  }
}

// Every atomic addition here is of integers that doubles hold, so their order changes no bit.
__global__ void digest_elements(Table<DigestEntry> table) {
  const DigestEntry run = table.owner(blockIdx.x);
  auto& sums = shared_memory<BlockDigest>();
  if (threadIdx.x < ExactSum::digits) sums.digits[threadIdx.x] = 0;
  if (threadIdx.x == 0) sums.hash = 0;
  __syncthreads();

  const int64_t begin = (blockIdx.x - run.first_job) * digest_stretch;
  const int64_t end = std::min(run.count, begin + digest_stretch);
  const int lane = threadIdx.x % warp_size;
  uint32_t hash = 0;
  for (int64_t at = begin + (threadIdx.x - lane) * lane_terms; at < end;
       at += block_size * lane_terms) {
    // A lane's terms are whole packs. Where they lie so in memory, it reads them so.
    const auto place = [&](int i) {
      return at + (i / pack_size * warp_size + lane) * pack_size + i % pack_size;
    };
    double terms[lane_terms];
    if (run.packs && at + warp_size * lane_terms <= end) {
      const Fetched<pack_size> raw[] = {fetch<pack_size>(run.slot, place(0)),
                                        fetch<pack_size>(run.slot, place(pack_size))};
      const Pack<float, pack_size> x[] = {decode<float>(run.slot, raw[0]),
                                          decode<float>(run.slot, raw[1])};
#pragma unroll
      for (int i = 0; i < lane_terms; ++i) {
        const float term = x[i / pack_size][i % pack_size];
        hash += element::hashed(term, uint32_t(run.first + place(i)));
        if (run.squares != nullptr) terms[i] = double{term} * term;
      }
    } else {
#pragma unroll
      for (int i = 0; i < lane_terms; ++i) {
        const double term = place(i) < end ? load<double>(run.slot, place(i))[0] : 0;
        const auto index = uint32_t(run.split.whole(run.first + place(i)));
        hash += run.slot.storage == Storage::f64 ? element::hashed(term, index)
                                                 : element::hashed(float(term), index);
        terms[i] = term * term;
      }
    }
    if (run.squares != nullptr) add_squares(terms, sums);
  }
  hash = lane_sum(hash);
  if (lane == 0) add_atomically(sums.hash, hash);
  __syncthreads();

  if (threadIdx.x == 0 && run.hash != nullptr) {
    add_atomically(*run.hash, uint32_t(uint64_t(sums.hash)) * run.times);
  }
  if (threadIdx.x < ExactSum::digits && sums.digits[threadIdx.x] != 0) {
    add_atomically(run.squares[threadIdx.x], sums.digits[threadIdx.x]);
  }
}

__global__ void round_digits(const double* digits, double* value) {
  if (threadIdx.x == 0) *value = ExactSum::value(digits);
}

struct AdamEntry {
  Slot weights, gradient, first, second, value_shard;
  int64_t begin, end;
  bool decays;
  int64_t first_job;
};

// A block's share, long enough to pay for AdamUpdate's constructor, which is in double.
constexpr int64_t adam_stretch = 8192;

template <class T, int N>
__global__ void update_weights(Table<AdamEntry> table, element::AdamSettings settings,
                               const element::StepTotals* totals) {
  if (!totals->finite()) return;
  const AdamEntry t = table.owner(blockIdx.x);
  const element::AdamUpdate<T> update(settings, *totals, t.decays);
  const int64_t begin = t.begin + (blockIdx.x - t.first_job) * adam_stretch;
  const int64_t end = std::min(t.end, begin + adam_stretch);
#pragma unroll 1
  for (int64_t j = begin + threadIdx.x * N; j < end; j += block_size * N) {
    const Fetched<N> raw_w = fetch<N>(t.weights, j), raw_m = fetch<N>(t.first, j),
                     raw_v = fetch<N>(t.second, j);
    const Pack<T, N> g = load<T, N>(t.gradient, j);
    Pack<T, N> w = decode<T>(t.weights, raw_w), m = decode<T>(t.first, raw_m),
               v = decode<T>(t.second, raw_v);
#pragma unroll
    for (int i = 0; i < N; ++i) update(g[i], w[i], m[i], v[i]);
    store(t.first, j, m);
    store(t.second, j, v);
    store(t.weights, j, w);
    if (t.value_shard) {
      round_to(t.weights.precision, w);
      store(t.value_shard, j, w);
    }
  }
}

}  // namespace

void digest(Stream& stream, std::span<const Run> runs) {
  JobList<DigestEntry> list;
  for (const Run& run : runs) {
    list.add({run.array, run.count, run.first, run.split, run.squares, run.hash, run.times,
              packs({run.array}) && !any_fp64({run.array}) && run.split.parts == 1},
             divide_up(run.count, digest_stretch));
  }
  list.run(stream, [&](Table<DigestEntry> table) {
    launch<digest_elements>(stream, list.jobs, block_size, sizeof(BlockDigest), table);
  });
}

void round_sum(Stream& stream, const double* digits, double* value) {
  launch<round_digits>(stream, 1, warp_size, 0, digits, value);
}

void adamw(Stream& stream, std::span<const AdamTensor> tensors,
           const element::AdamSettings& settings, const element::StepTotals* totals) {
  const auto run = [&]<class T, int N>(Build<T, N>) {
    JobList<AdamEntry> list;
    for (const AdamTensor& t : tensors) {
      const auto arrays = {t.weights, t.gradient, t.first, t.second, t.value_shard};
      with_builds(
          any_fp64(arrays), packs(arrays), t.count, [&](auto build, int64_t begin, int64_t end) {
            if (!std::is_same_v<decltype(build), Build<T, N>>) return;
            list.add(
                {t.weights, t.gradient, t.first, t.second, t.value_shard, begin, end, t.decays},
                divide_up(end - begin, adam_stretch));
          });
    }
    list.run(stream, [&](Table<AdamEntry> table) {
      launch<update_weights<T, N>>(stream, list.jobs, block_size, 0, table, settings, totals);
    });
  };
  run(Build<float, pack_size>{});
  run(Build<float, 1>{});
  run(Build<double, 1>{});
}

}  // namespace guardbit::detail::cuda
