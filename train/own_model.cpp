#include "train/own_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "io/hash.h"
#include "io/safetensors.h"
#include "train/run/outputs.h"
#include "train/run/provenance.h"

namespace guardbit::detail {
namespace {

using Examples = std::vector<int64_t>;

void refuse_language_settings(const Settings& s) {
  const std::set<std::string_view> groups{"Model", "Data", "LoRA"};
  const std::set<std::string_view> obeyed{"model", "eval-split", "eval-every", "no-shuffle"};
  for (const Field<Settings>& field : differences(s, {})) {
    if (!groups.contains(field.group) || obeyed.contains(field.name)) continue;
    refuse("--{} is for the built-in models and their text, so a model of your own cannot obey it.",
           field.name);
  }
}

// Of the names and shapes of all parameters, and the values of the trained or the frozen ones.
std::string hash_of(Module& model, bool of_trained) {
  constexpr int64_t piece = 1 << 16;
  Hash hash;
  for (const Parameter* p : model.parameters()) {
    hash.add(fmt::format("{} {} {}\n", p->name, to_string(p->shape), p->trainable));
    for (int64_t at = 0; p->trainable == of_trained && at < p->count(); at += piece) {
      const Tensor values = p->read(at, std::min(p->count(), at + piece), fp64, cpu());
      hash.add({static_cast<const char*>(values.data()), size_t(values.bytes())});
    }
  }
  return hash.hex();
}

// `open` may have described the examples already. Their number counts in any case.
void add_count(std::string& description, int64_t examples) {
  Hash hash;
  hash.add(fmt::format("{} {}", examples, description));
  description = hash.hex();
}

void add_hashes(const Workload& w, const Opening& opening) {
  InputHashes& inputs = opening.info.inputs;
  const int64_t held_out = opening.info.settings.held_out_examples;
  inputs["module"] = hash_of(*w.model, false);
  if (!opening.has_checkpoint) {
    inputs["start"] = hash_of(*w.model, true);
  } else if (opening.origin != nullptr && opening.origin->inputs.contains("start")) {
    inputs["start"] = opening.origin->inputs.at("start");
  }
  add_count(inputs["data"], w.examples - held_out);
  if (held_out > 0) add_count(inputs["eval_data"], held_out);
}

// In the order of the batches, so that the sum is identical on any number of ranks.
double mean_loss(const std::vector<MicroBatch>& batches, const Recipe& recipe, Shards& shards) {
  std::vector<double> sums(batches.size());
  shards.forward(std::ssize(batches), [&](int64_t j) {
    const Context context(recipe, Seed{}.with(j));
    const std::vector<double> terms = batches[j].scalar_loss(1).per_token.to_vector<double>();
    sums[j] = std::accumulate(terms.begin(), terms.end(), 0.0);
  });
  const Group& ranks = shards.mesh().data;
  const std::vector<double> all = ranks.gather(sums);
  double total = 0, count = 0;
  for (size_t j = 0; j < batches.size(); ++j) {
    total += all[j % ranks.size() * batches.size() + j];
    count += double(batches[j].counted);
  }
  return total / count;
}

void hold_out(Workload& w, Settings& s) {
  const int64_t count = s.eval_split == 0
                            ? s.held_out_examples
                            : std::max<int64_t>(1, std::llround(s.eval_split * double(w.examples)));
  if (w.examples <= count) {
    refuse("the data has {} examples{}, and training needs at least one.", w.examples,
           count > 0 ? ", all of them held out" : "");
  }
  if (count == 0) return;
  if (s.eval_split > 0 && !s.split_seed) s.split_seed = s.seed;
  const Seed seed = Seed{uint64_t(s.split_seed.value_or(0))}.with("split");
  Examples kept = Order(w.examples, s.eval_split > 0, seed).take(0, w.examples);
  Examples held(kept.end() - count, kept.end());
  kept.resize(w.examples - count);
  for (Examples* part : {&kept, &held}) std::sort(part->begin(), part->end());

  w.held_out_loss = [all = Workload{.micro_batch = w.micro_batch}, held, rows = *s.micro_batch](
                        const Recipe& recipe, Shards& shards) {
    return mean_loss(all.micro_batches(held, rows), recipe, shards);
  };
  w.save_held_out = [held](const fs::path& file) {
    std::string lines;
    for (const int64_t example : held) lines += Json{{"example", example}}.dump() + '\n';
    write_file(file, lines);
  };
  w.examples -= count;
  w.micro_batch = [make = w.micro_batch, kept](std::span<const int64_t> places) {
    Examples examples;
    for (const int64_t place : places) examples.push_back(kept[place]);
    return make(examples);
  };
}

// Every parameter under its name, the frozen ones as they were given.
fs::path export_all(Module& model, const Shards& shards, const RunInfo& info, const fs::path& run,
                    bool is_finished) {
  const std::string& dtype = info.settings.dtype;
  std::vector<TensorEntry> entries;
  for (const Parameter* p : model.parameters()) {
    entries.push_back(
        {p->name, p->shape, dtype.empty() ? std::nullopt : std::optional(export_format(dtype)),
         [&shards, p] {
           return p->trainable ? shards.whole(*p, p->master) : p->source(0, p->count());
         }});
  }
  fs::path folder = run / "model";
  if (!shards.mesh().leads()) {
    for (const TensorEntry& entry : entries) entry.tensor();
    return folder;
  }
  OutputFolder draft(folder, export_folder);
  write_safetensors(draft.path() / "model.safetensors", entries);
  Provenance::write(draft.path(), {{"module", info.settings.model}, {"unfinished", !is_finished}});
  draft.commit();
  return folder;
}

}  // namespace

Workload open_own_model(const std::function<Workload(const Opening&)>& open,
                        const Opening& opening) {
  Settings& s = opening.info.settings;
  if (opening.origin != nullptr && !opening.origin->has_own_model()) {
    refuse("that run trained {}, and not a model of your own. Give no model.", s.model);
  }
  refuse_language_settings(s);
  if (s.model.empty()) s.model = "module";
  if (s.precision.empty()) s.precision = Recipe().text();
  if (!s.micro_batch) s.micro_batch = 1;
  if (!s.lr) s.lr = 1e-3;
  check(s);

  Workload w = open(opening);
  if (!w.model || !w.micro_batch) refuse("a workload needs a `model` and a `micro_batch`.");
  for (const Parameter* p : w.model->parameters()) {
    if (p->count() == 0) refuse("the parameter \"{}\" has no elements. Remove it.", p->name);
  }
  add_hashes(w, opening);
  hold_out(w, s);
  if (w.export_weights) return w;
  w.export_weights = [model = w.model](const auto&... where) {
    return export_all(*model, where...);
  };
  return w;
}

}  // namespace guardbit::detail
