#include "lab/diagnose/subject.h"

#include <algorithm>

namespace guardbit::detail {

void Outcome::measure(const std::vector<Difference>& tensors) {
  Difference all;
  std::vector<double> each;
  for (const Difference& own : tensors) {
    all += own;
    if (own.truth > 0) each.push_back(own.relative());
  }
  std::ranges::sort(each);
  error = all.relative();
  typical_error = each.empty() ? 0 : each[each.size() / 2];
}

void Outcome::compare(const Tensors& found, const std::vector<Sketch>& truth,
                      bool keeps_deviation) {
  std::vector<Difference> each;
  for (size_t i = 0; i < found.size(); ++i) {
    Sketch own(found[i], 1 / loss_scale);
    own.add(truth.at(i), -1);
    each.push_back({own.squared_norm(), truth[i].squared_norm()});
    if (keeps_deviation) deviation.append(own);
  }
  measure(each);
}

Outcome settle(LossScaler scaler, const std::function<Outcome(double loss_scale)>& pass) {
  for (;;) {
    Outcome outcome = pass(scaler.scale);
    const std::optional<NonFinite>& bad = outcome.first_nonfinite;
    if (!bad || bad->pass == "forward" || !scaler.can_back_off()) return outcome;
    // Gradients are proportional to the scale, so scales that must overflow too are not run.
    double excess = bad->magnitude.value_or(0) / bad->limit;
    do {
      scaler.update(true);
      excess /= 2;
    } while (excess > 1.01 && scaler.can_back_off());
  }
}

int64_t Subject::plan_passes(double cost, std::optional<int64_t> asked, int64_t available) {
  constexpr double budget = 1.2e13, fewest = 12, most = 400;
  const auto affordable = int64_t(std::clamp(budget / cost, fewest, most));
  // A batch that repeats the rows of another would confirm nothing.
  const int64_t count =
      std::min(asked.value_or(affordable < 40 ? 3 : 4), std::max<int64_t>(1, available));
  affordable_passes = affordable * std::max<int64_t>(1, count / 2) + 2 * (count - 1);
  return count;
}

void Subject::begin_pass(const DiagnoseRequest& request) {
  ++passes;
  if (request.on_progress) request.on_progress(fmt::format("pass {}: {}", passes, purpose));
}

}  // namespace guardbit::detail
