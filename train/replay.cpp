#include "train/replay.h"

#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "train/prepare.h"

namespace guardbit {
namespace {

StepHashes find_step(const ReplayRequest& request) {
  const fs::path& run = request.run.out;
  if (!run_folder.describes(run) || checkpoint_folder.describes(run)) {
    refuse("{} holds no run. Give the --out of a run to replay.", run.string());
  }
  int64_t first = 0;
  StepHashes found;
  for_each_step_hash(run, [&](const StepHashes& each) {
    if (first == 0) first = each.step;
    found = each;
    return each.step != request.step;
  });
  if (first == 0) {
    refuse(
        "{} has recorded no step in {}, which runs of the first release lack. Steps that it takes "
        "from now on can be replayed.",
        run.string(), hashes_file);
  }
  if (request.step && found.step != request.step) {
    refuse("--step is {}, and {} has recorded steps {} to {}.", *request.step, run.string(), first,
           found.step);
  }
  return found;
}

// The request that opens the run on this machine, to take steps up to `last`.
TrainRequest resuming(TrainRequest r, const StepHashes& last) {
  Settings& s = r.settings;
  if (last.gpu_tp > 0 && (s.device == "cpu" || s.tp != last.gpu_tp)) {
    refuse(
        "step {} was taken on a GPU without --exact, so its results are those of that kind of GPU "
        "and toolkit. Replay it there, with --device cuda --tp {}.",
        last.step, last.gpu_tp);
  }
  r.resume = true;
  s.exact = last.gpu_tp == 0;
  s.steps = last.last_step;
  r.given.insert(r.given.end(), {"device", "exact", "threads", "fsdp", "tp", "timeout", "steps",
                                 "eval-data", "eval-every"});
  return r;
}

detail::Prepared open_before(const ReplayRequest& request, const StepHashes& last,
                             const Worker& worker) {
  const fs::path& folder = request.run.out;
  const fs::path from = read_run_info(folder / "run.json").from;
  if (!latest_checkpoint(folder, last.step) && !from.empty() && !fs::exists(from / "state.json")) {
    refuse("{} has no checkpoint before step {}, and {}, which it branched from, is gone.",
           folder.string(), last.step, from.string());
  }
  detail::Prepared run = detail::prepare(resuming(request.run, last), worker, last.step);

  int64_t next = run.progress.step + 1;
  for_each_step_hash(folder, [&](const StepHashes& each) {
    if (each.step != next) return each.step < next;
    if (each.gpu_tp != last.gpu_tp) {
      refuse(
          "steps {} and {} were taken by different kernels, and no checkpoint lies between them.",
          each.step, last.step);
    }
    return ++next <= last.step;
  });
  if (next <= last.step) {
    refuse("{} has no record of step {}, which lies between step {} and the checkpoint before it.",
           (folder / hashes_file).string(), next, last.step);
  }
  return run;
}

Replay::Difference difference(const StepHashes& now, const StepHashes& then,
                              const Optimizer& optimizer) {
  const auto among_tensors = [&](std::string what, std::string StepHashes::* hashes,
                                 bool backward) {
    Replay::Difference found{std::move(what), "", 0, std::ssize(optimizer.states)};
    constexpr size_t digits = StepHashes::digits;
    for (size_t i = 0; (i + 1) * digits <= std::min((now.*hashes).size(), (then.*hashes).size());
         ++i) {
      if ((now.*hashes).compare(i * digits, digits, then.*hashes, i * digits, digits) == 0)
        continue;
      if (found.tensors++ == 0 || backward) found.tensor = optimizer.states[i].parameter->name;
    }
    return found;
  };
  if (auto found = among_tensors("weights", &StepHashes::weights, false); found.tensors > 0)
    return found;
  if (now.loss != then.loss) return {"loss"};
  if (auto found = among_tensors("gradient", &StepHashes::gradients, true); found.tensors > 0)
    return found;
  return {"step"};
}

}  // namespace

std::string Replay::text() const {
  if (!difference) {
    return first_step == last_step
               ? fmt::format("Step {} matches the record bit for bit.", last_step)
               : fmt::format("Steps {} to {} match the record bit for bit.", first_step, last_step);
  }
  const auto& [what, tensor, tensors, of] = *difference;
  const std::string count = fmt::format("{} ({} of {} tensors)", tensor, tensors, of);
  const std::string where =
      what == "weights"    ? "the weights that it starts from, first in " + count
      : what == "gradient" ? "its gradients, first in " + count
      : what == "loss"     ? "its loss, although it starts from the recorded weights"
                           : "its loss scale, or in a tensor that its short hash does not show";
  return fmt::format("Step {} is the first that differs from the record, in {}.", last_step, where);
}

std::string Replay::json() const {
  Json json{{"first_step", first_step},
            {"last_step", last_step},
            {"same", !difference},
            {"difference", nullptr}};
  if (difference) {
    json["difference"] = {
        {"step", last_step},
        {"what", difference->what},
        {"tensor", difference->tensor.empty() ? Json() : Json(difference->tensor)},
        {"tensors", difference->tensors}};
  }
  return json.dump(2) + "\n";
}

Settings settings_of(const ReplayRequest& request) {
  Settings s = resuming(request.run, find_step(request)).settings;
  check(s);
  return s;
}

Replay replay(const ReplayRequest& request) {
  const Settings s = settings_of(request);
  return replay(request, join(s.mesh(), s.device, s.timeout, s.exact));
}

Replay replay(const ReplayRequest& request, const Worker& worker) {
  StepHashes last;
  detail::Prepared run;
  worker.mesh.world.together([&] {
    last = find_step(request);
    run = open_before(request, last, worker);
  });
  Settings& s = run.info.settings;
  for (Module* block : run.workload.blocks) block->recompute = s.recompute;
  Shards shards(*run.workload.model, run.workload.sharding, run.recipe, *worker.device,
                worker.mesh);
  Optimizer optimizer = detail::make_optimizer(run, run.recipe, shards);
  Order order = detail::example_order(run);

  Replay result{run.progress.step + 1};
  int64_t position = run.progress.position;
  for_each_step_hash(request.run.out, [&](const StepHashes& then) {
    if (then.step < result.first_step) return true;
    s.micro_batch = then.micro_batch;
    optimizer.schedule().steps = then.last_step - run.progress.earlier_steps;
    const int64_t rows = std::min(then.rows, s.batch);
    const StepRecord record =
        train_step(run.recipe, shards, optimizer, detail::batches_at(run, order, position, rows),
                   detail::step_seed(s, then.step - 1));
    position += rows;
    result.last_step = then.step;
    if (const StepHashes now = StepHashes::of(record, s, rows); now.hash != then.hash) {
      result.difference = difference(now, then, optimizer);
      return false;
    }
    const bool stops = worker.mesh.world.any(request.on_step && !request.on_step(then.step));
    return then.step < last.step && !stops;
  });
  return result;
}

}  // namespace guardbit
