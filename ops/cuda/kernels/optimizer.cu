// The gradient norm and AdamW. A step has hundreds of tensors, many of them small, so one launch
// works through a table of them.

#include <vector>

#include "ops/cuda/kernels/elements.h"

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

struct SquareEntry {
  Slot slot;
  int64_t count;
  bool packed;
  int64_t first_job;
};

// A warp takes a unit. A lane has the same elements, in the same order, however they are aligned.
__global__ void sum_squares(Table<SquareEntry> table, int64_t units, double* sums) {
  const int64_t unit = thread_number() / warp_size;
  if (unit >= units) return;
  const SquareEntry run = table.owner(unit);
  const int64_t start = (unit - run.first_job) * unit_size;
  const int lane = threadIdx.x % warp_size;
  double sum = 0;
  for (int64_t j = start + lane * pack_size; j < start + unit_size; j += warp_size * pack_size) {
    if (run.packed && j + pack_size <= run.count) {
      const Pack<float, pack_size> x = load<float, pack_size>(run.slot, j);
#pragma unroll
      for (int i = 0; i < pack_size; ++i) sum = std::fma(double(x[i]), double(x[i]), sum);
    } else {
      for (int64_t i = j; i < j + pack_size && i < run.count; ++i) {
        const double x = load<double>(run.slot, i)[0];
        sum = std::fma(x, x, sum);
      }
    }
  }
  sum = lane_sum(sum);
  if (lane == 0) sums[unit] = sum;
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

void square_sums(Stream& stream, std::span<const Run> runs, double* sums) {
  JobList<SquareEntry> list;
  for (const Run& run : runs) {
    list.add({run.array, run.count, packs({run.array}) && !any_fp64({run.array})},
             divide_up(run.count, unit_size));
  }
  list.run(stream, [&](Table<SquareEntry> table) {
    launch_threads(stream, sum_squares, list.jobs * warp_size, table, list.jobs, sums);
  });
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
      launch(stream, update_weights<T, N>, list.jobs, block_size, 0, table, settings, totals);
    });
  };
  run(Build<float, pack_size>{});
  run(Build<float, 1>{});
  run(Build<double, 1>{});
}

}  // namespace guardbit::detail::cuda
