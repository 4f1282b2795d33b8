#include "lab/diagnose/diagnose.h"

#include <algorithm>
#include <chrono>

#include "engine/parallel.h"
#include "lab/diagnose/eager.h"
#include "lab/diagnose/external_subject.h"
#include "lab/diagnose/findings.h"
#include "lab/diagnose/history.h"
#include "lab/diagnose/search.h"
#include "lab/diagnose/update_check.h"
#include "lab/diagnose/workload_subject.h"
#include "lab/wording.h"

namespace guardbit {
namespace {

using namespace detail;

constexpr int64_t most_batches = 1000;

// The run's length plays no part in its next step.
TrainRequest for_one_step(TrainRequest r) {
  r.settings.steps = 1'000'000'000'000;
  r.settings.epochs.reset();
  std::erase(r.given, "epochs");
  r.given.emplace_back("steps");
  return on_one_rank(r);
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
  const double for_a_row = run.workload.flops(run.workload.mean_length);
  return std::clamp<int64_t>(int64_t(operations / for_a_row), 1, s.batch);
}

// The entries, if any, that let the updates reach the weights. The cheapest that work are taken,
// and they must show in the stored weights within a few steps, not only on average.
Remedies cure_updates(const UpdateTrials& trials, const std::string& recipe,
                      const std::function<double(const std::string&)>& bytes) {
  std::vector<std::pair<double, Remedies>> options;
  for (const std::string& inner : trials.inner_cures(Recipe(recipe))) {
    for (const std::string_view moments : {"", "moments=fp32"}) {
      for (const std::string_view weights :
           {"", "update=stochastic", "update=kahan", "weights=fp32", "weights=fp64"}) {
        Remedies option;
        for (const std::string_view entry : {weights, moments, std::string_view(inner)}) {
          if (!entry.empty()) option.push_back({.entries = {std::string(entry)}});
        }
        if (!option.empty()) options.emplace_back(bytes(with_remedies(recipe, option)), option);
      }
    }
  }
  std::stable_sort(options.begin(), options.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  for (const auto& [cost, option] : options) {
    const UpdateTrials::Result result = trials.run(Recipe(with_remedies(recipe, option)));
    const bool keeps_rule = option[0].role() != "weights" && option[0].role() != "update";
    if ((keeps_rule ? result.error : result.stored_error) <= result.tolerance / 2) return option;
  }
  return {};
}

double parameter_share(const Node& model, const Remedies& remedies) {
  double named = 0, all = 0;
  for (const Node* node : model.all()) {
    all += double(node->parameters);
    const auto covers = [&](const Remedy& r) {
      return r.module == nullptr ? r.role() != "scale" : is_within(node->path, r.module->path);
    };
    if (std::any_of(remedies.begin(), remedies.end(), covers)) named += double(node->parameters);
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

std::vector<double> errors_of(const std::vector<Outcome>& outcomes) {
  std::vector<double> errors;
  errors.reserve(outcomes.size());
  for (const Outcome& outcome : outcomes) errors.push_back(outcome.error);
  return errors;
}

// Fills in a diagnosis part by part, so that one that is stopped has all that was found.
class Diagnoser {
 public:
  // Only a model that the engine runs has a trace, or a history.
  Diagnoser(Diagnosis& d, Subject& subject, const Settings& settings, const Trace* trace = nullptr,
            History* history = nullptr)
      : d_(d),
        subject_(subject),
        trials_(subject),
        settings_(settings),
        trace_(trace),
        history_(history) {
    const auto with_sums = [&model = subject.model](const auto& call) {
      return [&model, call](const std::string& recipe, auto... more) {
        return call(with_possible_sums(model, recipe), more...);
      };
    };
    subject.load = with_sums(subject.load);
    subject.examine = with_sums(subject.examine);
    subject.bytes = with_sums(subject.bytes);
  }

  // `ruinous` are the roles that training again has shown to be at fault.
  void run(const Remedies& ruinous) {
    examine();
    try {
      if (subject_.first.reference.first_nonfinite) return;
      measure();
      if (!ruinous.empty() || !is_healthy()) prescribe(ruinous);
      if (d_.is_stopped) return;
      if (history_ != nullptr) d_.retraining = history_->describe(d_.fix);
      if (Recipe(d_.recipe).is_stochastic() && std::isfinite(d_.gradient_error)) {
        subject_.purpose = "the recipe under another rounding seed";
        std::tie(d_.bias, d_.noise) = trials_.bias_and_noise(d_.recipe, d_.loss_scale);
      }
      if (trace_ != nullptr) check_eager(trials_, *trace_, d_);
    } catch (const Stopped&) {
      d_.is_stopped = true;
    }
  }

 private:
  void examine() {
    subject_.purpose = "the recipe, with each op again in fp64";
    seen_.emplace(trials_.examine(d_.recipe));
    const Outcome& outcome = seen_->outcome;
    d_.batch_errors = {outcome.error};
    d_.step = subject_.first.step;
    d_.rows = subject_.first.rows;
    d_.tokens = subject_.first.tokens;
    d_.first_nonfinite = outcome.first_nonfinite;
    d_.loss = outcome.loss;
    d_.reference_loss = subject_.first.reference.loss;
    d_.loss_scale = outcome.loss_scale;
    d_.gradient_error = outcome.error;
    d_.typical_error = outcome.typical_error;
    d_.flipped = outcome.flipped;
    d_.judges_output = subject_.judges_output;
    d_.reduction_error = outcome.first_nonfinite || d_.judges_output ? NAN : seen_->reduction_error;
    d_.map = seen_->map;
    d_.tensors = seen_->tensors;
  }

  // A fault that spares the first batch is examined on the batch that has the worst of it.
  void measure() {
    subject_.purpose = "the recipe on other batches";
    const std::vector<Outcome> all = trials_.run_all(d_.recipe);
    const auto worst = std::max_element(all.begin(), all.end(), [&](auto& a, auto& b) {
      return a.excess(d_.tolerance) < b.excess(d_.tolerance);
    });
    if (all[0].excess(d_.tolerance) <= 1 && worst->excess(d_.tolerance) > 1) {
      trials_.swap_with_first(worst - all.begin());
      examine();
    }
    d_.batch_errors = errors_of(trials_.run_all(d_.recipe));
    // A PyTorch user has an optimizer of their own, of which only an `lr` would tell us.
    if (!d_.judges_output && settings_.lr)
      d_.update = updates_.emplace(subject_, settings_).run(Recipe(d_.recipe));
  }

  bool is_healthy() {
    d_.healthy = seen_->outcome.excess(d_.tolerance) <= 1 &&
                 (!updates_ || d_.update.error <= d_.update.tolerance) &&
                 (history_ == nullptr || history_->survives(d_.recipe));
    if (d_.healthy) d_.fix = d_.recipe;
    return d_.healthy;
  }

  void prescribe(const Remedies& ruinous) {
    for (const Remedy& remedy : ruinous)
      d_.sites.push_back(
          ruinous_site_for(remedy, subject_.model, d_,
                           updates_ ? updates_->rules() : std::vector{settings_.rule()}));
    std::string recipe = with_remedies(d_.recipe, ruinous);
    const UpdateCheck update = updates_ ? updates_->run(Recipe(recipe)) : UpdateCheck{};
    const bool updates_fail = !(update.error <= update.tolerance);
    const Remedies for_updates =
        updates_fail ? cure_updates(*updates_, recipe, subject_.bytes) : Remedies();
    if (updates_fail && for_updates.empty()) return;
    recipe = with_remedies(recipe, for_updates);

    Judge::Rules rules{d_.tolerance, d_.first_nonfinite.has_value()};
    if (history_ != nullptr)
      rules.survives = [this](const std::string& r) {
        return history_->survives(with_possible_sums(subject_.model, r));
      };
    Judge judge(trials_, rules);
    const std::optional<Fix> fix = find_fix(trials_, judge, recipe, *seen_);
    if (!fix) return;
    list_sites(*fix, for_updates);
    d_.fix = with_possible_sums(subject_.model, with_remedies(recipe, fix->remedies()));
    d_.is_stopped = fix->is_stopped;

    Remedies all = fix->remedies();
    for (const Remedies* more : {&ruinous, &for_updates})
      all.insert(all.end(), more->begin(), more->end());
    const Outcome& cured = trials_.run(*d_.fix);
    d_.cure = {.gradient_error = cured.error,
               .typical_error = cured.typical_error,
               .update_error = updates_ ? updates_->run(Recipe(*d_.fix)).error : NAN,
               .loss_scale = cured.loss_scale,
               .bytes_before = int64_t(subject_.bytes(d_.recipe)),
               .bytes_after = int64_t(subject_.bytes(*d_.fix)),
               .counts_activations = subject_.counts_activations,
               .parameter_share = parameter_share(subject_.model, all),
               .minimal = fix->minimal,
               .batch_errors =
                   fix->is_stopped ? std::vector{cured.error} : errors_of(trials_.run_all(*d_.fix)),
               .confirmed_on = fix->is_stopped ? 0 : judge.kept_back()};
    const bool blames_a_role = std::any_of(fix->suspects.begin(), fix->suspects.end(), [](auto& s) {
      return s.site == nullptr && !s.overflow && s.role() != "scale";
    });
    if (blames_a_role && !fix->is_stopped && !d_.first_nonfinite) {
      judge.measure_luck(d_.recipe);
      measure_roles();
    }
    d_.luck = judge.luck();
  }

  Site described(const Suspect& suspect) const {
    return site_for(subject_.has_known_parts ? suspect : at_origin(suspect, seen_->map), d_);
  }

  void list_sites(const Fix& fix, const Remedies& for_updates) {
    std::vector<Site> of_gradient, of_updates;
    for (const Suspect& suspect : fix.covered)
      of_gradient.emplace_back(described(suspect)).overrides.clear();
    for (const Suspect& suspect : fix.suspects) of_gradient.push_back(described(suspect));
    for (const Remedy& remedy : for_updates) {
      of_updates.push_back(
          update_site_for(remedy, subject_.model, d_, updates_->rules(), *settings_.lr));
    }
    // Whichever is further past its limit comes first.
    const bool updates_lead =
        !of_updates.empty() && (of_gradient.empty() || d_.update.error / d_.update.tolerance >
                                                           seen_->outcome.excess(d_.tolerance));
    if (updates_lead) std::swap(of_gradient, of_updates);
    if (d_.sites.empty() && !of_gradient.empty()) {
      const Site& first = of_gradient[0];
      d_.figure = updates_lead            ? "updates"
                  : !first.module.empty() ? "map"
                  : first.role == "scale" ? "ranges"
                  : d_.first_nonfinite    ? "map"
                                          : "roles";
    }
    for (const auto* sites : {&of_gradient, &of_updates})
      d_.sites.insert(d_.sites.end(), sites->begin(), sites->end());
  }

  void measure_roles() {
    subject_.purpose = "each role widened alone";
    for (const std::string& entry : each_alone(subject_.model, d_.recipe, gradient_roles)) {
      const std::string recipe = with_possible_sums(subject_.model, d_.recipe + "," + entry);
      d_.roles.push_back({entry.substr(0, entry.find('=')), recipe.substr(d_.recipe.size() + 1),
                          trials_.run(recipe).error, int64_t(subject_.bytes(recipe))});
    }
    std::stable_sort(d_.roles.begin(), d_.roles.end(), [](const RoleCost& a, const RoleCost& b) {
      return a.gradient_error < b.gradient_error;
    });
  }

  Diagnosis& d_;
  Subject& subject_;
  Trials trials_;
  const Settings& settings_;
  const Trace* trace_;
  History* history_;
  std::optional<Examination> seen_;
  std::optional<UpdateTrials> updates_;
};

void check_request(const DiagnoseRequest& request) {
  if (request.tolerance && !(*request.tolerance > 0 && std::isfinite(*request.tolerance))) {
    refuse("--tolerance is {}. Give a relative error above 0, such as 0.05 for 5%.",
           *request.tolerance);
  }
  if (request.batches && (*request.batches < 1 || *request.batches > most_batches)) {
    refuse("--batches is {}, and must be from 1 to {}.", *request.batches, most_batches);
  }
  const Recipe reference(request.reference);
}

Diagnosis blank(const DiagnoseRequest& request, const Settings& s, const Recipe& recipe) {
  const double tolerance = request.tolerance.value_or(default_tolerance(recipe));
  return {.model = s.model,
          .recipe = recipe.text(),
          .reference = Recipe(request.reference).text(),
          .optimizer = s.rule().covers ? "The optimizer" : s.rule().title,
          .tolerance = tolerance,
          .typical_tolerance = Outcome::typical_tolerance(tolerance),
          .update = {NAN, NAN, NAN}};
}

Diagnosis diagnose_external(const DiagnoseRequest& request) {
  const Settings& s = request.run.settings;
  check(s);
  if (s.threads) set_thread_count(int(*s.threads));
  Diagnosis d = blank(request, s, Recipe(s.precision));
  d.is_external = true;
  d.device = cpu().description();
  if (request.on_start) request.on_start({});
  ExternalSubject runs(request, s.batch);
  Diagnoser(d, runs.subject, s).run({});
  request.external->conclude(d);
  d.finding = verdict(d, runs.subject.first.reference.first_nonfinite);
  d.passes = runs.subject.passes;
  return d;
}

Diagnosis diagnose_workload(const DiagnoseRequest& request) {
  const Settings given = settings_of(request);
  const Worker worker{.device = &open_device(given.device, given.exact)};
  std::optional<Prepared> run = prepare(for_one_step(state_to_examine(request.run)), worker);
  // These play no part in one step, but what `train` refuses must not pass for healthy.
  for (const fs::path& file : given.eval_data) const InputFile readable(file);
  make_plan(run->workload, run->recipe, on_mesh_of(given, *run));
  if (request.on_start) request.on_start(run->workload.inputs);

  // Weights that the optimizer has ruined say nothing of the cause, so those before are examined.
  const std::unique_ptr<History> history = History::find(request, worker);
  const Remedies ruinous = history ? history->find_ruinous_roles() : Remedies();
  if (!ruinous.empty()) run.emplace(prepare(for_one_step(history->start()), worker));

  Diagnosis d = blank(request, run->info.settings, run->recipe);
  d.device = run->info.device;
  if (!ruinous.empty()) d.figure = "retraining";
  WorkloadSubject runs(*run, *worker.device, request, rows_to_run(*run, request),
                       on_mesh_of(given, *run));
  Diagnoser(d, runs.subject, run->info.settings, &runs.trace(), history.get()).run(ruinous);
  if (!ruinous.empty() && history->first_nonfinite()) {
    d.first_nonfinite = history->first_nonfinite();
    if (d.first_nonfinite->pass != "update")
      d.sites.push_back(wreck_site_for(*d.first_nonfinite, runs.subject));
  }
  d.finding = verdict(d, runs.subject.first.reference.first_nonfinite);
  if (!d.retraining && d.reference_loss > 2 * run->workload.chance_loss) {
    d.finding += fmt::format(" The loss is {} under {} too, far worse than guessing.",
                             magnitude(d.reference_loss), d.reference);
  }
  d.passes = runs.subject.passes;
  return d;
}

}  // namespace

Settings settings_of(const DiagnoseRequest& request) {
  return settings_of(state_to_examine(request.run));
}

Diagnosis diagnose(const DiagnoseRequest& request) try {
  const auto start = std::chrono::steady_clock::now();
  check_request(request);
  Diagnosis d =
      request.external != nullptr ? diagnose_external(request) : diagnose_workload(request);
  d.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return d;
} catch (const Stopped&) {
  fail("stopped before the recipe had been measured, so there is nothing to report.");
}

}  // namespace guardbit
