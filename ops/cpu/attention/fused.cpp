// A task is some queries of one head of one row. It takes them a block at a time against all the
// keys that they see, so it holds [block, keys] scores and needs no running softmax.

#include "ops/cpu/targets.h"

#include <atomic>
#include <thread>

#include "engine/profile.h"
#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// Products take this many keys at a time, which stay in L2 for all of a block's queries.
constexpr int64_t key_block = 192;

struct Task {
  int64_t row, head, begin, end;  // The last two count the row's queries.
  // The task with this head's queries before `begin`, or -1.
  int64_t previous;
};

// Whole heads if there are plenty, since each task packs its keys anew. No bit depends on the cuts.
std::vector<Task> tasks_of(const Attention& a) {
  const int64_t rows = std::ssize(a.offsets) - 1, threads = thread_count();
  const auto scores = [&](int64_t queries) { return queries * (2 * a.past + queries + 1) / 2; };
  int64_t total = 0;
  std::vector<Task> tasks;
  for (int64_t row = 0; row < rows; ++row) {
    total += a.heads * scores(a.offsets[row + 1] - a.offsets[row]);
    for (int64_t head = 0; head < a.heads; ++head) tasks.push_back({row, head, 0, 0, -1});
  }
  // A head's tasks overlap in backward only by one block, so few heads must be cut to single
  // blocks.
  const int64_t share = threads == 1               ? total
                        : rows * a.heads < threads ? 0
                                                   : total / (16 * threads);
  for (int64_t t = 0; t < std::ssize(tasks); ++t) {
    Task& task = tasks[t];
    const int64_t queries = a.offsets[task.row + 1] - a.offsets[task.row];
    do {
      task.end = std::min(queries, task.end + query_block);
    } while (task.end < queries && scores(task.end) - scores(task.begin) < share);
    if (task.end < queries) tasks.push_back({task.row, task.head, task.end, task.end, t});
  }
  return tasks;
}

// Those of one product over the scores that the mask leaves.
double product_flops(const Attention& a) {
  double scores = 0;
  for (size_t row = 0; row + 1 < a.offsets.size(); ++row) {
    const double queries = a.offsets[row + 1] - a.offsets[row];
    scores += queries * (double(a.past) + (queries + 1) / 2);
  }
  return 2 * scores * double(a.heads * a.head_size);
}

// Sets elements [from, to), of which `to` is a whole number of vectors.
template <class T>
HWY_INLINE void fill_tail(T* row, int64_t from, int64_t to, T value) {
  const hn::ScalableTag<T> d;
  const auto values = hn::Set(d, value);
  int64_t at = from / lanes<T> * lanes<T>;
  if (at < from) {
    hn::StoreU(hn::IfThenElse(hn::FirstN(d, from - at), hn::LoadU(d, row + at), values), d,
               row + at);
    at += lanes<T>;
  }
  for (; at < to; at += lanes<T>) hn::StoreU(values, d, row + at);
}

template <class T>
class Head {
 public:
  Head(const Attention& a, const Task& task)
      : a_(a),
        task_(task),
        size_(a.head_size),
        padded_(round_up(size_, lanes<T>)),
        packed_(round_up(size_, panel<T>)),
        first_(a.offsets[task.row]),
        keys_(a.past + task.end),
        // The odd number of cache lines keeps a block's rows out of each other's cache sets.
        pitch_(round_up(keys_, 64) + 16),
        kv_column_(task.head / (a.heads / a.kv_heads) * size_),
        scale_(T(1 / std::sqrt(double(size_)))),
        keys_across_(size_ * pitch_),
        rows_(query_block * size_),
        p_(query_block * pitch_),
        result_(query_block * packed_) {
    pack_across(a.k, keys_across_);
  }

