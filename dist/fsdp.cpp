// A step on a mesh: gathering each stage for its use, and bringing gradients to their owners.
//
// In a micro-step each data rank runs one micro-batch. All ranks must start the same collectives in
// the same order, so all follow one list of visits: each stage forward, then each stage backward.
// Entering a module moves a rank along that list. A rank with no micro-batch walks to its end.

#include <algorithm>
#include <utility>

#include "dist/bucket_shard.h"
#include "engine/error.h"
#include "engine/parallel.h"
#include "ops/kernels/digest_math.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace guardbit {

void Shards::forward(int64_t count, const std::function<void(int64_t)>& work) {
  for (int64_t first = 0; first < count; first += mesh_.data.size()) {
    run_micro_step(count - first, false, [&] { work(first + mesh_.data.rank()); });
  }
  end_step();
}

void Shards::backward(int64_t count, const std::function<Loss(int64_t)>& loss, Seed seed) {
  if (count < 1) refuse("a step needs at least one micro-batch.");
  clear_gradients();
  const int64_t micro_steps = ceil_div(count, mesh_.data.size());
  seed_ = seed;
  losses_ = Tensor::zeros({count}, fp64, device_);
  for (int64_t i = 0; i < micro_steps; ++i) {
    const int64_t first = first_micro_batch_ = i * mesh_.data.size();
    run_micro_step(count - first, true, [&] {
      Tape tape([this](Parameter& parameter, const Tensor& wide) { deliver(parameter, wide); });
      const int64_t j = first + mesh_.data.rank();
      const Loss found = loss(j);
      tape.backward(found.total);
      const detail::Bare bare;
      losses_.sliced(0, j, j + 1).assign(sum(found.per_token.to(fp64), 0));
    });
  }
  end_step();
}

void Shards::clear_gradients() {
  for (std::vector<BucketShard>& buckets : buckets_) {
    for (BucketShard& local : buckets) {
      local.gradients = {};
      local.delivered = local.used = {};
      for (const Placement& member : local.bucket->members) member.parameter->gradient = {};
    }
  }
}

void Shards::run_micro_step(int64_t micro_batches, bool with_backward,
                            const std::function<void()>& work) {
  if (mesh_.data.size() == 1) {
    work();
    if (with_backward) add_zeros_for_unused();
    return;
  }
  active_ = std::min<int64_t>(micro_batches, mesh_.data.size());
  const std::vector<size_t>& turns = layout_.turns;
  for (const size_t stage : turns) visits_.push_back({stage, Pass::forward});
  for (auto stage = turns.rbegin(); with_backward && stage != turns.rend(); ++stage) {
    visits_.push_back({*stage, Pass::backward});
  }
  visited_ = 0;

  for (const size_t stage : layout_.staying) fetch(stage);
  if (!visits_.empty()) fetch(visits_.front().stage);
  for (const size_t stage : layout_.staying) bind(stage);
  if (mesh_.data.rank() < active_) attempt(work);
  while (visited_ <= visits_.size()) advance();
  visits_.clear();
  for (const size_t stage : layout_.staying) {
    release(stage);
    if (with_backward) send_gradients(stage);
  }
  add_gradients();
}

// A rank whose model throws goes on as one with no micro-batch, so that no other waits for it. That
// cannot be done if a collective has failed, or if the model itself calls collectives.
void Shards::attempt(const std::function<void()>& work) {
  try {
    if (!failure_) work();
  } catch (const std::exception&) {
    if (is_advancing_ || mesh_.tensor.size() > 1) throw;
    failure_ = std::current_exception();
  }
}

// The data ranks tell each other whether they failed, and which parameters they used. The gradient
// of one that none used is a sum of zeros, and is dropped.
void Shards::end_step() {
  std::vector<Parameter*> parameters;
  std::vector<double> own{double(bool(failure_))};
  for (const std::vector<BucketShard>& buckets : buckets_) {
    for (const BucketShard& local : buckets) {
      for (const Placement& member : local.bucket->members) {
        if (!member.parameter->gradient) continue;
        parameters.push_back(member.parameter);
        own.push_back(double(local.used.contains(member.parameter)));
      }
    }
  }
  std::vector<double> sums = mesh_.data.gather(own);
  for (size_t i = own.size(); i < sums.size(); ++i) sums[i % own.size()] += sums[i];
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (sums[i + 1] == 0) parameters[i]->gradient = {};
  }
  if (sums[0] == 0) return;
  clear_gradients();
  mesh_.data.together([this] {
    if (failure_) std::rethrow_exception(std::exchange(failure_, {}));
  });
}

