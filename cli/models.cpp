// What the commands that open a model share.

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/parallel.h"
#include "train/warnings.h"

namespace guardbit::cli {
namespace {

// Whether freezing a model that was trained in full leaves it the values that training read.
bool freezes_as_trained(Module& model, const Recipe& recipe) {
  resolve(model, recipe);
  const std::vector<Parameter*> all = model.parameters();
  return std::all_of(all.begin(), all.end(),
                     [](const Parameter* p) { return p->formats.frozen == p->formats.compute; });
}

}  // namespace

void require(const Options& o, std::string_view flag, std::string_view what) {
  if (!o.has(flag)) refuse("--{} is needed: {}.", flag, what);
}

Device& set_up(const Settings& s) {
  check(s);
  if (s.threads) set_thread_count(int(*s.threads));
  return open_device(s.device, s.exact);
}

// What was trained keeps the formats that it had in training, so that its loss here is the one that
// training reported.
std::unique_ptr<Shards> load_for_inference(const Assembly& a, const Recipe& recipe,
                                           const Settings& s, int64_t longest_row,
                                           const Worker& worker) {
  const bool is_own_recipe = a.provenance && a.provenance->precision == recipe.text();
  if (!a.lora && (!is_own_recipe || freezes_as_trained(*a.model, recipe))) freeze(*a.model);
  Plan plan = make_plan(workload_of(a, s, longest_row), recipe, s, Purpose::inference);
  require_fit(plan, s, *worker.device, worker.local_ranks);
  warn_of_idle_tensor_cores(plan.warnings, recipe, *worker.device);
  for (const std::string& warning : plan.warnings) say("Note: " + warning);
  return std::make_unique<Shards>(*a.model, sharding_plan(*a.model), recipe, *worker.device,
                                  worker.mesh);
}

void show_rows(const Options& o, Settings s, Purpose purpose) {
  if (o.show == 0) return;
  if (s.data.empty()) refuse("--show needs --data.");
  const Assembly assembly = assemble(s, Fetch::tokenizer, purpose);
  const Dataset data = load_data(assembly, s).train;
  for (int64_t i = 0; i < std::min(o.show, data.size()); ++i) {
    show_row(o, i, shown(data[i], assembly.tokenizer));
  }
}

void show_row(const Options& o, int64_t index, std::string_view text) {
  const std::string block = fmt::format("--- {} ---\n{}\n", index + 1, text);
  if (o.json) return say(block);
  std::fwrite((block + '\n').data(), 1, block.size() + 1, stdout);
  std::fflush(stdout);
}

}  // namespace guardbit::cli
