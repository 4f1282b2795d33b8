// The command generate.

#include <nlohmann/json.hpp>
#include <valarray>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/context.h"
#include "engine/error.h"
#include "io/unicode.h"
#include "train/data/questions.h"

namespace guardbit::cli {
namespace {

void check_flags(const Options& o) {
  if (o.has("prompt") == o.has("data")) {
    refuse("give either --prompt, the text to answer or continue, or --data, rows to answer.");
  }
  for (const char* flag : {"out", "columns"}) {
    if (o.has(flag) && !o.has("data")) refuse("--{} goes with --data, not --prompt.", flag);
  }
  for (const char* flag : {"top-k", "top-p"}) {
    if (!o.has(flag) || o.has("temperature")) continue;
    refuse("--{} limits a draw, and without --temperature there is none. Add --temperature 1.",
           flag);
  }
}

// A model that was never taught a template is given a prompt as it is.
TemplateChoice template_for(const Assembly& a, const Options& o) {
  TemplateChoice choice = a.reading.layout;
  const bool knows_none =
      a.provenance ? a.provenance->continues_text : a.tokenizer.chat_template().empty();
  return o.has("prompt") && !o.has("template") && knows_none ? TemplateChoice{"none"} : choice;
}

std::vector<Question> questions_for(const Assembly& a, const ChatTemplate& layout,
                                    const Options& o) {
  const std::optional<std::string> system =
      o.has("system") ? std::optional(o.system) : std::nullopt;
  if (o.has("prompt")) {
    if (detail::find_bad_utf8(o.prompt) || detail::find_bad_utf8(o.system)) {
      refuse("the prompt is not UTF-8. Set the terminal to UTF-8, or put it in a file for --data.");
    }
    Conversation turns{{Turn::Role::user, o.prompt}};
    if (system) turns.insert(turns.begin(), {Turn::Role::system, *system});
    return {{layout.prompt(turns)}};
  }
  DataOptions options = a.reading;
  options.row_limit = a.spec.config.positions;
  std::vector<std::string> notes;
  std::vector<Question> questions =
      read_questions(o.settings.data, a.tokenizer, options, system, notes);
  for (const std::string& note : notes) say(note);
  return questions;
}

class Answerer {
 public:
  Answerer(const Assembly& a, const ChatTemplate& layout, const Options& o)
      : a_(a), layout_(layout), o_(o), is_chat_(layout.choice().name != "none") {
    sampling_for(0);  // A key that is refused should not wait for the weights.
  }

  // `on_text` sees the answer as it comes.
  Json answer(const Question& question, Seed seed,
              const std::function<void(std::string_view)>& on_text = {}) {
    Sampling sampling = sampling_for(std::ssize(question.prompt));
    sampling.seed = seed;
    std::string text;
    bool is_first = true;
    const Generation result = generate(*a_.model, question.prompt, sampling, [&](int32_t id) {
      std::string piece = a_.tokenizer.decode({&id, 1});
      const bool opens_answer = std::exchange(is_first, false) && is_chat_;
      if (opens_answer && a_.tokenizer.adds_space_in_front() && piece.starts_with(' '))
        piece.erase(0, 1);
      text += piece;
      if (on_text) on_text(piece);
    });
    prompts_ += {double(question.prompt.size()), result.prompt_seconds};
    decoding_ += {double(std::max<size_t>(result.ids.size(), 1) - 1), result.decoding_seconds};
    const bool finished = result.end == Generation::End::stop_token;
    if (result.end == Generation::End::position_limit) {
      say(fmt::format("Stopped at the last of the model's {} positions.",
                      a_.spec.config.positions));
    }
    return {{"text", text},
            {"ids", result.ids},
            {"logprobs", result.logprobs},
            {"finished", finished},
            {"cache_bytes", result.cache_bytes}};
  }

  // Of all the answers so far. JSON has null for the NaN of no decoded token.
  Json speed() const {
    return {{"seconds", prompts_[1] + decoding_[1]},
            {"prompt_tokens_per_second", prompts_[0] / prompts_[1]},
            {"tokens_per_second", decoding_[0] / decoding_[1]},
            {"peak_memory_bytes", a_.model->device().peak_memory()}};
  }

