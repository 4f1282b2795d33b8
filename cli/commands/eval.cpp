// The command eval.

#include <charconv>
#include <chrono>
#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/parallel.h"
#include "train/language/evaluate.h"

namespace guardbit::cli {
namespace {

bool is_logprob(std::string_view line) {
  double value = 0;
  return !line.empty() && std::from_chars(line.begin(), line.end(), value).ptr == line.end() &&
         !(value > 0);
}

// Tokenizers may differ in their templates and end tokens, which change no id's meaning.
void require_same_tokens(const Assembly& subject, const Assembly& reference) {
  constexpr std::string_view fix = "Name a model with the same tokenizer and vocabulary.";
  const int64_t ours = subject.spec.config.vocabulary, theirs = reference.spec.config.vocabulary;
  if (ours != theirs) {
    refuse("--reference-model {} has a vocabulary of {}, and {} has one of {}. {}",
           reference.spec.name, theirs, subject.spec.name, ours, fix);
  }
  if (subject.tokenizer.is_missing() || reference.tokenizer.is_missing()) return;
  for (int32_t id = 0; id < ours; ++id) {
    if (subject.tokenizer.decode({&id, 1}) == reference.tokenizer.decode({&id, 1})) continue;
    refuse("--reference-model {} has another token than {} for the id {}. {}", reference.spec.name,
           subject.spec.name, id, fix);
  }
}

// The model of --reference-model, which may be an adapter, in the place of the subject's.
Settings with_reference_model(const Options& o, Settings s) {
  s.model = s.adapter = s.model_commit = s.adapter_commit = "";
  if (!o.has("tokenizer")) s.tokenizer = s.tokenizer_commit = "";
  (holds_adapter(o.reference_model) ? s.adapter : s.model) = o.reference_model;
  s.precision = o.has("reference") ? o.reference : "fp32";
  return s;
}

}  // namespace

int eval_command(Options& o) {
  require(o, "data", "a text file, or rows in JSON, JSONL, CSV or TSV");
  Settings& s = o.settings;
  std::optional<Recipe> reference_recipe =
      o.has("reference") ? std::optional(Recipe(o.reference)) : std::nullopt;
  check(s);
  const std::optional<Worker> worker = join_or_launch(o, s);
  if (!worker) return 0;
  if (s.threads) set_thread_count(int(*s.threads));
  if (worker->mesh.leads()) show_rows(o, s, Purpose::inference);
  Assembly assembly = assemble(s, Fetch::all);
  const Recipe recipe(s.precision);
  const Data loaded = load_data(assembly, s);
  const Dataset& data = loaded.train;
  for (const std::string& note : loaded.notes) say(note);
  // A scale for a whole tensor depends on the rows beside each other, so a run's are grouped alike.
  if (!s.micro_batch && assembly.provenance && assembly.provenance->pass_tokens > 0) {
    s.micro_batch = std::max<int64_t>(1, assembly.provenance->pass_tokens / data.longest());
  }
  if (!s.micro_batch) s.micro_batch = default_micro_batch(s, data.longest());
  s.batch = std::min(o.has("batch") ? s.batch : data.size(), *s.micro_batch);

  const bool has_other_model = o.has("reference-model");
  Settings reference_settings = has_other_model ? with_reference_model(o, s) : s;
  std::optional<Assembly> reference;
  if (has_other_model || reference_recipe) reference = assemble(reference_settings, Fetch::all);
  if (has_other_model) {
    require_same_tokens(assembly, *reference);
    reference_recipe.emplace(reference_settings.precision);
    // So that --logprobs cannot replace one of its files either.
    std::ranges::copy(reference->inputs, std::back_inserter(assembly.inputs));
  }
  std::optional<ResultFile> logprobs;
  if (o.has("logprobs") && worker->mesh.leads()) {
    logprobs.emplace(o.logprobs, o, assembly, is_logprob);
    // A line has about 20 characters. Only text is sure to have a line for each token.
    if (!data.facts().has_chats) require_room(o.logprobs, 20 * double(data.tokens()));
  }

  const std::unique_ptr<Shards> shards =
      load_for_inference(assembly, recipe, s, data.longest(), *worker);
  EvalOptions options{.micro_batch = s.batch};
  std::unique_ptr<Shards> reference_shards;
  if (reference) {
    reference_shards = load_for_inference(*reference, *reference_recipe, reference_settings,
                                          data.longest(), *worker);
    options.reference.emplace(
        Runnable{*reference->model, *reference_recipe, reference_shards.get()});
  }
  options.on_batch = [&](int64_t done, std::span<const double> losses) {
    show_status(fmt::format("{} of {} rows", done, data.size()));
    if (!logprobs) return;
    std::string lines;
    for (const double loss : losses) lines += fmt::format("{}\n", -loss);
    logprobs->write(lines);
  };
  const auto start = std::chrono::steady_clock::now();
  const Evaluation result = evaluate({*assembly.model, recipe, shards.get()}, data, options);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (!worker->mesh.leads()) return 0;
  if (logprobs) logprobs->commit();
  clear_status();

  if (o.json) {
    Json json{
        {"loss", result.loss}, {"perplexity", math::exp(result.loss)}, {"tokens", result.tokens}};
    if (result.kl) json["kl"] = *result.kl;
    json.update({{"cut_rows", loaded.cut_rows},
                 {"dropped_rows", loaded.dropped_rows},
                 {"seconds", time.count()},
                 {"tokens_per_second", double(data.tokens()) / time.count()},
                 {"peak_memory_bytes", worker->device->peak_memory()}});
    print_json(json);
  } else {
    fmt::print("loss        {:.6f}\nperplexity  {:.4f}\ntokens      {}\n", result.loss,
               math::exp(result.loss), result.tokens);
    if (result.kl) {
      fmt::print("KL          {:.4g} from {}\n", *result.kl,
                 has_other_model ? o.reference_model : o.reference);
    }
  }
  if (!std::isfinite(result.loss)) {
    throw Diverged(
        fmt::format("the loss is not finite under \"{}\". Try a wider recipe.", s.precision));
  }
  return 0;
}

}  // namespace guardbit::cli