// Advances to this visit. The current visit counts too: the head is entered once for each chunk of
// logits.
void Shards::enter(size_t stage, Pass pass) {
  for (size_t i = visited_ > 0 ? visited_ - 1 : 0; i < visits_.size(); ++i) {
    if (visits_[i].stage != stage || visits_[i].pass != pass) continue;
    is_advancing_ = true;
    while (visited_ <= i) advance();
    is_advancing_ = false;
    return;
  }
  refuse(
      "{} is sharded, and runs only in its turn, inside Shards::forward or Shards::backward. If "
      "the model calls it out of order, leave it out of the stages.",
      layout_.stages[stage].module->path());
}

// Leaves the current visit, and starts the next. At most two stages are gathered at once.
void Shards::advance() {
  const auto next = visits_.begin() + std::ptrdiff_t(visited_++);
  if (next != visits_.begin()) {
    const Visit& last = *(next - 1);
    const bool stays = next != visits_.end() && next->stage == last.stage && reads(*next);
    if (!stays && reads(last)) release(last.stage);
    if (last.pass == Pass::backward) send_gradients(last.stage);
  }
  if (next == visits_.end() || !reads(*next)) return;
  fetch(next->stage);
  const auto after =
      std::find_if(next + 1, visits_.end(), [&](const Visit& v) { return reads(v); });
  if (after != visits_.end()) fetch(after->stage);
  bind(next->stage);
}

bool Shards::reads(const Visit& visit) const {
  return visit.pass == Pass::forward || layout_.stages[visit.stage].read_in_backward;
}

void Shards::fetch(size_t stage) {
  for (BucketShard& local : buckets_[stage]) {
    if (!local.gathered) local.gathered = mesh_.data.all_gather(local.values);
  }
}

void Shards::bind(size_t stage) {
  for (BucketShard& local : buckets_[stage]) {
    const Tensor& all = local.gathered.get();
    for (const Placement& member : local.bucket->members) {
      member.parameter->value.rebind(BucketShard::view(all, member));
    }
  }
}

void Shards::release(size_t stage) {
  for (BucketShard& local : buckets_[stage]) {
    local.gathered = {};
    for (const Placement& member : local.bucket->members) member.parameter->value.rebind({});
  }
}

void Shards::deliver(Parameter& parameter, Tensor gradient) {
  const auto [local, member] = places_.at(&parameter);
  local->delivered.insert(&parameter);
  local->used.insert(&parameter);
  // One data rank sends nothing. `accumulate` rounds to `reduce` and `grads` as the path below
  // does.
  const Seed seed = seed_.with(first_micro_batch_ + mesh_.data.rank());
  if (mesh_.data.size() == 1) return parameter.accumulate(gradient, seed);
  const Bucket& bucket = *local->bucket;
  gradient = gradient.reshaped({gradient.count()});
  if (rounds_apart(bucket.reduce)) {
    gradient =
        rounded(gradient, bucket.reduce, parameter.seed_for("reduce", seed), 0, parameter.split);
  }
  if (!local->outgoing) {
    local->outgoing =
        Tensor::empty({mesh_.data.size() * bucket.chunk}, carrier(bucket.reduce), device_);
  }
  local->outgoing.sliced(0, member->offset, member->offset + gradient.count()).assign(gradient);
}

// Among several ranks, one whose micro-batch did not use a parameter sends zeros. Adding them can
// round a scaled sum anew, so a single rank adds them too.
void Shards::add_zeros_for_unused() {
  for (std::vector<BucketShard>& buckets : buckets_) {
    for (BucketShard& local : buckets) {
      const Bucket& bucket = *local.bucket;
      for (const Placement& member : bucket.members) {
        Parameter& p = *member.parameter;
        if (local.delivered.erase(&p) > 0 || !bucket.trainable || !rounds_apart(bucket.grads))
          continue;
        p.accumulate(Tensor::zeros({member.cut.count()}, wide_for(bucket.format), device_),
                     seed_.with(first_micro_batch_));
      }
    }
  }
}

// Starts sending a stage's gradients to their owners. They travel while the next stage computes,
// and are added up when that stage sends its own.
void Shards::send_gradients(size_t stage) {
  add_gradients();
  for (BucketShard& local : buckets_[stage]) {
    const Bucket& bucket = *local.bucket;
    if (!bucket.trainable) continue;
    Tensor outgoing = std::exchange(local.outgoing, {});
    if (!outgoing)
      outgoing = Tensor::empty({mesh_.data.size() * bucket.chunk}, carrier(bucket.reduce), device_);
    for (const Placement& member : bucket.members) {
      if (local.delivered.erase(member.parameter) > 0) continue;
      device_.zero((outgoing.array() + member.offset).data,
                   member.cut.count() * element_bytes(carrier(bucket.reduce)));
    }
    local.incoming = mesh_.data.all_to_all(outgoing);
    in_flight_.push_back(&local);
  }
}

