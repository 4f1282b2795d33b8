#include "lab/telemetry/rerun.h"

#include <algorithm>

#include "lab/telemetry/measure.h"
#include "ops/linear.h"
#include "ops/ops.h"

namespace guardbit::detail {
namespace {

// Products are made this many rows at a time, so that neither scores nor logits ever exist whole.
constexpr int64_t rows_at_once = 256;

}  // namespace

Call widened(const Event& event, const Format& wide) {
  const auto widen = [&](Tensor& x) {
    if (x && x.format() != int32) x = x.to(wide);
  };
  Call call = event.call;
  call.formats = Formats::all(wide);
  call.output = wide;
  std::for_each(call.inputs.begin(), call.inputs.end(), widen);
  std::for_each(call.outputs.begin(), call.outputs.end(), widen);
  widen(call.dy);
  for (std::optional<Format>& format : call.wanted) {
    if (format) format = wide;
  }
  // Attention's saved sums belong to scores that were rounded, so they are made again.
  if (event.pass == Pass::backward && event.op.name == "attention") {
    call.outputs = run(event.op, Pass::forward, call, nullptr);
  }
  return call;
}

Tensors rerun(const Event& event, const Call& call) {
  return run(event.op, event.pass, call, nullptr);
}

double largest_score(const Call& call, const MicroBatch& batch, int64_t head_size) {
  const Bare bare;
  const Tensor q = call.inputs[0].to(fp64), k = call.inputs[1].to(fp64);
  const int64_t heads = q.size(1) / head_size, group = q.size(1) / k.size(1);
  const auto part = [&](const Tensor& x, int64_t head, int64_t begin, int64_t end) {
    return x.sliced(0, begin, end).sliced(1, head * head_size, (head + 1) * head_size);
  };
  double most = 0;
  int64_t start = 0;
  for (const int64_t length : batch.lengths) {
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t first = 0; first < length; first += rows_at_once) {
        const int64_t last = std::min(length, first + rows_at_once);
        const Tensor scores = matmul(part(q, head, start + first, start + last),
                                     part(k, head / group, start, start + last).transposed())
                                  .to(cpu());
        const auto* row = static_cast<const double*>(scores.data());
        for (int64_t i = first; i < last; ++i, row += last) {
          for (int64_t j = 0; j <= i; ++j) most = std::max(most, std::abs(row[j]));
        }
      }
    }
    start += length;
  }
  return most;
}

double largest_logit(const Call& call) {
  const Bare bare;
  const Tensor x = call.inputs[0].to(wide_for(call.inputs[0].format()));
  double most = 0;
  for (int64_t first = 0; first < x.size(0); first += rows_at_once) {
    const Tensor rows = x.sliced(0, first, std::min(x.size(0), first + rows_at_once));
    most = std::max(most, peak(linear(rows, {call.inputs[1], call.inputs[2]})));
  }
  return most;
}

}  // namespace guardbit::detail
