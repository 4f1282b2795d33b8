#include "train/language/assemble.h"

#include <fmt/ranges.h>

#include "engine/error.h"
#include "engine/text.h"
#include "models/compressed/activations.h"
#include "train/language/open_model.h"

namespace guardbit {
namespace {

void require_same_lora(const Settings& s, const LoraOptions& found) {
  const bool differs =
      (s.lora_rank != 0 && s.lora_rank != found.rank) ||
      s.lora_alpha.value_or(found.alpha) != found.alpha ||
      (s.lora_dropout != 0 && s.lora_dropout != found.dropout) ||
      (s.lora_targets != Settings().lora_targets && s.lora_targets != found.targets) ||
      (!s.modules_to_save.empty() && s.modules_to_save != found.modules_to_save);
  if (!differs) return;
  refuse(
      "{} has LoRA settings of its own (rank {}, alpha {}, dropout {}), and the flags differ. Drop "
      "the LoRA flags, or --adapter.",
      s.adapter, found.rank, found.alpha, found.dropout);
}

std::optional<LoraOptions> add_new_adapter(Transformer& model, Settings& s) {
  if (s.lora_rank == 0) {
    if (s.lora_alpha || s.lora_dropout != 0 || !s.modules_to_save.empty() ||
        s.lora_targets != Settings().lora_targets) {
      refuse(
          "LoRA flags were given without --lora-rank, which would train every weight. Add "
          "--lora-rank 8, or drop them.");
    }
    return std::nullopt;
  }
  if (!s.lora_alpha) s.lora_alpha = 2.0 * double(s.lora_rank);
  LoraOptions options{s.lora_rank, *s.lora_alpha, s.lora_dropout, s.lora_targets,
                      s.modules_to_save};
  add_lora(model, options, Seed{uint64_t(s.seed)}.with("lora"));
  return options;
}

// What the settings leave open is done as the model or its adapter was trained.
void recall(Settings& s, const Provenance& trained, Purpose purpose) {
  if (s.template_name.empty()) s.template_name = trained.template_name;
  if (s.template_name == trained.template_name && s.template_date.empty()) {
    s.template_date = trained.template_date;
  }
  // An adapter fits its base only as that was rounded. A whole model may go on under any recipe.
  if (s.precision.empty() && (purpose == Purpose::inference || !s.adapter.empty())) {
    s.precision = trained.precision;
  }
  if (purpose == Purpose::inference && !s.seq_len && trained.seq_len) {
    s.seq_len = trained.seq_len;
    s.fits_rows = trained.fits_rows;
  }
}

void choose_length(Settings& s, const ModelConfig& config) {
  if (!s.seq_len) {
    s.seq_len = std::min<int64_t>(s.model == "tiny" ? 128 : 512, config.positions);
    s.fits_rows = true;
  }
  if (*s.seq_len > config.position_limit().value_or(*s.seq_len)) {
    refuse("--seq-len is {}, but {} has only {} positions. Use --seq-len {}.", *s.seq_len, s.model,
           config.positions, config.positions);
  }
}

std::string how_to_prepare(const Settings& s, const std::vector<fs::path>& files) {
  std::string command = "python -m guardbit.prepare --model " + shell_word(s.model);
  const auto add = [&](std::string_view flag, const std::string& value) {
    if (!value.empty()) command += fmt::format(" --{} {}", flag, shell_word(value));
  };
  add("adapter", s.adapter);
  add("tokenizer", s.tokenizer);
  for (const fs::path& file : files) add("data", file);
  add("data", files.empty() ? "FILE" : "");
  add("columns", fmt::to_string(fmt::join(s.columns, ",")));
  add("encoding", s.encoding == Settings().encoding ? "" : s.encoding);
  return fmt::format("Lay the rows out with `{} --out rows.jsonl`, and give that file instead.",
                     command);
}

DataOptions reading_for(const Settings& s, const ModelConfig& config,
                        const std::optional<Provenance>& trained, Purpose purpose) {
  const bool recalls = trained && purpose == Purpose::inference;
  const bool keeps_old_prompts =
      recalls && trained->layout_version == 1 && s.template_name == trained->template_name;
  return {.encoding = s.encoding,
          .columns = s.columns.empty() && recalls ? trained->columns : s.columns,
          .columns_must_match = !s.columns.empty(),
          .layout = {s.template_name, s.template_date, s.layout_version == 1 || keeps_old_prompts,
                     how_to_prepare(s, s.data)},
          .seq_len = *s.seq_len,
          .row_limit = s.fits_rows ? std::min<int64_t>(config.positions, 1 << 24) : 0,
          .vocabulary = config.vocabulary,
          .as_version_1 = s.layout_version == 1};
}

}  // namespace

Assembly assemble(Settings& s, Fetch what, Purpose purpose, std::optional<int64_t> base_seed) {
  Assembly a = detail::open_model(s, what, base_seed);
  if (a.lora) {
    require_same_lora(s, *a.lora);
  } else {
    a.lora = add_new_adapter(*a.model, s);
  }

  if (a.provenance) recall(s, *a.provenance, purpose);
  if (s.precision.empty()) s.precision = Recipe().text();
  if (a.spec.compression) {
    s.precision = detail::with_activations(s.precision, *a.spec.compression, *a.model);
  }
  choose_length(s, a.spec.config);
  a.reading = reading_for(s, a.spec.config, a.provenance, purpose);
  return a;
}

void freeze(Module& model) {
  for (Parameter* parameter : model.parameters()) parameter->trainable = false;
}

Data load_data(const Assembly& a, Settings& s) {
  const auto tally = [](Data& data, const DataFacts& facts) {
    data.notes.insert(data.notes.end(), facts.notes.begin(), facts.notes.end());
    data.cut_rows += facts.cut_rows;
    data.dropped_rows += facts.dropped_rows;
  };
  Data data{Dataset::load(s.data, a.tokenizer, a.reading)};
  const DataFacts& facts = data.train.facts();
  tally(data, facts);
  DataOptions for_held_out = a.reading;
  if (facts.has_chats && !facts.layout.name.empty()) {
    s.template_name = for_held_out.layout.name = facts.layout.name;
    s.template_date = for_held_out.layout.date = facts.layout.date;
  }
  if (s.eval_split > 0) {
    if (!s.split_seed) s.split_seed = s.seed;
    std::tie(data.train, data.held_out) =
        data.train.split(s.eval_split, Seed{uint64_t(*s.split_seed)}.with("split"));
  } else if (!s.eval_data.empty()) {
    for_held_out.columns_must_match = false;
    for_held_out.layout.how_to_prepare = how_to_prepare(s, s.eval_data);
    data.held_out = Dataset::load(s.eval_data, a.tokenizer, for_held_out);
    tally(data, data.held_out->facts());
  }
  // With documents, the length is also that of their windows, which a long answer must not move.
  if (s.fits_rows && !facts.has_documents &&
      !(data.held_out && data.held_out->facts().has_documents)) {
    s.seq_len = std::max(
        {*s.seq_len, data.train.longest() + 1, data.held_out ? data.held_out->longest() + 1 : 0});
  }
  return data;
}

}  // namespace guardbit