 private:
  Sampling sampling_for(int64_t prompt_tokens) const {
    Sampling sampling = a_.spec.generation.sampling(a_.spec.config, o_.temperature, prompt_tokens);
    sampling.max_tokens = o_.max_tokens.value_or(sampling.max_tokens);
    sampling.top_k = o_.top_k.value_or(sampling.top_k);
    sampling.top_p = o_.top_p.value_or(sampling.top_p);
    sampling.repetition_penalty = o_.repetition_penalty.value_or(sampling.repetition_penalty);
    sampling.tokenizer_size = a_.tokenizer.size();
    // The model's files say where its own template ends, but know nothing of another's end token.
    const bool is_foreign = a_.provenance || (is_chat_ && !layout_.is_own());
    const std::optional<int32_t> end =
        layout_.answer_end() ? layout_.answer_end() : layout_.text_end();
    if (end && (is_foreign || sampling.stop.empty())) sampling.stop.push_back(*end);
    return sampling;
  }

  const Assembly& a_;
  const ChatTemplate& layout_;
  const Options& o_;
  bool is_chat_;
  // Tokens and seconds.
  std::valarray<double> prompts_{0, 0}, decoding_{0, 0};
};

void answer_rows(Answerer& answerer, const std::vector<Question>& questions,
                 const Tokenizer& tokenizer, Seed seed, const Options& o,
                 std::optional<ResultFile>& file) {
  Json answers = Json::array();
  int64_t expected = 0, matched = 0, unfinished = 0;
  for (size_t i = 0; i < questions.size(); ++i) {
    show_status(fmt::format("{} of {} rows", i, questions.size()));
    const Question& question = questions[i];
    Json line{{"row", i + 1},
              {"prompt", tokenizer.decode(question.prompt)},
              {"prompt_ids", question.prompt}};
    line.update(answerer.answer(question, seed.with(i)));
    line["expected"] = line["exact_match"] = nullptr;
    unfinished += line["finished"] == false;
    if (question.answer) {
      const bool matches = is_exact_match(line["text"].get<std::string>(), *question.answer);
      line.update({{"expected", *question.answer}, {"exact_match", matches}});
      ++expected;
      matched += matches;
    }
    if (file) {
      file->write(line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
    } else if (o.json) {
      answers.push_back(std::move(line));
    } else {
      clear_status();
      print_json(line);
    }
  }
  if (file) file->commit();
  clear_status();

  if (o.json) {
    // JSON has null for the NaN of no expected answer.
    Json result{{"rows", questions.size()},
                {"exact_match", double(matched) / double(expected)},
                {"unfinished", unfinished}};
    result.update(answerer.speed());
    if (!file) result["answers"] = std::move(answers);
    return print_json(result);
  }
  std::string summary = fmt::format("rows         {}", questions.size());
  if (unfinished > 0)
    summary += fmt::format(", of which {} ran to the limit on tokens", unfinished);
  if (expected > 0) {
    summary += fmt::format("\nexact_match  {:.4f} ({} of {})", double(matched) / double(expected),
                           matched, expected);
  }
  file ? fmt::print("{}\nsaved        {}\n", summary, o.out.string()) : say(summary);
}

}  // namespace

int generate_command(Options& o) {
  check_flags(o);
  Settings& s = o.settings;
  Device& device = set_up(s);
  const Assembly a = assemble(s, Fetch::all);
  std::optional<ResultFile> file;
  if (o.has("out")) {
    file.emplace(o.out, o, a,
                 [](std::string_view line) { return line.starts_with(R"({"row":1,"prompt":)"); });
  }
  const Recipe recipe(s.precision);
  const ChatTemplate layout(a.tokenizer, template_for(a, o));
  const std::vector<Question> questions = questions_for(a, layout, o);
  int64_t longest = 0;
  for (int64_t i = 0; i < std::ssize(questions); ++i) {
    longest = std::max<int64_t>(longest, std::ssize(questions[i].prompt));
    if (i < o.show) show_row(o, i, detail::printable(a.tokenizer.decode(questions[i].prompt)));
  }
  // Answers are text, also to rows of ids.
  a.tokenizer.encode("");
  Answerer answerer(a, layout, o);
  if (const auto suggested = a.spec.generation.suggested_temperature();
      suggested && !o.has("temperature")) {
    say(fmt::format("Taking the likeliest tokens. The model suggests --temperature {}.",
                    *suggested));
  }
  s.micro_batch = 1;
  const auto shards = load_for_inference(a, recipe, s, longest, {.device = &device});

  const Context context(recipe);
  const Seed seed = Seed{uint64_t(s.seed)}.with("sampling");
  if (o.has("data")) {
    answer_rows(answerer, questions, a.tokenizer, seed, o, file);
    return 0;
  }
  Json result = answerer.answer(questions[0], seed, [&](std::string_view piece) {
    if (o.json) return;
    fmt::print("{}", piece);
    flush_results();
  });
  result.update(answerer.speed());
  o.json ? print_json(result) : fmt::print("\n");
  return 0;
}

}  // namespace guardbit::cli
