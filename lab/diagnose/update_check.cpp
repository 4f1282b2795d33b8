#include "lab/diagnose/update_check.h"

#include <deque>
#include <map>

#include "ops/kernels/kernels.h"

namespace guardbit::detail {
namespace {

// Enough steps for a fault in the moments to grow, on this many elements in all.
constexpr int steps = 32;
constexpr int64_t sampled_units = 1024;
constexpr int64_t most_rows = 32;

// One in five of the movement. Rounding to nearest loses that much once steps are about as small
// as the gap between weights, and nearly all of it at half that size.
constexpr double tolerance = 0.2;

Tensor tensor_of(const std::vector<double>& values) {
  return Tensor::from(values, {std::ssize(values)}, fp64);
}

void append(std::vector<double>& to, const Tensor& after, const Tensor& before) {
  const std::vector<double> end = after.to_vector<double>(), start = before.to_vector<double>();
  for (size_t i = 0; i < end.size(); ++i) to.push_back(end[i] - start[i]);
}

int64_t row_length(const Sample& sample) {
  return element_count(sample.shape) == 0 || sample.shape.empty()
             ? 1
             : element_count(sample.shape) / sample.shape[0];
}

// A rule that takes whole matrices gets fewer rows of the true length, on which the size of Muon's
// steps depends. Its work grows faster than their number, so all samples shrink by one factor.
void shorten_to_rows(std::vector<Sample>& samples) {
  int64_t side = most_rows;
  for (const Sample& sample : samples) {
    const int64_t length = row_length(sample);
    side = std::max(side, std::min(length, std::ssize(sample.weights) / length));
  }
  for (Sample& sample : samples) {
    const int64_t length = row_length(sample), all = std::ssize(sample.weights);
    const int64_t rows = std::max<int64_t>(1, all * most_rows / side / length);
    sample.weights.resize(std::min(all, rows * length));
    sample.gradient.resize(sample.weights.size());
  }
}

// With as many axes as the whole tensor has, and its rows if the sample is made of such.
Shape shape_of(const Sample& sample) {
  Shape shape = sample.shape;
  const int64_t count = std::ssize(sample.weights);
  if (shape.empty()) return shape;
  if (count % row_length(sample) == 0) {
    shape.front() = count / row_length(sample);
  } else {
    std::ranges::fill(shape, 1);
    shape.back() = count;
  }
  return shape;
}

}  // namespace

Sample sample_of(const Parameter& p, const Tensor& gradient, double loss_scale, double elements) {
  const double share = std::min(1.0, double(sampled_units * unit_size) / elements);
  const int64_t count = std::max<int64_t>(1, std::llround(share * double(p.count())));
  const auto take = [&](const Source& source, double divisor) {
    std::vector<double> values = sample(source, {0, p.count()}, p.count(), count / unit_size + 1);
    values.resize(std::min<size_t>(values.size(), count));
    for (double& value : values) value /= divisor;
    return values;
  };
  return {p.module,
          p.name_in_module(),
          p.reach,
          take(p.source, 1),
          take(slices_of(gradient), loss_scale),
          p.shape};
}

UpdateTrials::UpdateTrials(const Subject& subject, const Settings& s)
    : model_(subject.model), options_(s.optimizer_options()), samples_(subject.first.samples) {
  options_.schedule = {.peak = *s.lr};
  options_.weight_decay = options_.clip = 0;
  options_.seed = {};
  if (options_.rule.takes_whole) shorten_to_rows(samples_);
  // Clipping is done here, since a sample has another norm.
  const double norm = subject.first.gradient_norm;
  for (Sample& sample : samples_) {
    for (double& value : sample.gradient) value *= s.clip > 0 && norm > s.clip ? s.clip / norm : 1;
  }
  Movement exact = simulate(Recipe("fp64"));
  truth_ = std::move(exact.whole);
  rules_.push_back(options_.rule);
  if (std::ranges::count(exact.rule, 1) > 0) rules_.push_back(adamw());
  // Muon in bf16 magnifies its own rounding errors where a gradient has a low rank. That is part of
  // the rule, so only what a recipe adds to it counts.
  if (options_.rule.inner) usual_error_ = judge(simulate(Recipe("fp32")), 0).error;
}

UpdateTrials::Movement UpdateTrials::simulate(const Recipe& recipe) const {
  // A model with the same paths, so that the recipe's globs find the samples.
  Module root;
  std::deque<Module> modules;
  std::map<std::string, Module*> by_path;
  for (const Node* node : model_.all()) {
    by_path[node->path] = node == &model_ ? &root : &modules.emplace_back(root, node->path);
    by_path[node->path]->reach = node->reach;
  }
  std::vector<Parameter*> copies;
  for (const Sample& sample : samples_) {
    const Tensor weights = tensor_of(sample.weights);
    copies.push_back(
        by_path.at(sample.module)
            ->add_parameter(sample.name, shape_of(sample), tensor_source(weights), sample.reach));
  }
  fill(root, recipe);
  Optimizer optimizer(root, options_);
  Tensors start;
  for (const Parameter* p : copies) start.push_back(p->master.clone());

  Tensors gradients;
  for (size_t i = 0; i < copies.size(); ++i)
    gradients.push_back(tensor_of(samples_[i].gradient).to(copies[i]->formats.wide()));

  Movement movement;
  for (int step = 0; step < steps; ++step) {
    for (size_t i = 0; i < copies.size(); ++i) copies[i]->gradient = gradients[i];
    optimizer.step(Tensor::zeros({1}, fp64));
    if (step > 0) continue;
    double asked = 0;
    for (size_t i = 0; i < copies.size(); ++i) {
      std::vector<double> moved;
      append(moved, weights_of(*copies[i])(0, start[i].count()), start[i]);
      const std::vector<double>& gradient = samples_[i].gradient;
      for (size_t j = 0; j < moved.size(); ++j) {
        asked += gradient[j] != 0;
        movement.erased += gradient[j] != 0 && moved[j] == 0;
      }
    }
    movement.erased = asked > 0 && options_.schedule.rate(0) > 0 ? movement.erased / asked : 0;
  }
  for (size_t i = 0; i < copies.size(); ++i) {
    const Formats& f = copies[i]->formats;
    append(movement.stored, copies[i]->master, start[i]);
    append(movement.whole, weights_of(*copies[i])(0, start[i].count()), start[i]);
    movement.rule.resize(movement.whole.size(), optimizer.states[i].rule == &adamw() ? 1 : 0);
    movement.stochastic.resize(movement.whole.size(),
                               f.update == UpdateRule::stochastic || is_stochastic(f.weights));
  }
  return movement;
}

std::vector<std::string> UpdateTrials::inner_cures(const Recipe& recipe) const {
  const std::optional<OptimizerRule::Inner>& inner = options_.rule.inner;
  const auto is_narrow = [&](const Node* node) {
    return !holds(inner->format(recipe.at(node->path, node->reach)), bf16);
  };
  if (!inner || std::ranges::none_of(model_.all(), is_narrow)) return {""};
  return {"", inner->role + "=bf16", inner->role + "=fp32"};
}

UpdateTrials::Result UpdateTrials::run(const Recipe& recipe) const {
  const Movement found = simulate(recipe);
  // Each rule is judged alone, since Adam's long steps would hide what Muon's short ones lose.
  Result chosen = judge(found, 0);
  for (double* error : {&chosen.error, &chosen.stored_error}) {
    if (usual_error_ > 0)
      *error = std::sqrt(std::fdim(*error * *error, usual_error_ * usual_error_));
  }
  if (rules_.size() == 1) return chosen;
  const Result rest = judge(found, 1);
  const auto worse = [](double a, double b) { return std::isnan(a) || a > b ? a : b; };
  return {{worse(chosen.error, rest.error), tolerance, found.erased},
          worse(chosen.stored_error, rest.stored_error)};
}

UpdateTrials::Result UpdateTrials::judge(const Movement& found, size_t rule) const {
  Difference stored, lasting;
  // Noise averages out over a run, so of a stochastic error only the part along the truth lasts.
  double along = 0, noise = 0, noisy_truth = 0;
  for (size_t i = 0; i < truth_.size(); ++i) {
    if (found.rule[i] != rule) continue;
    const double truth = truth_[i], error = found.whole[i] - truth;
    stored += {(found.stored[i] - truth) * (found.stored[i] - truth), truth * truth};
    lasting += {found.stochastic[i] ? 0 : error * error, truth * truth};
    if (!found.stochastic[i]) continue;
    along += error * truth;
    noise += error * truth * error * truth;
    noisy_truth += truth * truth;
  }
  // Less what three standard deviations of the sample's own noise could explain.
  const double bias = std::abs(along) - 3 * std::sqrt(noise);
  if (noisy_truth > 0 && !(bias <= 0)) lasting.error += bias * bias / noisy_truth;
  return {{lasting.relative(), tolerance, found.erased}, stored.relative()};
}

}  // namespace guardbit::detail