// Adds the received gradients in rank order. Rank r ran the r-th micro-batch, so a single rank
// would add them in this order too, and get an identical sum.
void Shards::add_gradients() {
  for (BucketShard* local : std::exchange(in_flight_, {})) {
    const Bucket& bucket = *local->bucket;
    const Tensor terms = std::exchange(local->incoming, {}).get();
    if (rounds_apart(bucket.grads)) {
      add_rounded_apart(*local, terms);
      continue;
    }
    int64_t rank = 0;
    if (!local->gradients) {
      local->gradients = Tensor::empty({bucket.chunk}, bucket.grads, device_);
      local->gradients.assign(terms.sliced(0, 0, 1).reshaped({bucket.chunk}));
      for (const Placement& member : bucket.members) {
        member.parameter->gradient = local->shard(local->gradients, member, mesh_.data.rank());
      }
      ++rank;
    }
    // Several terms may share a pass only where rounding to `grads` between them changes nothing.
    const size_t at_once = holds(bucket.grads, wide_for(bucket.reduce)) ? Device::max_terms : 2;
    while (rank < active_) {
      std::vector<Array> some{local->gradients.array()};
      for (; rank < active_ && some.size() < at_once; ++rank) {
        some.push_back(terms.array() + rank * bucket.chunk);
      }
      device_.add(some, local->gradients.array(), bucket.chunk);
    }
  }
}

void Shards::add_rounded_apart(BucketShard& local, const Tensor& terms) const {
  for (int64_t rank = 0; rank < active_; ++rank) {
    const Tensor chunk = terms.sliced(0, rank, rank + 1).reshaped({local.bucket->chunk});
    const Seed seed = seed_.with(first_micro_batch_ + rank);
    for (const Placement& member : local.bucket->members) {
      Parameter& p = *member.parameter;
      p.gradient =
          detail::rounded_sum(p.gradient, local.shard(chunk, member, mesh_.data.rank()).clone(),
                              local.bucket->grads, p.seed_for("grads", seed), p.first, p.split);
    }
  }
}

// Each rank digests its own elements, and one sum over all ranks joins the results. That sum is
// exact: its terms are integers, or one rank's loss beside zeros.
Tensor Shards::totals() const {
  const detail::Bare bare;
  constexpr int64_t digits = element::ExactSum::digits;
  const int64_t hashes = 2 * std::ssize(trained_), size = digits + hashes + losses_.count();
  const Tensor own = Tensor::zeros({size}, fp64, device_);
  const Tensor copies = Tensor::zeros({digits}, fp64, device_);
  const bool leads = mesh_.tensor.rank() == 0;

  std::vector<detail::Run> runs;
  auto* const squares = static_cast<double*>(own.data());
  double* hash = squares + digits;
  for (const Parameter* p : trained_) {
    // A tensor that is not split has a copy on each of the n tensor-parallel ranks. Its hash is n
    // times the first one's less the others', so that a wrong bit in any copy shows.
    const auto times = uint32_t(p->split ? 1 : leads ? mesh_.tensor.size() : -1);
    const auto add = [&](const Tensor& x, void* sum) {
      if (x)
        runs.push_back(
            {x.array(), x.count(), static_cast<double*>(sum), hash, p->first, p->split, times});
      ++hash;
    };
    add(p->master, nullptr);
    add(p->gradient, leads || p->split ? squares : copies.data());
  }
  detail::kernels(device_).digest(runs);

  // Only the first rank's copies count. The others are multiplied by zero, which keeps an overflow
  // as a NaN.
  if (!leads) own.sliced(0, 0, digits).assign(own.sliced(0, 0, digits) + copies * 0.0);
  own.sliced(0, digits + hashes, size).assign(leads ? losses_ : losses_ * 0.0);
  const Tensor all = mesh_.world.sum(own, fp64);

  Tensor totals = Tensor::empty({2 + hashes}, fp64, device_);
  detail::kernels(device_).round_sum(static_cast<const double*>(all.data()),
                                     static_cast<double*>(totals.data()));
  totals.sliced(0, 1, 2).assign(sum(all.sliced(0, digits + hashes, size), 0));
  totals.sliced(0, 2, 2 + hashes).assign(all.sliced(0, digits, digits + hashes));
  return totals;
}

}  // namespace guardbit
