// A transformer and its text, as a workload.

#include "engine/error.h"
#include "engine/parallel.h"
#include "models/compressed/activations.h"
#include "train/data/columns.h"
#include "train/data/read_text.h"
#include "train/language/end_token.h"
#include "train/language/evaluate.h"
#include "train/language/export.h"
#include "train/language/open.h"
#include "train/language/token_batch.h"

namespace guardbit {
namespace {

// What the tape keeps of one token.
double block_bytes(const Block& block, const Recipe& recipe, int64_t tp) {
  int64_t inside = 0;
  for (const auto& [module, width] : block.saved.inside) {
    inside += width * element_bytes(recipe.at(module->path()).compute);
  }
  return double(block.saved.on_stream * element_bytes(recipe.at(block.path()).residual) +
                ceil_div(inside, tp));
}

Activations activations(const Assembly& a, const Recipe& recipe, const Settings& s, double tokens,
                        bool training) {
  const ModelConfig& c = a.spec.config;
  double saved = 0, largest_block = 0;
  for (const Module* block : a.model->blocks()) {
    const Formats f = recipe.at(block->path());
    // A GPU also keeps the results of the two norms and of the activation.
    const int64_t cheap = training && s.device != "cpu" ? 2 * c.width + c.mlp_width / s.tp : 0;
    const double kept = tokens * (block_bytes(dynamic_cast<const Block&>(*block), recipe, s.tp) +
                                  double(cheap * element_bytes(f.compute)));
    const double input = tokens * double(c.width * element_bytes(f.residual));
    if (training) saved += s.recompute ? input : kept;
    // Backward holds the activation's result and three gradients, each as wide as the MLP, and four
    // tensors as wide as the stream. Inference holds only one block's own tensors.
    const double passing =
        tokens * double((4 * ceil_div(c.mlp_width, s.tp) + 4 * c.width) * element_bytes(f.compute));
    largest_block = std::max(largest_block, training ? passing + (s.recompute ? kept : 0) : kept);
  }

  const Linear& head = a.model->head();
  const Formats f = recipe.at(head.path());
  const bool on_cpu = s.device == "cpu";
  const double chunk = std::min(tokens, s.has_cpu_bits() ? 256.0 : 4096.0) * double(c.vocabulary);
  const int64_t per_logit =
      element_bytes(f.logits) + (training && f.compute != f.logits ? element_bytes(f.compute) : 0);
  const auto wide_gradient = [&](const Parameter& p) {
    return training && p.trainable ? double(p.count() * element_bytes(f.wide())) : 0;
  };
  // The head's gradient is made with the logits, and exists twice for a moment. A tied one waits
  // for the embedding's, and their sum is a third. Where there is nothing to add to, the last one
  // made becomes the step's gradient.
  const double of_head = wide_gradient(*head.weight), waiting = head.is_tied() ? of_head : 0;
  const double of_embedding = wide_gradient(*a.model->embedding().weight);
  const double kept = s.fsdp == 1 && s.batch <= *s.micro_batch ? 1 : 0;
  Activations found{saved, largest_block + waiting * (1 - kept),
                    std::max(chunk * double(per_logit), of_head) + of_head * (1 - kept),
                    2 * waiting + of_embedding * (1 - kept)};
  // On the CPU, gradient shards settle in the space of the first copy, which then cannot be reused.
  if (on_cpu && s.fsdp > 1) found.in_first_stage += waiting;
  // A GPU's exact kernels keep attention's scores, and read a wide copy of each weight.
  if (!on_cpu && s.exact) {
    const auto wide = double(element_bytes(f.wide()));
    found.in_block += 2 * wide * std::min(0x1p26, tokens * tokens * double(c.heads) / double(s.tp));
    found.in_last_stage += wide * double(head.weight->count());
  }
  // A real tokenizer's tables take about 400 bytes a token.
  if (on_cpu && !a.spec.folder.empty()) found.overhead = 400 * double(c.vocabulary);
  return found;
}

// A branch on other data is new training, which owes nothing to how the old rows were read.
void forget_old_data(Settings& s, std::span<const std::string> given) {
  const auto is_given = [&](const char* flag) {
    return std::count(given.begin(), given.end(), flag) > 0;
  };
  if (s.layout_version == 1 && !is_given("seq-len")) s.fits_rows = true;
  s.layout_version = Settings().layout_version;
  s.split_seed.reset();
}

void note_end_tokens(RunInfo& info, const DataFacts& facts) {
  info.has_chats = facts.has_chats;
  info.end_tokens.assign(facts.answer_ends.begin(), facts.answer_ends.end());
  for (const int32_t id : facts.text_ends) {
    if (!facts.answer_ends.contains(id)) info.end_tokens.push_back(id);
  }
}

void add_data(Workload& w, const Transformer& model, const Data& data, int64_t pass_tokens) {
  w.examples = data.train.size();
  w.mean_length = double(data.train.tokens()) / double(w.examples);
  w.micro_batch = [&model, rows = data.train](std::span<const int64_t> examples) {
    TokenBatch batch;
    for (const int64_t example : examples) batch.add(rows[example]);
    return batch.on(model);
  };
  w.notes = data.notes;
  w.cut_rows = data.cut_rows;
  w.dropped_rows = data.dropped_rows;
  if (!data.held_out) return;
  const Dataset& rows = *data.held_out;
  w.held_out_in_training = rows.rows_also_in(data.train);
  w.save_held_out = [rows](const fs::path& file) { rows.save(file); };
  w.held_out_loss = [&model, rows, pass_tokens](const Recipe& recipe, Shards& shards) {
    const int64_t at_once = std::max<int64_t>(1, pass_tokens / rows.longest());
    return evaluate({model, recipe, &shards}, rows, {at_once}).loss;
  };
}

}  // namespace

Workload workload_of(const Assembly& assembly, const Settings& s, int64_t longest_row) {
  const auto a = std::make_shared<const Assembly>(assembly);
  const ModelConfig& config = a->spec.config;
  Workload w{.model = a->model,
             .sharding = sharding_plan(*a->model),
             .blocks = a->model->blocks(),
             .longest = longest_row,
             .export_weights = [a](const auto&... where) { return export_trained(*a, where...); },
             .activations = [a](auto&&... pass) { return activations(*a, pass...); },
             .stored_format = [a](const Parameter& p) { return stored_format(a->spec, p); },
             .trained_under = a->provenance ? a->provenance->precision : "",
             .chance_loss = std::log(double(config.vocabulary)),
             .export_overhead = 150.0 * a->tokenizer.size(),
             .inputs = a->inputs};
  // Here and not in `assemble`, so that a command that only reads the weights needs no recipe.
  if (const auto& checkpoint = a->spec.compression;
      checkpoint && !checkpoint->activations.empty()) {
    detail::require_activations(s.precision, *checkpoint, *a->model);
    w.warnings.push_back(fmt::format(
        "The checkpoint quantises activations too, and the recipe is {}.", s.precision));
  }
  if (*s.seq_len > config.positions) {
    w.warnings.push_back(
        fmt::format("--seq-len {} is past the {} positions that this model was made for.",
                    *s.seq_len, config.positions));
  }
  return w;
}

int64_t default_micro_batch(const Settings& s, int64_t longest_row) {
  return std::max<int64_t>(1, (s.has_cpu_bits() ? 1024 : 16384) / longest_row);
}

void choose_defaults(Settings& s, const Assembly& a, int64_t longest_row) {
  if (!s.micro_batch) s.micro_batch = default_micro_batch(s, longest_row);
  if (!s.lr && a.is_pretrained) s.lr = a.lora ? 3e-4 : 2e-5;
  if (!s.lr) s.lr = a.spec.config.width <= 256 ? 3e-3 : 6e-4;
  check(s);
}

Workload open_language_model(const Opening& opening) {
  RunInfo& info = opening.info;
  const RunInfo* origin = opening.origin;
  Settings& s = info.settings;
  if (origin != nullptr && origin->has_own_model()) {
    refuse(
        "that run trained {}, a model of your own. Give it and its data again, from Python or C++.",
        s.model);
  }
  if (s.held_out_examples > 0) refuse("`held_out_examples` is for a workload of your own.");
  if (s.data.empty()) refuse("--data is needed: a text file, or rows in JSON, JSONL, CSV or TSV.");
  // The data comes first, so that a mistyped path does not wait for a download.
  info.inputs["data"] = hash_files(s.data);
  if (!s.eval_data.empty()) info.inputs["eval_data"] = hash_files(s.eval_data);
  opening.check_inputs();
  const bool has_new_data = origin != nullptr && differs(info.inputs, origin->inputs, "data");
  if (has_new_data) forget_old_data(s, opening.given);

  const Assembly a = assemble(s, Fetch::all, Purpose::training,
                              origin != nullptr ? std::optional(origin->base_seed) : std::nullopt);
  for (const auto& [key, files] : a.files) info.inputs[key] = hash_files(files);
  info.inputs["tokenizer"] = a.tokenizer.hash();
  opening.check_inputs();

  const Data data = load_data(a, s);
  choose_defaults(s, a, data.train.longest());
  if (origin == nullptr || has_new_data || s.template_name != origin->settings.template_name) {
    for (const int32_t id : data.train.facts().answer_ends) require_learnable_end(a, id);
  }
  note_end_tokens(info, data.train.facts());
  info.base_seed = a.base_seed;
  // No more than a step's micro-batch, which is what the plan makes room for.
  info.pass_tokens = std::min(s.batch, *s.micro_batch) * data.train.longest();
  Workload workload = workload_of(a, s, data.train.longest());
  add_data(workload, *a.model, data, info.pass_tokens);
  return workload;
}

void check_reading(const Settings& s) {
  check_template_name(s.template_name);
  check_encoding(s.encoding);
  const detail::Columns columns(s.columns);
}

}  // namespace guardbit
