#include "lab/diagnose/external_subject.h"

#include <algorithm>

#include "lab/diagnose/update_check.h"

namespace guardbit::detail {

void OpReports::count(const std::string& module, const std::string& op, const std::string& kind,
                      const Tensor& values) {
  TensorStats stats = measure(values, values.format());
  const auto known = std::find_if(tensors.rbegin(), tensors.rend(), [&](const TensorStats& s) {
    return s.module == module && s.op == op && s.kind == kind && s.format == stats.format;
  });
  if (known != tensors.rend()) return merge(*known, stats);
  std::tie(stats.module, stats.op, stats.kind) = std::tie(module, op, kind);
  tensors.push_back(std::move(stats));
}

ExternalSubject::ExternalSubject(const DiagnoseRequest& request, int64_t rows)
    : subject{.is_external = true},
      request_(request),
      model_(*request.external),
      rows_(std::min(rows, model_.items)),
      batches_(1) {
  const std::optional<double> cost = run_reference(0);
  const int64_t count =
      cost ? subject.plan_passes(*cost, request.batches, model_.items / rows_) : 1;
  for (int64_t number = 1; number < count; ++number) {
    batches_.push_back({number});
    if (!run_reference(batches_.size() - 1)) batches_.pop_back();
  }
  ExternalModel::Description seen = model_.describe();
  subject.model = std::move(seen.model);
  subject.sites = std::move(seen.sites);
  blocks_ = std::move(seen.blocks);
  subject.batches = batches_.size();
  subject.bytes = model_.bytes;
  subject.load = [this](const std::string& recipe) {
    return [this, recipe](const Trial& asked) {
      if (asked.loss_scale) return trial(recipe, asked);
      return settle(LossScaler(Recipe(recipe).loss_scaling()),
                    [&](double scale) { return trial(recipe, {asked.batch, scale}); });
    };
  };
  subject.examine = [this](const std::string& recipe, double loss_scale) {
    OpReports reports{{subject.first.gradient_norm, loss_scale}};
    const Outcome outcome = trial(recipe, {0, loss_scale}, &reports);
    std::vector<OpError> map = reports.errors.errors(outcome.first_nonfinite, blocks_);
    std::erase_if(map, [](const OpError& e) { return e.added == 0; });  // Most only move values.
    for (OpError& e : map) e.column += (e.column.empty() ? "" : ".") + e.op;
    return Examination{outcome, std::move(map), NAN, std::move(reports.tensors)};
  };
  subject.swap_with_first = [this](size_t batch) {
    std::swap(batches_[0], batches_[batch]);
    run_reference(0);
  };
}

ExternalModel::Result ExternalSubject::pass(ExternalModel::Request asked, size_t batch) {
  if (request_.should_stop && request_.should_stop()) throw Stopped{};
  subject.begin_pass(request_);
  asked.first_item = batches_[batch].number * rows_;
  asked.items = rows_;
  asked.is_first = batch == 0;
  ExternalModel::Result result = model_.run(asked);
  Outcome& outcome = result.outcome;
  outcome.loss_scale = subject.judges_output ? 1 : asked.loss_scale;
  if (outcome.first_nonfinite) {
    outcome.first_nonfinite->step = batches_[batch].number + 1;
    outcome.first_nonfinite->loss_scale = outcome.loss_scale;
  }
  return result;
}

Outcome ExternalSubject::trial(const std::string& recipe, const Trial& trial, OpReports* reports) {
  ExternalModel::Result result = pass({.recipe = recipe,
                                       .loss_scale = *trial.loss_scale,
                                       .rounding_seed = trial.rounding_seed,
                                       .reshuffles = trial.reshuffles.has_value(),
                                       .reports = reports},
                                      trial.batch);
  // A pass with no tensors could not be run, and its errors stay infinite.
  const std::vector<Sketch>& truth = batches_[trial.batch].sketches;
  if (!result.tensors.empty() && result.tensors.size() == truth.size())
    result.outcome.compare(result.tensors, truth, trial.rounding_seed != 0);
  return result.outcome;
}

std::optional<double> ExternalSubject::run_reference(size_t batch) {
  const ExternalModel::Result result =
      pass({.recipe = request_.reference, .is_reference = true}, batch);
  if (batch == 0) subject.first = {batches_[0].number + 1, rows_, rows_, result.outcome};
  if (result.outcome.first_nonfinite) return std::nullopt;

  std::vector<Sketch>& sketches = batches_[batch].sketches;
  sketches.clear();
  double squares = 0, elements = 0;
  for (const Tensor& x : result.tensors) {
    squares += sketches.emplace_back(x, 1).squared_norm();
    elements += double(x.count());
  }
  if (batch != 0) return result.operations;

  subject.judges_output = !result.is_loss;
  subject.largest_gradient = result.largest_gradient;
  subject.first.gradient_norm = std::sqrt(squares);
  for (size_t i = 0; result.is_loss && i < model_.trained.size(); ++i) {
    const auto& [module, name, weights] = model_.trained[i];
    const Tensor& gradient = result.tensors.at(i);
    if (gradient.count() != weights.count()) continue;  // It got none.
    const Parameter p{module.empty() ? name : fmt::format("{}.{}", module, name), module,
                      weights.shape(), tensor_source(weights)};
    subject.first.samples.push_back(sample_of(p, gradient.reshaped({p.count()}), 1, elements));
  }
  return result.operations;
}

}  // namespace guardbit::detail
