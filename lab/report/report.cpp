// The reports' findings and data. The other files here are the page that draws them.

#include "lab/report/report.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "engine/parallel.h"
#include "lab/report/page.h"
#include "lab/telemetry/records.h"
#include "lab/telemetry/telemetry.h"
#include "train/run/paths.h"

namespace guardbit {
namespace {

// More than a figure can show. A page's size then does not depend on the length of the run.
constexpr int64_t most_points = 600, most_points_in_all = 12000, most_observations = 24;

using detail::number_at;
using Sentences = std::vector<std::string>;

std::string as_html(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    letter == '<'   ? escaped += "&lt;"
    : letter == '>' ? escaped += "&gt;"
    : letter == '&' ? escaped += "&amp;"
                    : escaped += letter;
  }
  return escaped;
}

// A "</script>" or "<!--" inside a string would end the element that holds the data.
std::string as_script(const Json& data) {
  std::string escaped;
  for (const char letter : data.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    letter == '<' ? escaped += "\\u003c" : escaped += letter;
  }
  return escaped;
}

// People mail reports, so a page names a file without the folders above it. Exports and
// checkpoints are all named alike, and keep the name of their run.
void drop_folders(Json& data, const std::vector<fs::path>& paths) {
  // In reverse order a folder comes after the files in it, whose paths start with its own.
  std::set<fs::path, std::greater<>> named;
  for (fs::path path : paths) {
    if (!path.has_filename()) path = path.parent_path();
    const fs::path parent = path.parent_path();
    if (parent.filename() == "checkpoints") path = parent.parent_path();
    if (export_folder.describes(path) && run_folder.describes(parent)) path = parent;
    if (path.is_absolute()) named.insert(path);
  }
  const std::function<void(Json&)> visit = [&](Json& value) {
    const bool is_text = value.is_string() || (value.size() == 1 && value.contains("bytes"));
    if (!is_text && value.is_structured()) std::for_each(value.begin(), value.end(), visit);
    if (!is_text) return;
    std::string text = text_from_json(value);
    for (const fs::path& path : named) {
      for (size_t at = 0; (at = text.find(path, at)) != text.npos; ++at) {
        text.replace(at, path.native().size(), path.filename());
      }
    }
    value = text;
  };
  visit(data);
}

std::vector<fs::path> paths_of(const RunInfo& run, const fs::path& folder) {
  std::vector<fs::path> paths = paths_of(run.settings);
  paths.insert(paths.end(), {run.from, folder});
  return paths;
}

fs::path write_page(const fs::path& file, const Sentences& finding, Json data,
                    const std::vector<fs::path>& paths) {
  drop_folders(data, paths);
  const std::map<std::string_view, std::string> fields{
      {"{{title}}", "guardbit " + data.at("kind").get<std::string>()},
      {"{{headline}}", as_html(finding.at(0))},
      {"{{lead}}", as_html(fmt::to_string(fmt::join(finding.begin() + 1, finding.end(), " ")))},
      {"{{data}}", as_script(data)}};
  // In one pass, so that what a user wrote is never searched for fields.
  std::string page;
  std::string_view rest = report_page;
  for (size_t at = 0; (at = rest.find("{{")) != std::string_view::npos;) {
    const size_t end = rest.find("}}", at) + 2;
    page.append(rest.substr(0, at)).append(fields.at(rest.substr(at, end - at)));
    rest.remove_prefix(end);
  }
  write_file(file, page.append(rest));
  return file;
}

struct Point {
  double step, loss, grad_norm, loss_scale, skipped;
};

// metrics.jsonl as columns of at most `most` points. Each has its steps' mean loss, and their worst
// of the rest, so that no spike or skip is thinned away.
Json read_curves(const fs::path& run, int64_t most) {
  std::vector<Point> points;
  std::vector<std::array<double, 2>> held_out;
  const Json summary = fs::exists(run / "summary.json") ? read_json(run / "summary.json") : Json();
  // A resumed run may have been given other held-out data, whose losses alone are drawn.
  const double first_eval_step = number_at(summary, "first_eval_step");
  const bool is_measured_once = summary.contains("first_eval_step") && std::isnan(first_eval_step);
  const double since = is_measured_once ? number_at(summary, "steps") : first_eval_step;
  for_each_metric(run, [&](const Json& line) {
    const double step = number_at(line, "step");
    points.push_back({step, number_at(line, "loss"), number_at(line, "grad_norm"),
                      number_at(line, "loss_scale"), double(line.value("skipped", false))});
    if (line.contains("eval_loss") && !(step <= since)) {
      held_out.push_back({step, number_at(line, "eval_loss")});
    }
  });

  const int64_t bucket = std::max<int64_t>(1, ceil_div(std::ssize(points), most));
  Json curves{{"bucket", bucket}};
  for (const char* key : {"step", "loss", "grad_norm", "loss_scale", "skipped", "held_out"}) {
    curves[key] = Json::array();
  }
  for (int64_t begin = 0; begin < std::ssize(points); begin += bucket) {
    Point all{0, 0, NAN, NAN, 0};
    double finite = 0;
    for (int64_t i = begin; i < std::min(begin + bucket, std::ssize(points)); ++i) {
      const Point& p = points[i];
      finite += std::isfinite(p.loss);
      all = {p.step, all.loss + (std::isfinite(p.loss) ? p.loss : 0),
             std::fmax(all.grad_norm, p.grad_norm), std::fmin(all.loss_scale, p.loss_scale),
             all.skipped + p.skipped};
    }
    curves["step"].push_back(int64_t(all.step));
    curves["loss"].push_back(all.loss / finite);
    curves["grad_norm"].push_back(all.grad_norm);
    curves["loss_scale"].push_back(all.loss_scale);
    curves["skipped"].push_back(int64_t(all.skipped));
  }
  if (const double first = number_at(summary, is_measured_once ? "eval_loss" : "first_eval_loss");
      !points.empty() && std::isfinite(first)) {
    curves["held_out"].push_back({std::isnan(since) ? points[0].step - 1 : since, first});
  }
  const int64_t count = std::ssize(held_out), stride = std::max<int64_t>(1, ceil_div(count, most));
  for (int64_t i = (count + stride - 1) % stride; i < count; i += stride) {
    curves["held_out"].push_back(held_out[i]);
  }
  return curves;
}

Json observation_json(const Observation& o) {
  return {{"step", o.step}, {"loss_scale", o.loss_scale}, {"tensors", o.tensors}};
}

// Not a mean: a schedule ends at rates so low that any format erases them. NaN if there are none.
double lower_median(std::vector<double> values) {
  std::erase_if(values, [](double value) { return std::isnan(value); });
  std::sort(values.begin(), values.end());
  return values.empty() ? NAN : values[(values.size() - 1) / 2];
}

// Shares of the whole model on each observed step. A skipped step has no updates, so a NaN.
struct Trends {
  std::vector<double> step, erased, flushed;
};

Trends trends_of(const std::vector<Observation>& observations) {
  Trends trends;
  for (const Observation& observation : observations) {
    double erased = 0, updates = 0, flushed = 0, gradients = 0;
    for (const TensorStats& t : observation.tensors) {
      const auto count = double(t.count);
      if (t.erased) erased += *t.erased * count, updates += count;
      if (t.kind.ends_with("gradient")) flushed += t.flushed * count, gradients += count;
    }
    trends.step.push_back(double(observation.step));
    trends.erased.push_back(erased / updates);
    trends.flushed.push_back(flushed / gradients);
  }
  return trends;
}

// The last observation, but with each weight's typical share of erased updates.
Observation latest_of(const std::vector<Observation>& observations) {
  std::map<std::pair<std::string, std::string>, std::vector<double>> erased;
  for (const Observation& observation : observations) {
    for (const TensorStats& t : observation.tensors) {
      if (t.erased) erased[{t.module, t.op}].push_back(*t.erased);
    }
  }
  Observation last = observations.back();
  for (TensorStats& t : last.tensors) {
    if (t.kind == "weight") t.erased = lower_median(erased[{t.module, t.op}]);
  }
  return last;
}

std::string loss_change(const char* what, double first, double last) {
  if (!std::isfinite(last)) return fmt::format("{} is not finite", what);
  if (!std::isfinite(first)) return fmt::format("{} is {:.4g}", what, last);
  if (first == last) return fmt::format("{} stayed at {:.4g}", what, last);
  return fmt::format("{} {} from {:.4g} to {:.4g}", what, last < first ? "fell" : "rose", first,
                     last);
}

Sentences describe_run(const std::string& recipe, const fs::path& run, const Json& summary) {
  if (summary.is_null()) return {fmt::format("This run under {} has not finished.", recipe)};
  const std::string training =
      loss_change("Training loss", number_at(summary, "first_loss"), number_at(summary, "loss"));
  const double before = number_at(summary, "first_eval_loss"),
               after = number_at(summary, "eval_loss");
  const bool held_out = std::isfinite(before) || std::isfinite(after);
  const int64_t steps = summary.value("steps", int64_t{}),
                skipped = summary.value("skipped_steps", int64_t{});
  const double since = number_at(summary, held_out ? "first_eval_step" : "first_loss_step");
  const std::string count = fmt::format("{} step{}", steps, steps == 1 ? "" : "s");
  const std::string when = held_out && !std::isfinite(before) ? "after " + count
                           : since > 0 ? fmt::format("between steps {:.0f} and {}", since, steps)
                                       : "in " + count;
  Sentences finding{fmt::format("{} {} under {}.",
                                held_out ? loss_change("Held-out loss", before, after) : training,
                                when, recipe)};
  if (const double best = number_at(summary, "best_eval_loss");
      std::isfinite(best) && is_there(run / summary["best_checkpoint"].get<std::string>())) {
    const bool is_last = summary["best_step"] == steps;
    finding.push_back(fmt::format("The best checkpoint is {}{}.",
                                  summary["best_checkpoint"].get<std::string>(),
                                  is_last ? ", the last" : fmt::format(", with {:.4g}", best)));
  }
  if (const int64_t shared = summary.value("held_out_in_training", int64_t{}); shared > 0) {
    finding.push_back(fmt::format("{} of the held-out rows {} trained on too, which flatters it.",
                                  shared, shared == 1 ? "was" : "were"));
  }
  if (held_out) finding.push_back(training + ".");
  if (skipped == steps) {
    finding.insert(finding.begin(),
                   "Every step overflowed and was skipped, so nothing was learned.");
  } else if (skipped > 0) {
    finding.push_back(fmt::format("The loss scaler skipped {} that overflowed.",
                                  skipped == 1 ? "a step" : fmt::format("{} steps", skipped)));
  } else {
    finding.emplace_back("No step overflowed.");
  }
  return finding;
}

Sentences describe_failure(const std::string& recipe, const fs::path& run, const Json& steps) {
  const std::string when = steps.empty() ? "" : " at step " + steps.back().dump();
  const std::optional<NonFinite> first = read_first_nonfinite(run);
  if (!first) return {fmt::format("{} diverged{}.", recipe, when)};
  return {fmt::format("{} diverged{}, in the {} of {}.", recipe, when,
                      first->pass == "update" ? "update" : first->pass + " pass",
                      first->module.empty() ? first->op : first->module),
          first->finding};
}

}  // namespace