  void forward() {
    const Scratch<T> values(keys_ * packed_);
    pack_down(a_.v, first_, keys_, kv_column_, values);
    for (int64_t i = task_.begin; i < task_.end; i += query_block) {
      const int64_t count = std::min(query_block, task_.end - i);
      T log_sums[query_block];
      probabilities(i, count, log_sums);
      encode(log_sums, count, a_.log_sums + (task_.head * a_.q.rows + first_ + i));
      round_block(p_, i, count);
      mix(p_, i, count, values, a_.out);
    }
  }

  // dk and dv: this head's own terms, [keys, padded head size]. Blocks add to them in order, so a
  // task follows the one before it along the keys. `added` says how far each task's last block is.
  void backward(const AttentionGradient& g, T* dk, T* dv, const std::atomic<int64_t>* before,
                std::atomic<int64_t>& added) {
    const Matrix dout{g.dout, a_.q.rows, a_.q.columns, a_.q.columns};
    const Scratch<T> values_across(size_ * pitch_), keys_down(keys_ * packed_);
    const Scratch<T> ds(query_block * pitch_), dout_down(query_block * packed_);
    pack_across(a_.v, values_across);
    pack_down(a_.k, first_, keys_, kv_column_, keys_down);

    for (int64_t i = task_.begin; i < task_.end; i += query_block) {
      const int64_t count = std::min(query_block, task_.end - i), keys = i + count;
      probabilities(i, count, nullptr);
      against_keys(dout, i, count, values_across, ds);
      score_gradients(i, count, ds);
      round_block(p_, i, count);
      round_block(ds, i, count);
      mix(ds, i, count, keys_down, g.dq);

      pack_down(a_.q, first_ + i, count, task_.head * size_, result_);
      pack_down(dout, first_ + i, count, task_.head * size_, dout_down);
      for (T* sums : {dk, dv}) std::fill_n(sums + i * padded_, count * padded_, T(0));
      for (int64_t j = 0; j < keys; j += key_block) {
        const int64_t end = std::min(keys, j + key_block);
        while (before != nullptr && *before < std::min(end, task_.begin)) std::this_thread::yield();
        add_transposed(ds + j, end - j, count, result_, dk + j * padded_);
        add_transposed(p_ + j, end - j, count, dout_down, dv + j * padded_);
        if (keys == task_.end) added.store(end, std::memory_order_release);
      }
    }
  }

 private:
  // As the right operand of a product along the head size, and of one along the tokens.
  void pack_across(const Matrix& m, T* to) const {
    pack<panel<T>>(m.transposed(), kv_column_, size_, first_, keys_, a_.compute, to);
  }
  void pack_down(const Matrix& m, int64_t row, int64_t rows, int64_t column, T* to) const {
    pack<panel<T>>(m, row, rows, column, size_, a_.compute, to);
  }

  // out = (rows [i, i + count) of this head in m) x (the packed keys or values that they see)'
  void against_keys(const Matrix& m, int64_t i, int64_t count, const T* across, T* out) const {
    const Runs<T> runs(m, format_of<T>);
    Block<T> block{count, 0, size_, rows_, runs.in_place() ? m.row_stride : size_, 1};
    for (int64_t r = count - 1; r >= 0; --r) {
      block.a = runs(first_ + i + r, task_.head * size_, size_, rows_ + r * size_);
      if (i + query_block + r < task_.end) {
        prefetch(m.at(first_ + i + query_block + r, task_.head * size_), size_);
      }
    }
    block.b_panel = size_ * panel<T>;
    block.c_row = pitch_;
    for (int64_t j = 0, keys = a_.past + i + count; j < keys; j += key_block) {
      block.n = std::min(key_block, keys - j);
      block.b = across + j * size_;
      block.c = out + j;
      multiply(block);
    }
  }

  void probabilities(int64_t i, int64_t count, T* log_sums) {
    against_keys(a_.q, i, count, keys_across_, p_);
    softmax_of_scores<T>(a_, task_.head, first_ + i, a_.past + i + 1, count, p_, pitch_, log_sums);
  }

