// Decoding: one token against the cache, with the bits that it has among other tokens. The heads
// that share keys are the rows of one product, so each key and value is read once.

#include "ops/cpu/targets.h"

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

class OneQuery {
 public:
  explicit OneQuery(const Attention& a)
      : a_(a),
        size_(a.head_size),
        padded_(round_up(size_, lanes<float>)),
        group_(a.heads / a.kv_heads),
        keys_(a.past + 1),
        chunks_(ceil_div(keys_, k_chunk)),
        pitch_(round_up(keys_, 64) + 16),
        buffer_(a.q.columns),
        p_(a.heads * pitch_),
        sums_(chunks_ * a.heads * padded_),
        q_(read<float>(a.q.array, a.q.columns, buffer_)) {}

  void run() const {
    // A task is one chunk of the keys, of one head's.
    const int64_t tasks = chunks_ * a_.kv_heads;
    const int64_t grain = ceil_div(task_size, std::min(keys_, k_chunk) * size_);
    parallel_for(tasks, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t t = begin; t < end; ++t) score(t / a_.kv_heads * k_chunk, t % a_.kv_heads);
    });
    parallel_for(a_.heads, rows_per_task(keys_), [&](int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t head = begin; head < end; ++head) {
        float log_sum = 0;
        softmax_of_scores<float>(a_, head, 0, keys_, 1, p_ + head * pitch_, pitch_, &log_sum);
        encode(&log_sum, 1, a_.log_sums + head);
      }
    });
    parallel_for(tasks, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t t = begin; t < end; ++t) mix(t / a_.kv_heads * k_chunk, t % a_.kv_heads);
    });
    float* const total = sums_;
    const int64_t count = a_.heads * padded_;
    for (int64_t c = 1; c < chunks_; ++c) {
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) total[j] += total[c * count + j];
    }
    for (int64_t head = 0; head < a_.heads; ++head)
      encode(total + head * padded_, size_, a_.out + head * size_);
  }

 private:
  void score(int64_t first, int64_t kv_head) const {
    const Scratch<float> across(size_ * panel<float>);
    const int64_t head = kv_head * group_, end = std::min(keys_, first + k_chunk);
    for (int64_t j = first; j < end; j += panel<float>) {
      const int64_t count = std::min<int64_t>(panel<float>, end - j);
      for (int64_t key = j + count; key < std::min(end, j + 2 * panel<float>); ++key)
        prefetch(a_.k.at(key, kv_head * size_), size_);
      pack<panel<float>, float>(a_.k.transposed(), kv_head * size_, size_, j, count, a_.compute,
                                across);
      multiply<float>({group_, count, size_, q_ + head * size_, size_, 1, across,
                       size_ * panel<float>, p_ + head * pitch_ + j, pitch_});
    }
  }

  void mix(int64_t first, int64_t kv_head) const {
    const int64_t head = kv_head * group_, count = std::min(k_chunk, keys_ - first);
    float* const p = p_ + head * pitch_ + first;
    for (int64_t r = 0; r < group_; ++r)
      round_values(p + r * pitch_, round_up(count, sum_lanes), a_.compute, p + r * pitch_);
    const Scratch<float> down(count * round_up(size_, panel<float>));
    pack<panel<float>, float>(a_.v, first, count, kv_head * size_, size_, a_.compute, down);
    multiply<float>({group_, size_, count, p, pitch_, 1, down, count * panel<float>,
                     sums_ + (first / k_chunk * a_.heads + head) * padded_, padded_});
  }

  const Attention& a_;
  int64_t size_, padded_, group_, keys_, chunks_, pitch_;
  Scratch<float> buffer_, p_, sums_;
  const float* q_;
};

}  // namespace

void attend_one_query(const Attention& a) { OneQuery(a).run(); }

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