fs::path write_train_report(const fs::path& run, std::string_view failure) {
  const RunInfo info = read_run_info(run / "run.json");
  const Settings& settings = info.settings;
  const Json summary = fs::exists(run / "summary.json") ? read_json(run / "summary.json") : Json();
  const Json curves = read_curves(run, most_points);
  Sentences finding = failure.empty() ? describe_run(settings.precision, run, summary)
                                      : describe_failure(settings.precision, run, curves["step"]);

  const std::vector<Observation> observations = read_telemetry(run, most_observations);
  const Trends trends = trends_of(observations);
  const double erased = lower_median(trends.erased), flushed = lower_median(trends.flushed);
  if (std::isfinite(erased + flushed)) {
    finding.push_back(
        fmt::format("On a typical observed step, rounding erased {:.1f}% of the weight updates and "
                    "flushed {:.1f}% of the gradients to zero.",
                    100 * erased, 100 * flushed));
  }
  return write_page(
      run / "report.html", finding,
      {{"kind", "train"},
       {"settings", settings_to_json(settings)},
       {"summary", summary},
       {"failure", failure},
       {"run", curves},
       {"trends", {{"step", trends.step}, {"erased", trends.erased}, {"flushed", trends.flushed}}},
       {"observed", observations.empty() ? Json() : observation_json(latest_of(observations))}},
      paths_of(info, run));
}

