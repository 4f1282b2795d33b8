#include "lab/diagnose/error_map.h"

#include <algorithm>

namespace guardbit::detail {
namespace {

// The results that the two runs are compared on. A loss's first has the loss scale in it.
std::vector<size_t> compared(const Event& event) {
  if (event.pass == Pass::forward) return {event.op.is_loss ? size_t{1} : 0};
  std::vector<size_t> present;
  for (size_t i = 0; i < event.results.size(); ++i) {
    if (event.results[i]) present.push_back(i);
  }
  return present;
}

// The parameter as it was before the recipe rounded it. An fp32 master has those values, and is
// quicker to read than the source.
Tensor unrounded(const Parameter& p, Device& device) {
  const bool has_master = p.trainable && holds(p.formats.weights, fp32);
  return (has_master ? p.master.to(fp64) : p.read(0, p.count(), fp64, device)).reshaped(p.shape);
}

// Token by token, so that one token with huge values cannot hide the damage to all the others.
double mean_square(const std::vector<Difference>& rows) {
  double sum = 0;
  for (const Difference& row : rows) sum += row.truth > 0 ? row.error / row.truth : 0;
  return rows.empty() ? 0 : sum / double(rows.size());
}

}  // namespace

void Trace::see_op(const Event& event) {
  const Op& op = event.op;
  if (op.kind == OpKind::view || op.kind == OpKind::cast || event.pass != Pass::forward) return;
  Traits& traits = ops_[std::string(event.scope)][std::string(op.name)];
  traits.output = op.output;
  traits.kind = op.kind;
  if (op.inner) traits.inner_role = op.inner->role;
  hides_logits |= op.is_loss && op.inner;
  for (const Parameter* p : event.call.owners) {
    if (p != nullptr && !traits.reads) traits.reads = p->module;
  }
  if (!first_to_round && op.output == Role::compute) first_to_round = event.scope;
}

void Trace::see_values(const Event& event, double loss_scale) {
  if (event.op.kind == OpKind::view || event.op.kind == OpKind::cast) return;
  const bool forward = event.pass == Pass::forward;
  for (const size_t i : compared(event)) {
    sketches_[{event.id(), event.pass, i}] = Sketch(event.results[i], forward ? 1 : 1 / loss_scale);
    // A single number stays in fp32, so its gradient sets no limit to the loss scale.
    if (!forward && event.results[i].count() > 1)
      largest_gradient = std::max(largest_gradient, peak(event.results[i]) / loss_scale);
  }
  if (!forward || !event.op.inner) return;
  double& most = ops_[std::string(event.scope)][std::string(event.op.name)].inner_peak;
  most = std::max(most, event.op.inner->peak(event.call));
}

void Trace::forget_values() {
  sketches_.clear();
  largest_gradient = 0;
  for (auto& [module, ops] : ops_) {
    for (auto& [name, traits] : ops) traits.inner_peak = 0;
  }
}

std::map<std::string, Trace::Traits> Trace::ops_in(const std::string& module) const {
  return ops_.contains(module) ? ops_.at(module) : std::map<std::string, Traits>();
}

const Sketch* Trace::find(const Event& event, size_t result) const {
  const auto found = sketches_.find({event.id(), event.pass, result});
  return found == sketches_.end() ? nullptr : &found->second;
}

void ErrorTable::add(std::string_view module, std::string_view op, Pass pass,
                     const std::vector<Result>& results, const Tensor& input,
                     std::string_view source) {
  const auto [place, fresh] =
      places_.try_emplace({std::string(module), std::string(op), pass}, cells_.size());
  if (fresh) cells_.push_back({std::string(module), std::string(op), pass, std::string(source)});
  Cell& cell = cells_[place->second];
  const bool forward = pass == Pass::forward;
  std::array<Difference, 2> added;
  for (const auto& [found, exact, truth, is_of_parameter] : results) {
    if (forward) {
      const std::vector<Difference> rows = row_differences(found, exact);
      for (const Difference& row : rows) added[0] += row;
      cell.harm += mean_square(rows);
    } else {
      added[is_of_parameter] += difference(found, exact);
    }
    if (truth != nullptr)
      cell.inherited[is_of_parameter] += Sketch(exact, forward ? 1 : 1 / loss_scale_).from(*truth);
  }
  // An error in an activation's gradient spreads to all earlier layers, so it counts in full. One
  // in a parameter's gradient counts by its share of the whole gradient.
  if (!forward && added[0].truth > 0) cell.harm += added[0].error / added[0].truth;
  const double whole = gradient_norm_ * loss_scale_;
  if (whole > 0) cell.harm += added[1].error / (whole * whole);
  ++cell.calls;
  cell.added[0] += added[0];
  cell.added[1] += added[1];
  if (input) merge(cell.input, measure(input, fp64));
}

std::vector<OpError> ErrorTable::errors(const std::optional<NonFinite>& first,
                                        const std::vector<std::string>& blocks) const {
  std::vector<OpError> all;
  for (const Cell& cell : cells_) {
    const bool has_truth = cell.inherited[0].truth + cell.inherited[1].truth > 0;
    all.push_back(
        {.module = cell.module,
         .op = cell.op,
         .pass = cell.pass == Pass::forward ? "forward" : "backward",
         .added = std::max(cell.added[0].relative(), cell.added[1].relative()),
         .inherited =
             has_truth ? std::max(cell.inherited[0].relative(), cell.inherited[1].relative()) : NAN,
         .weight = cell.harm / std::max(cell.calls, 1.0),
         .largest_input = cell.input.largest,
         .median_input = median_magnitude(cell.input),
         .source = cell.source});
  }
  if (first) {
    std::erase_if(all, [&](const OpError& e) {
      return e.module == first->module && e.op == first->op && e.pass == first->pass;
    });
    all.push_back({first->module, first->op, first->pass, -1, "", INFINITY, NAN, true});
  }
  for (OpError& e : all) {
    e.column = e.module;
    for (size_t layer = 0; layer < blocks.size(); ++layer) {
      if (!is_within(e.module, blocks[layer])) continue;
      e.layer = int(layer);
      e.column.erase(0, blocks[layer].size() + 1);
    }
  }
  return all;
}

Call ErrorMap::exact_call(const Event& event) {
  Call call = event.call;
  for (Tensor& input : call.inputs) {
    if (input && input.owner() != nullptr) input = unrounded(*input.owner(), input.device());
  }
  if (event.pass == Pass::backward && event.op.is_loss)
    call.outputs = std::move(loss_outputs_[event.id()]);
  return widened(event, call, fp64);
}

void ErrorMap::see(const Event& event) {
  if (event.op.kind == OpKind::view) return;
  const bool forward = event.pass == Pass::forward;
  const Tensors exact = rerun(event, exact_call(event));
  if (forward && event.op.is_loss) loss_outputs_[event.id()] = exact;

  std::vector<ErrorTable::Result> results;
  for (const size_t i : compared(event)) {
    const Parameter* owner = forward ? nullptr : event.call.owners[i];
    results.push_back({event.results[i], exact[i], trace_.find(event, i), owner != nullptr});
    if (owner != nullptr) unreduced_[owner].add(Sketch(event.results[i], 1));
  }
  const bool multiplies = forward && event.op.kind == OpKind::product && !event.op.is_loss;
  table_.add(event.scope, event.op.name, event.pass, results,
             multiplies ? event.call.inputs[0] : Tensor());
}

double ErrorMap::reduction_error(Module& model) {
  Difference all;
  for (const Parameter* p : model.parameters()) {
    if (p->gradient) all += Sketch(p->gradient, 1).from(unreduced_[p]);
  }
  return all.relative();
}

std::vector<OpError> ErrorMap::errors(const std::optional<NonFinite>& first,
                                      const std::vector<Module*>& blocks) const {
  std::vector<std::string> paths;
  paths.reserve(blocks.size());
  for (const Module* block : blocks) paths.push_back(block->path());
  std::vector<OpError> all = table_.errors(first, paths);
  for (OpError& e : all) {
    const Trace::Traits op = trace_.ops_in(e.module)[e.op];
    e.is_residual_sum = op.output == Role::residual && !op.reads;
    e.inner_role = op.inner_role;
    e.inner_peak = op.inner_peak;
    // An op that applies its module's weights is all that the module does, and needs no label.
    if (!op.reads || !op.inner_role.empty()) e.column += (e.column.empty() ? "" : ".") + e.op;
  }
  return all;
}

}  // namespace guardbit::detail
