#include "train/prepare.h"

#include <fmt/ranges.h>

#include "engine/error.h"
#include "engine/hash.h"
#include "engine/parallel.h"
#include "train/end_token.h"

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
                                            {"data", hash_files(s.data)}};
  if (!s.eval_data.empty()) hashes["eval_data"] = hash_files(s.eval_data);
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

bool has_same_examples(const Settings& a, const Settings& b) {
  return (a.seq_len == b.seq_len || (a.fits_rows && b.fits_rows)) && a.eval_split == b.eval_split &&
         a.columns == b.columns;
}

// A branch on other data is new training, which owes nothing to how the old rows were read.
void forget_old_data(Settings& s, const std::vector<std::string>& given) {
  const auto is_given = [&](const char* flag) {
    return std::count(given.begin(), given.end(), flag) > 0;
  };
  if (s.layout_version == 1 && !is_given("seq-len")) s.fits_rows = true;
  s.layout_version = Settings().layout_version;
  s.split_seed.reset();
}

RunInfo describe_run(const Settings& s, const Assembly& assembly, const Dataset& data) {
  const DataFacts& facts = data.facts();
  RunInfo info{s, hash_inputs(s, assembly.spec), assembly.base_seed, facts.has_chats};
  info.end_tokens.assign(facts.answer_ends.begin(), facts.answer_ends.end());
  for (const int32_t id : facts.text_ends) {
    if (!facts.answer_ends.contains(id)) info.end_tokens.push_back(id);
  }
  // No more than a step's micro-batch, which is what the plan has made room for.
  info.pass_tokens = std::min(s.batch, *s.micro_batch) * data.longest();
  return info;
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
    refuse("{} has changed since the run began. Put it back, or branch with --from.",
           fmt::join(std::vector<std::string>(s.data.begin(), s.data.end()), " or "));
  }
  if (!p.checkpoint) {
    p.notes.emplace_back("The run has no checkpoint, so it starts again.");
    return;
  }
  p.progress = p.checkpoint->progress();
  p.checkpoint->supply_weights(*p.assembly.model);
  if (changed("data") || (!resume && !has_same_examples(s, origin.settings)))
    p.progress.position = 0;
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
  if (s.threads) set_thread_count(int(*s.threads));
  Device& device = *member.device;
  // A mistyped path should not wait for a download.
  for (const auto* files : {&s.data, &s.eval_data}) {
    for (const fs::path& file : *files) const InputFile readable(file);
  }
  const bool has_new_data = origin && !request.resume && s.data != origin->settings.data;
  if (has_new_data) forget_old_data(s, request.given);

  Assembly assembly = assemble(s, Fetch::all, Purpose::training,
                               origin ? std::optional(origin->base_seed) : std::nullopt);
  Recipe recipe(s.precision);
  Data data = load_data(assembly, s);
  const int64_t longest = data.train.longest();
  if (!s.micro_batch) s.micro_batch = default_micro_batch(device.name(), longest);
  if (!s.lr) s.lr = default_rate(assembly);
  check(s);
  Plan plan = make_plan(assembly, recipe, s, longest);
  require_fit(plan, s, device, member.local_ranks);
  if (!origin || has_new_data || s.template_name != origin->settings.template_name) {
    for (const int32_t id : data.train.facts().answer_ends) require_learnable_end(assembly, id);
  }

  RunInfo info = describe_run(s, assembly, data.train);
  Prepared prepared{.info = std::move(info),
                    .recipe = std::move(recipe),
                    .assembly = std::move(assembly),
                    .data = data.train,
                    .eval_data = data.held_out,
                    .plan = std::move(plan),
                    .checkpoint = std::move(checkpoint),
                    .notes = std::move(data.notes),
                    .cut_rows = data.cut_rows,
                    .dropped_rows = data.dropped_rows};
  if (origin) continue_from(prepared, *origin, request.resume);
  choose_length(prepared, request.resume);
  return prepared;
}

}  // namespace detail

Settings settings_of(const TrainRequest& request) {
  return detail::settings_after(detail::find_origin(request).info, request);
}

}  // namespace guardbit
