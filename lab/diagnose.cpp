#include "lab/diagnose.h"

#include <algorithm>
#include <chrono>

#include "lab/findings.h"
#include "lab/records.h"
#include "lab/search.h"
#include "lab/update_check.h"
#include "lab/wording.h"

namespace guardbit {
namespace {

using namespace detail;

// Above what small pretrained models show, but for the 4-bit products and the worst of the 8-bit
// ones, which do ruin their gradients. docs/diagnose.md has the measurements.
double tolerance_for(const Format& f) {
  if (is_scaled(f)) return code_bits(f) > 6 ? 0.3 : 0.8;
  if (f == fp64) return 1e-9;
  if (f.fraction_bits > fp16.fraction_bits) return 2e-4;
  return f.fraction_bits == fp16.fraction_bits ? 0.02 : 0.1;
}

// A run's folder stands for the step on which it diverged, or else its latest checkpoint, or else
// its start.
TrainRequest find_state(TrainRequest r) {
  if (r.resume) refuse("diagnose takes a run or a checkpoint as --from, not --resume.");
  r.out.clear();
  const fs::path run = r.from;
  if (run.empty() || !fs::exists(run / "run.json") || fs::exists(run / "state.json")) return r;
  if (fs::exists(run / diverged_folder / "state.json")) {
    r.from = run / diverged_folder;
  } else if (!latest_checkpoint(run)) {
    const RunInfo info = read_run_info(run / "run.json");
    r.settings = overlay(info.settings, anchored(r.settings), r.given, Changes::in_a_branch);
    // Of the two, which exclude each other as flags, a run has stored both.
    if (r.settings.epochs) r.settings.steps.reset();
    r.from = info.from;
    for (const SettingField& field : setting_fields()) {
      if (field.changes != Changes::never) r.given.emplace_back(field.name);
    }
  }
  return r;
}

// One rank gives the bits of any --fsdp, and the run's length plays no part in its next step.
TrainRequest for_one_step(TrainRequest r) {
  Settings& s = r.settings;
  s.fsdp = s.tp = 1;
  s.steps = 1'000'000'000'000;
  s.epochs.reset();
  s.eval_data.clear();
  s.eval_every = 0;
  std::erase(r.given, "epochs");
  r.given.insert(r.given.end(), {"fsdp", "tp", "steps", "eval-data", "eval-every"});
  return r;
}

// A run's own step, or the batch that was asked for. Otherwise only as much of the default batch as
// takes a few seconds in fp64.
int64_t rows_to_run(const Prepared& run, const DiagnoseRequest& request) {
  constexpr double operations = 3e11;
  const Settings& s = run.info.settings;
  const std::vector<std::string>& given = request.run.given;
  const bool chosen =
      s.batch != Settings().batch || std::count(given.begin(), given.end(), "batch") > 0;
  if (chosen || !request.run.from.empty()) return s.batch;
  double for_a_row = 0;
  for (const ParameterGroup& group : run.plan.groups) {
    for_a_row += 6 * double(group.count) * double(run.data.tokens()) / double(run.data.size());
  }
  return std::clamp<int64_t>(int64_t(operations / for_a_row), 1, s.batch);
}

// The entries, if any, that let the updates reach the weights. The cheapest that work are taken,
// and they must show in the stored weights within a few steps, not only on average.
Remedies cure_updates(const UpdateTrials& trials, const std::string& recipe,
                      const std::function<double(const std::string&)>& bytes) {
  std::vector<std::pair<double, Remedies>> options;
  for (const std::string_view moments : {"", "moments=fp32"}) {
    for (const std::string_view weights :
         {"", "update=stochastic", "update=kahan", "weights=fp32", "weights=fp64"}) {
      Remedies option;
      for (const std::string_view entry : {weights, moments}) {
        if (!entry.empty()) option.push_back({.entries = {std::string(entry)}});
      }
      if (!option.empty()) options.emplace_back(bytes(with_remedies(recipe, option)), option);
    }
  }
  std::stable_sort(options.begin(), options.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  for (const auto& [cost, option] : options) {
    const UpdateTrials::Result result = trials.run(Recipe(with_remedies(recipe, option)));
    const bool keeps_rule = option[0].role() == "moments";
    if ((keeps_rule ? result.error : result.stored_error) <= result.tolerance / 2) return option;
  }
  return {};
}

double scaled_tolerance(const Formats& f) {
  const MatmulFormats& m = f.matmul;
  double tolerance = 0;
  for (const Format& format : {f.frozen, m.forward_input, m.forward_weight, m.dgrad_grad,
                               m.dgrad_weight, m.wgrad_grad, m.wgrad_input}) {
    if (is_scaled(format)) tolerance = std::max(tolerance, tolerance_for(format));
  }
  return tolerance;
}

bool has_scaled_format(Transformer& model, const Recipe& recipe) {
  const std::vector<Module*> modules = model.modules();
  return std::any_of(modules.begin(), modules.end(), [&](const Module* module) {
    return scaled_tolerance(recipe.at(module->path(), module->reach)) > 0;
  });
}

std::vector<EagerCheck> check_eager(Trials& trials, const Diagnosis& d) {
  const Format narrow = Recipe(d.recipe).at("").compute;
  if (holds(narrow, fp32)) return {};
  Peak score;
  for (const auto& [module, value] : trials.trace().scores) {
    if (value >= score.value) score = {value, module};
  }
  // Under scaled formats any change at all draws new rounding errors, which would drown these.
  trials.set_purpose("the fix without its scaled formats");
  std::string wide = fmt::format("{0},matmul={1},frozen={1}", *d.fix, narrow.name);
  const bool unscaled =
      has_scaled_format(trials.model(), Recipe(*d.fix)) && !trials.run(wide).first_nonfinite;
  if (!unscaled) wide = *d.fix;
  const double wide_error = trials.run(wide).error;
  const double tolerance = unscaled ? tolerance_for(narrow) : d.tolerance;
  std::vector<EagerCheck> checks;
  for (const auto& [role, most] : {std::pair("scores", score), {"logits", trials.trace().logit}}) {
    EagerCheck check{role,        std::string(narrow.name), most.value,
                     most.module, largest_finite(narrow),   INFINITY};
    trials.set_purpose(fmt::format("{} in {}, as in PyTorch", role, narrow.name));
    if (most.value <= check.limit) {
      check.gradient_error = trials.run(fmt::format("{},{}={}", wide, role, narrow.name)).error;
    }
    // A fix may pass with little to spare, and then any rounding at all would tip it over.
    const bool harmed = check.gradient_error > std::max(tolerance, 1.25 * wide_error);
    check.verdict = std::isinf(check.gradient_error) ? "overflows" : harmed ? "inaccurate" : "fine";
    check.finding = eager_finding(check, narrow, wide_error, unscaled);
    checks.push_back(std::move(check));
  }
  return checks;
}

double parameter_share(Transformer& model, const Remedies& remedies) {
  double named = 0, all = 0;
  for (const Parameter* p : model.parameters()) {
    all += double(p->count());
    const auto covers = [&](const Remedy& r) {
      return r.module == nullptr ? r.role() != "scale" : lies_in(p->name, r.module->path());
    };
    if (std::any_of(remedies.begin(), remedies.end(), covers)) named += double(p->count());
  }
  return named / all;
}

// The examined run's settings, back on the mesh that was asked for.
Settings on_mesh_of(const Settings& given, const Prepared& run) {
  Settings s = run.info.settings;
  s.fsdp = given.fsdp;
  s.tp = given.tp;
  return s;
}

// Fills in the sites and the fix of a diagnosis whose recipe has been examined.
void prescribe(Diagnosis& d, Trials& trials, const Examination& seen, const Prepared& run,
               const Settings& given) {
  const Settings on_mesh = on_mesh_of(given, run);
  const auto bytes = [&](const std::string& recipe) {
    return make_plan(run.assembly, Recipe(recipe), on_mesh, run.data.longest()).memory.total();
  };
  const UpdateTrials updates(trials, run.info.settings);
  d.update = updates.run(run.recipe);
  const bool updates_fail = !(d.update.error <= d.update.tolerance);
  const double excess = seen.outcome.excess(d.tolerance);
  d.healthy = excess <= 1 && !updates_fail;
  if (d.healthy) {
    d.fix = d.recipe;
    return;
  }

  Remedies remedies = updates_fail ? cure_updates(updates, d.recipe, bytes) : Remedies();
  if (updates_fail && remedies.empty()) return;
  const std::string recipe = with_remedies(d.recipe, remedies);
  const std::optional<Fix> fix = find_fix(trials, {recipe, d.tolerance, seen, bytes});
  if (!fix) return;
  if (fix->covered) {
    d.sites.push_back(site_for(*fix->covered, seen, trials, d));
    d.sites.back().overrides.clear();
  }
  for (const Suspect& suspect : fix->suspects)
    d.sites.push_back(site_for(suspect, seen, trials, d));
  // Whichever is further past its limit comes first.
  const bool updates_lead = d.update.error / d.update.tolerance > excess;
  auto place = updates_lead ? d.sites.begin() : d.sites.end();
  for (const Remedy& remedy : remedies) {
    place = d.sites.insert(place, update_site_for(remedy, trials.model(), d, *on_mesh.lr)) + 1;
  }
  d.fix = with_remedies(recipe, fix->remedies());
  remedies.insert(remedies.end(), fix->suspects.begin(), fix->suspects.end());
  const Outcome& cured = trials.run(*d.fix);
  d.cure = {.gradient_error = cured.error,
            .typical_error = cured.typical_error,
            .update_error = updates.run(Recipe(*d.fix)).error,
            .loss_scale = cured.loss_scale,
            .bytes_before = int64_t(bytes(d.recipe)),
            .bytes_after = int64_t(bytes(*d.fix)),
            .parameter_share = parameter_share(trials.model(), remedies),
            .minimal = fix->minimal};
}

}  // namespace

double default_tolerance(const Recipe& recipe) {
  const std::string& text = recipe.text();
  const Formats preset = Recipe(text.substr(0, text.find(','))).at("");
  return std::max(tolerance_for(preset.matmul.forward_input),
                  scaled_tolerance(recipe.at("", Reach::always)));
}

Settings settings_of(const DiagnoseRequest& request) {
  return settings_of(find_state(request.run));
}

Diagnosis diagnose(const DiagnoseRequest& request) {
  const auto start = std::chrono::steady_clock::now();
  if (request.tolerance && !(*request.tolerance > 0 && std::isfinite(*request.tolerance))) {
    refuse("--tolerance is {}. Give a relative error above 0, such as 0.05 for 5%.",
           *request.tolerance);
  }
  const Recipe reference(request.reference);
  const TrainRequest state = find_state(request.run);
  const Settings given = settings_of(state);
  const Member member{.device = &open_device(given.device)};
  const Prepared run = prepare(for_one_step(state), member);
  // These play no part in one step, but what `train` refuses must not pass for healthy.
  for (const fs::path& file : given.eval_data) const InputFile readable(file);
  make_plan(run.assembly, run.recipe, on_mesh_of(given, run), run.data.longest());
  if (request.on_start) request.on_start(run.inputs);

  Trials trials(run, *member.device, reference, rows_to_run(run, request), request.on_progress);
  trials.set_purpose("the recipe, with each op again in fp64");
  const Examination seen = trials.examine(run.recipe.text());
  Diagnosis d{.model = run.info.settings.model,
              .recipe = run.recipe.text(),
              .reference = reference.text(),
              .step = run.progress.step + 1,
              .rows = trials.rows(),
              .tokens = trials.tokens(),
              .first_nonfinite = seen.outcome.first_nonfinite,
              .loss = seen.outcome.loss,
              .reference_loss = trials.reference().loss,
              .loss_scale = seen.outcome.loss_scale,
              .gradient_error = seen.outcome.error,
              .tolerance = request.tolerance.value_or(default_tolerance(run.recipe)),
              .typical_error = seen.outcome.typical_error,
              .reduction_error = seen.outcome.first_nonfinite ? NAN : seen.map.reduction_error(),
              .update = {NAN, NAN, NAN},
              .map = seen.map.errors(seen.outcome.first_nonfinite),
              .tensors = seen.tensors};
  d.device = run.info.device;
  d.typical_tolerance = Outcome::typical_tolerance(d.tolerance);
  if (!trials.reference().first_nonfinite) prescribe(d, trials, seen, run, given);
  if (run.recipe.is_stochastic() && std::isfinite(d.gradient_error)) {
    trials.set_purpose("the recipe under another seed");
    std::tie(d.bias, d.noise) = trials.bias_and_noise(d.recipe);
  }
  if (d.fix) d.pytorch = check_eager(trials, d);
  if (!d.pytorch.empty()) d.not_modelled = not_modelled();
  d.finding = verdict(d, trials.reference().first_nonfinite);
  // Twice the loss of guessing evenly.
  if (!d.healthy && d.reference_loss > 2 * std::log(double(trials.model().config().vocabulary))) {
    d.finding += fmt::format(
        " But the loss is {} under {} too. If training brought the weights here, it had already "
        "blown up, and a lower --lr is the better cure.",
        magnitude(d.reference_loss), d.reference);
  }
  d.passes = trials.passes();
  d.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return d;
}

}  // namespace guardbit