  // From the probabilities' gradients, in place.
  void score_gradients(int64_t i, int64_t count, T* ds) const {
    const int64_t end = round_up(i + count, sum_lanes);
    T means[query_block];
    for (int64_t r = 0; r < count; ++r) {
      fill_tail(ds + r * pitch_, i + r + 1, end, T(0));
      means[r] = dot<T>(p_ + r * pitch_, ds + r * pitch_, round_up(i + r + 1, sum_lanes));
    }
    for (int64_t r = 0; r < count; ++r) {
      const T* const p = p_ + r * pitch_;
      T* const d = ds + r * pitch_;
      const T mean = means[r], scale = scale_;
#pragma omp simd
      for (int64_t j = 0; j < end; ++j) d[j] = p[j] * (d[j] - mean) * scale;
      fill_tail(d, i + r + 1, end, T(0));
    }
  }

  void round_block(T* block, int64_t i, int64_t count) const {
    if (holds(a_.compute, format_of<T>)) return;
    const int64_t whole = round_up(a_.past + i + count, sum_lanes);
    for (int64_t r = 0; r < count; ++r) {
      round_values(block + r * pitch_, whole, a_.compute, block + r * pitch_);
    }
  }

  // This head's rows [i, i + count) of out = block x (packed keys or values)
  void mix(const T* block, int64_t i, int64_t count, const T* down, const Array& out) {
    const auto row = [&](int64_t r) {
      return out + ((first_ + i + r) * a_.q.columns + task_.head * size_);
    };
    for (int64_t r = 0; r < count; ++r) prefetch(row(r), size_);
    multiply<T>({count, size_, a_.past + i + count, block, pitch_, 1, down, keys_ * panel<T>,
                 result_, padded_});
    for (int64_t r = 0; r < count; ++r) encode<T>(result_ + r * padded_, size_, row(r));
  }

  // sums += (some keys of a block)' x (its packed rows)
  void add_transposed(const T* block, int64_t keys, int64_t count, const T* down, T* sums) const {
    multiply<T>(
        {keys, size_, count, block, 1, pitch_, down, count * panel<T>, sums, padded_, true});
  }

  const Attention& a_;
  const Task& task_;
  int64_t size_, padded_, packed_;  // A head's size, in whole vectors, and in whole panels.
  int64_t first_, keys_, pitch_, kv_column_;
  T scale_;
  Scratch<T> keys_across_, rows_, p_, result_;
};

template <class T>
void attention_as(const Attention& a) {
  count_flops(2 * product_flops(a));
  if (a.q.rows == 1 && sizeof(T) == 4) return attend_one_query(a);
  const std::vector<Task> tasks = tasks_of(a);
  parallel_for(std::ssize(tasks), 1,
               [&](int64_t t, int64_t) HWY_ATTR { Head<T>(a, tasks[t]).forward(); });
}