fs::path write_compare_report(const fs::path& folder) {
  Json comparison = read_json(folder / "compare.json"), observed = Json::array();
  Json& runs = comparison.at("runs");
  const auto folder_of = [&](const Json& run) { return folder / run.at("folder").get<fs::path>(); };
  for (Json& run : runs) {
    run["curves"] =
        read_curves(folder_of(run), std::min(most_points, most_points_in_all / std::ssize(runs)));
    if (observed.size() == comparison.at("recipes").size()) continue;
    const std::vector<Observation> last = read_telemetry(folder_of(run), 1);
    observed.push_back(last.empty() ? Json() : observation_json(last[0]));
  }
  const RunInfo info = read_run_info(folder_of(runs.at(0)) / "run.json");
  return write_page(folder / "report.html", comparison.at("finding").get<Sentences>(),
                    {{"kind", "compare"},
                     {"settings", settings_to_json(info.settings)},
                     {"comparison", comparison},
                     {"observed", observed}},
                    paths_of(info, folder));
}

void write_diagnose_report(const fs::path& file, std::string_view diagnosis_json) {
  const Json diagnosis = parse_json(diagnosis_json, "the diagnosis");
  // The first sentence is the headline.
  const std::string finding = diagnosis.at("finding");
  const size_t end = std::min(finding.find(". "), finding.size() - 1) + 1;
  std::vector<fs::path> paths{diagnosis.value("model", "")};
  Json places = diagnosis.at("sites");
  places.push_back(diagnosis.at("first_nonfinite"));
  for (const Json& place : places) {
    if (place.contains("source") && place["source"].is_string())
      paths.emplace_back(place["source"].get<std::string>());
  }
  write_page(file, {finding.substr(0, end), finding.substr(std::min(end + 1, finding.size()))},
             {{"kind", "diagnose"}, {"diagnosis", diagnosis}}, paths);
}

