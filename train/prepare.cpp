#include "train/prepare.h"

#include "engine/error.h"
#include "engine/hash.h"
#include "engine/parallel.h"
#include "train/chat_template.h"

namespace guardbit {
namespace detail {
namespace {

std::string hash_files(const std::vector<fs::path>& files) {
  if (files.size() == 1) return hash_file(files[0]);
  Hash hash;
  for (const fs::path& file : files) hash.add(hash_file(file));
  return hash.hex();
}

std::map<std::string, std::string> hash_inputs(const Settings& s, const ModelSpec& spec) {
  std::map<std::string, std::string> hashes{{"model", hash_files(spec.files)},
                                            {"data", hash_file(s.data)}};
  if (!s.eval_data.empty()) hashes["eval_data"] = hash_file(s.eval_data);
  if (!s.adapter.empty())
    hashes["adapter"] = hash_file(fs::path(s.adapter) / "adapter_config.json");
  return hashes;
}

// The run that this one carries on or branches from.
struct Origin {
  std::optional<RunInfo> info;
  std::optional<fs::path> checkpoint;
};

Origin find_origin(const TrainRequest& r) {
  if (r.resume && (r.overwrite || !r.from.empty())) {
    refuse("--resume carries on in --out, so it cannot go with --from or --overwrite.");
  }
  if (r.resume) {
    if (!fs::exists(r.out / "run.json")) {
      refuse("--resume: {} holds no run. Give the --out of the run to carry on.", r.out.string());
    }
    return {read_run_info(r.out / "run.json"), latest_checkpoint(r.out)};
  }
  if (!r.overwrite) require_unused(r.out);
  if (r.from.empty()) return {};
  const fs::path folder = latest_checkpoint(r.from).value_or(r.from);
  if (!fs::exists(folder / "state.json")) {
    refuse("--from: {} is no checkpoint. Give RUN/checkpoints/step-N, or a run that has one.",
           r.from.string());
  }
  return {read_run_info(folder / "run.json"), folder};
}

Settings settings_after(const std::optional<RunInfo>& origin, const TrainRequest& request) {
  if (request.settings.steps && request.settings.epochs) {
    refuse("give --steps or --epochs, not both.");
  }
  Settings s = anchored(request.settings);
  if (origin) {
    s = overlay(origin->settings, s, request.given,
                request.resume ? Changes::freely : Changes::in_a_branch);
  }
  check(s);
  if (s.data.empty()) refuse("--data is needed: a text file, or rows in JSON, JSONL, CSV or TSV.");
  return s;
}

double default_rate(const Assembly& a) {
  if (!a.spec.has_weights()) return a.spec.config.width <= 256 ? 3e-3 : 6e-4;
  return a.lora ? 3e-4 : 2e-5;
}

// Checks that the inputs are still what the origin trained on, and finds the place to go on from.
void continue_from(Prepared& p, const RunInfo& origin, bool resume) {
  const Settings& s = p.info.settings;
  const auto changed = [&](const std::string& key) {
    const auto stored = origin.inputs.find(key);
    return stored != origin.inputs.end() && stored->second != p.info.inputs[key];
  };
  if (changed("model") || changed("adapter")) {
    refuse("the files of {} have changed since the run began. Put them back, or start a new run.",
           changed("model") ? s.model : s.adapter);
  }
  if (resume && changed("data")) {
    refuse("{} has changed since the run began. Put it back, or branch with --from.", s.data);
  }
  if (!p.checkpoint) {
    p.notes.emplace_back("The run has no checkpoint, so it starts again.");
    return;
  }
  p.progress = p.checkpoint->progress();
  p.checkpoint->supply_weights(*p.assembly.model);
  if (changed("data") || s.seq_len != origin.settings.seq_len) p.progress.position = 0;
  if (changed("eval_data") || !resume) p.progress.first_eval_loss = p.progress.eval_loss = {};
  if (resume && s.tp != origin.settings.tp) {
    p.notes.emplace_back("A new --tp splits the products differently, which changes low bits.");
  }
  if (resume && s.micro_batch != origin.settings.micro_batch) {
    p.notes.emplace_back(
        "A new --micro-batch orders the sums differently, which changes low bits.");
  }
}

void choose_length(Prepared& p, bool resume) {
  Settings& s = p.info.settings;
  const Progress& at = p.progress;
  if (!s.steps && !s.epochs) s.epochs = 1;
  if (s.epochs) {
    p.end_position = int64_t(std::ceil(*s.epochs * double(p.data.size())));
    s.steps = at.step + ceil_div(std::max<int64_t>(0, p.end_position - at.position), s.batch);
  }
  if (*s.steps < at.step + (resume ? 0 : 1)) {
    refuse(
        "the checkpoint is at step {}, and --steps and --epochs count from the start of the "
        "first run. Give --steps {} or more.",
        at.step, at.step + 1);
  }
}

}  // namespace

Prepared prepare(const TrainRequest& request, const Member& member) {
  const auto [origin, saved] = find_origin(request);
  Settings s = settings_after(origin, request);
  std::optional<Checkpoint> checkpoint;
  if (saved) checkpoint.emplace(*saved, member.mesh.world);
  Recipe recipe(s.precision);
  if (s.threads) set_thread_count(int(*s.threads));
  Device& device = *member.device;
  const InputFile readable(s.data);  // A mistyped path should not wait for a download.

  Assembly assembly =
      assemble(s, Fetch::all, origin ? std::optional(origin->base_seed) : std::nullopt);
  s.template_name = choose_template(assembly.tokenizer, s.template_name);
  const Dataset data = load_data(s.data, assembly, s);
  std::optional<Dataset> eval_data;
  if (!s.eval_data.empty()) eval_data = load_data(s.eval_data, assembly, s);
  if (!s.micro_batch) s.micro_batch = default_micro_batch(device.name(), data.longest());
  if (!s.lr) s.lr = default_rate(assembly);
  check(s);
  Plan plan = make_plan(assembly, recipe, s, data.longest());
  require_fit(plan, s, device, member.local_ranks);

  RunInfo info{s, hash_inputs(s, assembly.spec), assembly.base_seed};
  Prepared prepared{std::move(info), std::move(recipe), std::move(assembly),  data,
                    eval_data,       std::move(plan),   std::move(checkpoint)};
  prepared.notes = data.notes();
  if (eval_data) {
    prepared.notes.insert(prepared.notes.end(), eval_data->notes().begin(),
                          eval_data->notes().end());
  }
  if (origin) continue_from(prepared, *origin, request.resume);
  choose_length(prepared, request.resume);
  return prepared;
}

}  // namespace detail

Settings settings_of(const TrainRequest& request) {
  return detail::settings_after(detail::find_origin(request).info, request);
}

}  // namespace guardbit
