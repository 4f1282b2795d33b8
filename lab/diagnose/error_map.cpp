#include "lab/diagnose/error_map.h"

#include <algorithm>

#include "lab/telemetry/rerun.h"

namespace guardbit::detail {
namespace {

// The results that the two runs are compared on. The head's first has the loss scale in it.
std::vector<size_t> compared(const Event& event) {
  if (event.pass == Pass::forward) return {is_head(event) ? size_t{1} : 0};
  std::vector<size_t> present;
  for (size_t i = 0; i < event.results.size(); ++i) {
    if (event.results[i]) present.push_back(i);
  }
  return present;
}

// As it was before the recipe rounded it. A master is quicker to read, if it is wide enough.
Tensor unrounded(const Parameter& p, Device& device) {
  const bool has_master = p.trainable && holds(p.formats.weights, fp32);
  return (has_master ? p.master.to(fp64) : p.read(0, p.count(), fp64, device)).reshaped(p.shape);
}

// Token by token, so that one token with huge values cannot hide the damage to all the others.
double mean_square(const std::vector<Difference>& rows) {
  double sum = 0;
  for (const Difference& row : rows) sum += row.truth > 0 ? row.error / row.truth : 0;
  return sum / double(rows.size());
}

}  // namespace

bool is_within(std::string_view path, std::string_view module) {
  return module.empty() ||
         (path.starts_with(module) && (path.size() == module.size() || path[module.size()] == '.'));
}

void Trace::see(const Event& event, const MicroBatch& batch, int64_t head_size, double loss_scale) {
  if (is_view(event) || event.op.name == "cast") return;
  const bool forward = event.pass == Pass::forward;
  for (const size_t i : compared(event)) {
    sketches_[{event.call.seed.key, event.pass, i}] =
        Sketch(event.results[i], forward ? 1 : 1 / loss_scale);
    if (!forward) gradient = std::max(gradient, peak(event.results[i]) / loss_scale);
  }
  if (forward && event.op.name == "attention") {
    double& most = scores[std::string(event.scope)];
    most = std::max(most, largest_score(event.call, batch, head_size));
  }
  if (forward && is_head(event)) {
    logit = {std::max(logit.value, largest_logit(event.call)), std::string(event.scope)};
  }
}

const Sketch* Trace::find(const Event& event, size_t result) const {
  const auto found = sketches_.find({event.call.seed.key, event.pass, result});
  return found == sketches_.end() || event.op.name == "cast" ? nullptr : &found->second;
}

ErrorMap::ErrorMap(Transformer& model, const Trace& trace, double gradient_norm, double loss_scale)
    : model_(model), trace_(trace), gradient_norm_(gradient_norm), loss_scale_(loss_scale) {}

ErrorMap::Cell& ErrorMap::cell_of(const Event& event) {
  const auto [place, fresh] =
      places_.try_emplace({std::string(event.scope), event.op.name, event.pass}, cells_.size());
  if (fresh) cells_.push_back({std::string(event.scope), std::string(event.op.name), event.pass});
  return cells_[place->second];
}

Call ErrorMap::exact_call(const Event& event) {
  Call call = event.call;
  for (Tensor& input : call.inputs) {
    if (input && input.owner() != nullptr) input = unrounded(*input.owner(), input.device());
  }
  if (event.pass == Pass::backward && is_head(event)) call.outputs = std::move(head_outputs_);
  return widened({event.op, event.pass, event.scope, call, event.results}, fp64);
}

void ErrorMap::see(const Event& event) {
  if (is_view(event)) return;
  const bool forward = event.pass == Pass::forward, is_cast = event.op.name == "cast";
  if (forward && !is_cast) {
    std::vector<const Parameter*>& owners = owners_[event.call.seed.key];
    for (const Tensor& x : event.call.inputs) owners.push_back(x ? x.owner() : nullptr);
  }
  const Tensors exact = rerun(event, exact_call(event));
  if (forward && is_head(event)) head_outputs_ = exact;

  Cell& cell = cell_of(event);
  std::array<Difference, 2> added;
  for (const size_t i : compared(event)) {
    const Tensor& found = event.results[i];
    const Parameter* owner = forward || is_cast ? nullptr : owners_.at(event.call.seed.key)[i];
    if (forward) {
      const std::vector<Difference> rows = row_differences(found, exact[i]);
      for (const Difference& row : rows) added[0] += row;
      cell.harm += mean_square(rows);
    } else {
      added[owner != nullptr] += difference(found, exact[i]);
    }
    if (const Sketch* truth = trace_.find(event, i)) {
      cell.inherited[owner != nullptr] +=
          Sketch(exact[i], forward ? 1 : 1 / loss_scale_).from(*truth);
    }
    if (owner != nullptr) unreduced_[owner].add(Sketch(found, 1));
  }
  // An activation's gradient passes its error to all before it. A parameter's counts only as
  // itself.
  if (!forward && added[0].truth > 0) cell.harm += added[0].error / added[0].truth;
  const double whole = gradient_norm_ * loss_scale_;
  if (whole > 0) cell.harm += added[1].error / (whole * whole);
  ++cell.calls;
  cell.added[0] += added[0];
  cell.added[1] += added[1];
  if (forward && event.op.name == "linear") merge(cell.input, measure(event.call.inputs[0], fp64));
}

void ErrorMap::see_gradients() {
  for (const Parameter* p : model_.parameters()) {
    if (p->gradient) reduction_ += Sketch(p->gradient, 1).from(unreduced_[p]);
  }
}

std::vector<OpError> ErrorMap::errors(const std::optional<NonFinite>& first) const {
  std::vector<OpError> all;
  for (const Cell& cell : cells_) {
    const bool has_truth = cell.inherited[0].truth + cell.inherited[1].truth > 0;
    all.push_back({.module = cell.module,
                   .op = cell.op,
                   .pass = cell.pass == Pass::forward ? "forward" : "backward",
                   .added = cell.added_error(),
                   .inherited = has_truth ? std::max(cell.inherited[0].relative(),
                                                     cell.inherited[1].relative())
                                          : NAN});
  }
  if (first) {
    std::erase_if(all, [&](const OpError& e) {
      return e.module == first->module && e.op == first->op && e.pass == first->pass;
    });
    all.push_back({first->module, first->op, first->pass, -1, "", INFINITY, NAN});
  }
  const std::vector<Module*> blocks = model_.blocks();
  for (OpError& e : all) {
    e.column = e.module;
    for (size_t layer = 0; layer < blocks.size(); ++layer) {
      if (!is_within(e.module, blocks[layer]->path())) continue;
      e.layer = int(layer);
      e.column.erase(0, blocks[layer]->path().size() + 1);
    }
    // These are all that their modules do, so the module's name says it.
    const bool is_layer = e.op == "linear" || e.op == "embedding" || e.op.ends_with("_norm");
    if (!is_layer) e.column += (e.column.empty() ? "" : ".") + e.op;
  }
  return all;
}

}  // namespace guardbit::detail