void write_lesson_report(const fs::path& file, std::string_view lesson_json) {
  const Json lesson = parse_json(lesson_json, "the lesson");
  write_page(file, {lesson.value("summary", "")}, {{"kind", "lesson"}, {"lesson", lesson}}, {});
}

void write_bench_report(const fs::path& file, std::string_view benchmark_json) {
  const Json benchmark = parse_json(benchmark_json, "the benchmark");
  std::vector<const Json*> fastest;
  for (const Json& row : benchmark.at("rows")) {
    if (row["seconds"].is_null() || row["error"].is_null()) continue;
    if (fastest.empty() || (*fastest.back())["work"] != row["work"]) fastest.push_back(&row);
    if (row["seconds"] < (*fastest.back())["seconds"]) fastest.back() = &row;
  }
  Sentences finding;
  for (const Json* row : fastest) {
    finding.push_back(fmt::format("The fastest at {} is {} under {}, with an error of {:.1e}.",
                                  row->value("work", ""), row->value("engine", ""),
                                  row->value("recipe", ""), number_at(*row, "error")));
  }
  if (finding.empty()) finding = {"Nothing could be timed.", "The notes say why."};
  const Json& model = benchmark["model"];
  write_page(file, finding, {{"kind", "bench"}, {"benchmark", benchmark}},
             {model.is_string() ? model.get<std::string>() : ""});
}

}  // namespace guardbit