template <class T>
void attention_gradient_as(const Attention& a, const AttentionGradient& g) {
  count_flops(5 * product_flops(a));
  const int64_t tokens = a.q.rows;
  const int64_t padded = round_up(a.head_size, lanes<T>);
  // Heads that share keys each write their own terms, [heads, tokens, padded], which are then added
  // in order and rounded once.
  const Scratch<T> dk(a.heads * tokens * padded), dv(a.heads * tokens * padded);
  const int64_t group = a.heads / a.kv_heads;
  const auto join = [&](T* terms, const Array& out, int64_t token, int64_t kv_head) HWY_ATTR {
    T* total = terms + (kv_head * group * tokens + token) * padded;
    for (int64_t h = 1; h < group; ++h) {
      const T* term = total + h * tokens * padded;
#pragma omp simd
      for (int64_t j = 0; j < padded; ++j) total[j] += term[j];
    }
    encode(total, a.head_size, out + (token * a.kv_heads + kv_head) * a.head_size);
  };
  const auto join_all = [&](int64_t begin, int64_t end, int64_t kv_head) HWY_ATTR {
    for (int64_t token = begin; token < end; ++token) {
      join(dk, g.dk, token, kv_head);
      join(dv, g.dv, token, kv_head);
    }
  };

  const std::vector<Task> tasks = tasks_of(a);
  std::vector<std::atomic<int64_t>> added(tasks.size());
  // Tasks are dealt out here, in order, so that one which is waited for has surely begun.
  std::atomic<int64_t> next = 0;
  parallel_for(std::ssize(tasks), 1, [&](int64_t, int64_t) HWY_ATTR {
    const int64_t t = next++;
    const Task& task = tasks[t];
    const int64_t at = (task.head * tokens + a.offsets[task.row]) * padded;
    try {
      Head<T>(a, task).backward(g, dk + at, dv + at,
                                task.previous < 0 ? nullptr : &added[task.previous], added[t]);
    } catch (...) {
      added[t] = INT64_MAX;  // Or the next task would wait for ever.
      throw;
    }
    // With keys of its own, a head's terms are the sums, and are still in this core's cache.
    const int64_t first = a.offsets[task.row], end = a.offsets[task.row + 1];
    if (group == 1 && first + task.end == end) join_all(first, end, task.head);
  });

  if (group == 1) return;
  parallel_for(tokens, rows_per_task(a.q.columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t kv_head = 0; kv_head < a.kv_heads; ++kv_head) join_all(begin, end, kv_head);
  });
}

}  // namespace

// Each step is taken for all rows before the next, so that their latencies overlap. Rows are filled
// up to whole groups of lanes with values that change nothing.
template <class T>
void softmax_of_scores(const Attention& a, int64_t head, int64_t query, int64_t visible,
                       int64_t rows, T* scores, int64_t pitch, T* log_sums) {
  const T scale = T(1 / std::sqrt(double(a.head_size)));
  const int64_t end = round_up(visible + rows - 1, sum_lanes);
  const bool rounds = !holds(a.scores, format_of<T>);
  T tops[query_block], totals[query_block];
  for (int64_t r = 0; r < rows; ++r) {
    T* const p = scores + r * pitch;
    // The mask selects: a later key's score is never read.
    const int64_t seen = visible + r;
    if (rounds) {
      const Seed seed = a.seed.with((a.first_head + head) * a.q.rows + query + r);
      round_values(p, seen, a.scores, p, seed, 0);
    }
    fill_tail(p, seen, end, p[0]);
    tops[r] = largest(p, end);
  }
  for (int64_t r = 0; r < rows; ++r) {
    T* const p = scores + r * pitch;
    // A long sum is halved by its length. That must be the row's own and not its block's, or a
    // token would get other bits when it is decoded alone.
    const int64_t own = round_up(visible + r, sum_lanes);
    exponentials(p, own, tops[r], scale, p);
    fill_tail(p, visible + r, end, T(0));
    totals[r] = sum_of(p, own);
  }
  for (int64_t r = 0; r < rows; ++r) {
    T* const p = scores + r * pitch;
    const T inverse = 1 / totals[r];
#pragma omp simd
    for (int64_t j = 0; j < end; ++j) p[j] *= inverse;
    fill_tail(p, visible + r, end, T(0));  // A NaN must not reach the keys that it did not see.
  }
  if (log_sums == nullptr) return;
#pragma omp simd
  for (int64_t r = 0; r < rows; ++r) log_sums[r] = tops[r] * scale + math::log(totals[r]);
}

template void softmax_of_scores(const Attention&, int64_t, int64_t, int64_t, int64_t, float*,
                                int64_t, float*);

void attention(const Attention& a) {
  any_fp64({a.out}) ? attention_as<double>(a) : attention_as<float>(a);
}

void attention_gradient(const Attention& a, const AttentionGradient& g) {
  any_fp64({a.out}) ? attention_gradient_as<double>(a, g) : attention_gradient_as<float>(a, g);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
