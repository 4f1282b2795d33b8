#include "train/data/chat_template.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <array>

#include "engine/error.h"
#include "engine/text.h"
#include "io/hash.h"
#include "io/unicode.h"

namespace guardbit {

// The text around the turns, which several templates share.
struct Markers {
  std::string_view start;
  std::string_view before_system, after_system;
  std::string_view before_user, before_input, after_user;
  std::string_view before_answer;
  // Where this is empty or is not one token, the tokenizer's end token stands in.
  std::string_view end_token;
  std::string_view after_end_token;
};

namespace {

constexpr std::string_view alpaca_preamble =
    "Below is an instruction that describes a task. "
    "Write a response that appropriately completes the request.";
constexpr std::string_view alpaca_preamble_with_input =
    "Below is an instruction that describes a task, paired with an input that provides further "
    "context. Write a response that appropriately completes the request.";

constexpr Markers alpaca{.after_system = "\n\n",
                         .before_user = "### Instruction:\n",
                         .before_input = "\n\n### Input:\n",
                         .after_user = "\n\n",
                         .before_answer = "### Response:\n",
                         .after_end_token = "\n\n"};
constexpr Markers chatml{.before_system = "<|im_start|>system\n",
                         .after_system = "<|im_end|>\n",
                         .before_user = "<|im_start|>user\n",
                         .before_input = "\n\n",
                         .after_user = "<|im_end|>\n",
                         .before_answer = "<|im_start|>assistant\n",
                         .end_token = "<|im_end|>",
                         .after_end_token = "\n"};
constexpr Markers llama3{.start = "<|begin_of_text|>",
                         .before_system = "<|start_header_id|>system<|end_header_id|>\n\n",
                         .after_system = "<|eot_id|>",
                         .before_user = "<|start_header_id|>user<|end_header_id|>\n\n",
                         .before_input = "\n\n",
                         .after_user = "<|eot_id|>",
                         .before_answer = "<|start_header_id|>assistant<|end_header_id|>\n\n",
                         .end_token = "<|eot_id|>"};
constexpr Markers bare{.after_system = "\n\n", .before_input = "\n\n"};

constexpr std::string_view today = "today";

}  // namespace

struct ChatTemplate::Style {
  std::string_view name;
  const Markers* markers;
  /// The hashes of the published Jinja texts that lay chats out this way; see `hash_of`.
  std::string_view sources;
  /// The system turn of a chat that opens without one.
  std::optional<std::string_view> default_system;
  /// The day that the system turn opens with, if it gives one.
  std::string_view date;
  bool trims = false;
  bool thinks = false;
};

namespace {

using Style = ChatTemplate::Style;

// clang-format off
constexpr auto styles = std::to_array<Style>({
    {"alpaca",       &alpaca, "", alpaca_preamble},
    {"none",         &bare},
    {"chatml",       &chatml, "f0a6a8278439fdb056191e205a440263 a344e8c84fb0282dda206a9e46a4ac01 cc9ddd5a40bc1c0c8fb5d937b1e8f5d0"},
    {"smollm2",      &chatml, "98f63cc3d421d28f99ab995e9629dacd",
                     "You are a helpful AI assistant named SmolLM, trained by Hugging Face"},
    {"qwen2",        &chatml, "e580c2da83415028d5d943bd0bd9082f 0fe61c920a9d3925c31e98db8c19d1d3",
                     "You are a helpful assistant."},
    {"qwen2.5",      &chatml, "e392aa06018503fd2469c9508f79506e 5fdb9fce4071098def2b96adf9b87224",
                     "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."},
    {"qwen3",        &chatml, "0fab82ce8f4d5175c9e0155c80737cf2 4457e3d12b367a860283f874ff58d644", {}, "", false, true},
    {"llama3",       &llama3, "09facc0e4aa943189799ad6e2dea0594 8f20b9eda669ce10b97891b7adc1beb8", {}, "", true},
    {"llama3.1",     &llama3, "9ddcd6cd71f96dd76ca7779b7730196a", "", "26 Jul 2024", true},
    {"llama3.2",     &llama3, "573e1bcc8c56f178c3d57e38f5ff0756", "", today, true},
});
// clang-format on

// Of the text as Jinja reads it: with any line end as LF, and without the last.
std::string hash_of(std::string source) {
  for (size_t at = 0; (at = source.find("\r\n", at)) != source.npos;) source[at] = '\0';
  std::erase(source, '\0');
  if (source.ends_with('\n')) source.pop_back();
  Hash hash;
  hash.add(source);
  return hash.hex();
}

template <class Predicate>
const Style* find_style(const Predicate& is_wanted) {
  const auto found = std::find_if(styles.begin(), styles.end(), is_wanted);
  return found == styles.end() ? nullptr : &*found;
}

std::optional<int32_t> end_of_text(const Tokenizer& tokenizer) {
  // A tokenizer.json on its own does not say which token ends a text.
  for (const auto id :
       {tokenizer.eos(), tokenizer.find("<|endoftext|>"), tokenizer.find("<|end_of_text|>")}) {
    if (id) return id;
  }
  return std::nullopt;
}

// How many of `ids`, which encode the context and what follows it, lie wholly in the context. The
// context alone may end in other tokens, as when its last space joins the answer's first word.
size_t count_within(const Tokenizer& tokenizer, std::string_view context,
                    std::span<const int32_t> ids) {
  const std::vector<int32_t> alone = tokenizer.encode(context);
  size_t count =
      std::mismatch(alone.begin(), alone.end(), ids.begin(), ids.end()).first - alone.begin();
  // Lengths are those of decoded tokens, since normalising may have changed the text.
  auto left = std::ssize(tokenizer.decode(std::span(alone).subspan(count)));
  for (; count < ids.size(); ++count) {
    left -= std::ssize(tokenizer.decode(ids.subspan(count, 1)));
    if (left < 0) break;
  }
  return count;
}

// Jinja's trim is Python's, to which the four separator controls are spaces too.
std::string_view trim_as_python(std::string_view text) {
  const auto is_separator = [](char c) { return c >= '\x1c' && c <= '\x1f'; };
  for (size_t before = text.npos; before != text.size();) {
    before = text.size();
    text = detail::trim_both(text);
    if (!text.empty() && is_separator(text.front())) text.remove_prefix(1);
    if (!text.empty() && is_separator(text.back())) text.remove_suffix(1);
  }
  return text;
}

std::string_view without_leading_newlines(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of('\n')));
}

std::string_view after_last(std::string_view text, std::string_view mark) {
  const size_t at = text.rfind(mark);
  return at == text.npos ? text : text.substr(at + mark.size());
}

// Qwen3 shows thinking only after the last question. The last answer always has a block for it.
std::string with_thinking(const Conversation& turns, size_t at, size_t last_question) {
  std::string_view answer = turns[at].text, thinking;
  if (at > 0 && turns[at - 1].role == Turn::Role::reasoning) {
    thinking = turns[at - 1].text;
  } else if (const size_t end = answer.find("</think>"); end != answer.npos) {
    thinking = without_leading_newlines(after_last(answer.substr(0, end), "<think>"));
    answer = without_thinking(answer);
  }
  if (at <= last_question || (at + 1 < turns.size() && thinking.empty()))
    return std::string(answer);
  thinking = without_leading_newlines(thinking.substr(0, thinking.find_last_not_of('\n') + 1));
  return fmt::format("<think>\n{}\n</think>\n\n{}", thinking, without_leading_newlines(answer));
}

// The last user turn that is not a tool's response, or else the last turn.
size_t last_question_of(const Conversation& turns) {
  for (size_t at = turns.size(); at-- > 0;) {
    const std::string& text = turns[at].text;
    const bool is_response =
        text.starts_with("<tool_response>") && text.ends_with("</tool_response>");
    if (turns[at].role == Turn::Role::user && !is_response) return at;
  }
  return turns.size() - 1;
}

bool opens_with_marker(std::string_view text, const Markers& markers) {
  text = detail::trim_front(text);
  const auto marks = {markers.start, markers.before_system, markers.before_user,
                      markers.before_answer};
  return std::any_of(marks.begin(), marks.end(), [&](std::string_view mark) {
    return !mark.empty() && text.starts_with(mark);
  });
}

}  // namespace

void check_template_name(std::string_view name) {
  std::vector<std::string> names;
  for (const Style& style : styles) {
    if (name.empty() || name == style.name) return;
    names.emplace_back(style.name);
  }
  refuse("--template: there is no template \"{}\". {}", name, choices(name, names));
}

std::string_view without_thinking(std::string_view answer) {
  const std::string_view rest = after_last(answer, "</think>");
  return rest.size() == answer.size() ? answer : without_leading_newlines(rest);
}

ChatTemplate::ChatTemplate(Tokenizer tokenizer, TemplateChoice choice)
    : tokenizer_(std::move(tokenizer)),
      choice_(std::move(choice)),
      text_end_(end_of_text(tokenizer_)) {
  check_template_name(choice_.name);
  const bool has_own = !tokenizer_.chat_template().empty();
  const std::string hash = hash_of(tokenizer_.chat_template());
  const Style* own = find_style([&](const Style& s) { return s.sources.find(hash) != hash.npos; });
  const std::string_view name =
      !choice_.name.empty() || has_own ? std::string_view(choice_.name) : "alpaca";
  style_ = name.empty() ? own : find_style([&](const Style& s) { return s.name == name; });
  is_own_ = has_own && style_ == own;
  if (style_ == nullptr) return;

  choice_.name = style_->name;
  if (!choice_.date.empty() && style_->date.empty()) {
    refuse("--template-date is given, but the template {} tells no date. Drop it.", style_->name);
  }
  if (choice_.date.empty() && style_->date == today) {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    choice_.date = fmt::format("{:%d %b %Y}", *localtime_r(&now, &local));
  }
  if (!style_->markers->end_token.empty())
    answer_end_ = tokenizer_.find(style_->markers->end_token);
  if (!answer_end_) answer_end_ = text_end_;
}

bool ChatTemplate::shows_reasoning() const { return style_ != nullptr && style_->thinks; }

std::optional<std::string> ChatTemplate::found_in(std::string_view text) const {
  const auto is_there = [&](const Style& style) {
    const std::string_view header = style.markers->before_answer;
    return !header.empty() && text.find(header) != text.npos;
  };
  const Style* found = style_ != nullptr && is_there(*style_) ? style_ : find_style(is_there);
  return found == nullptr || style_ == nullptr ? std::nullopt
                                               : std::optional<std::string>(found->name);
}

// A prompt that already has its markers must not get them again.
std::optional<ChatTemplate::Exchange> ChatTemplate::as_laid_out(const Conversation& turns) const {
  const size_t first = turns.size() > 2 && turns[0].role == Turn::Role::system ? 1 : 0;
  if (choice_.as_version_1 || style_->markers == &bare || turns.size() != first + 2 ||
      turns[first].role != Turn::Role::user || !turns.back().is_answer()) {
    return {};
  }
  const std::string &prompt = turns[first].text, &answer = turns.back().text;
  const auto ends_in_header = [&](const Markers& markers) {
    constexpr std::string_view no_thinking = "<think>\n\n</think>\n\n";
    std::string_view text = prompt;
    if (text.ends_with(no_thinking)) text.remove_suffix(no_thinking.size());
    return text.ends_with(markers.before_answer);
  };
  if (first == 0 && ends_in_header(*style_->markers)) {
    return Exchange{prompt, answer, turns.back().role == Turn::Role::answer};
  }
  for (const Markers* markers : {style_->markers, &chatml, &llama3}) {
    const bool has_header = detail::trim_back(prompt).ends_with(trim(markers->before_answer));
    if (!has_header && !opens_with_marker(prompt, *markers) &&
        !opens_with_marker(answer, *markers)) {
      continue;
    }
    refuse(
        "the text already has a template's markers, but is not a prompt that ends as those of {} "
        "do, in {:?}. Remove the markers, or pass --template none to take the text as it is.",
        style_->name, style_->markers->before_answer);
  }
  return {};
}

// All that comes before the first turn that is not the system's.
std::string ChatTemplate::opening(const Conversation& turns) const {
  const Markers& markers = *style_->markers;
  std::string text(markers.start);
  if (!text.empty() && is_own_ && !choice_.as_version_1 && tokenizer_.bos()) {
    text = tokenizer_.decode(std::array{*tokenizer_.bos()});
  }
  std::optional<std::string_view> system = style_->default_system;
  if (&markers == &alpaca && turns.size() > 1 && turns[1].role == Turn::Role::input) {
    system = alpaca_preamble_with_input;
  }
  if (!turns.empty() && turns[0].role == Turn::Role::system) system = turns[0].text;
  if (!system) return text;
  text += markers.before_system;
  if (!style_->date.empty()) {
    text += fmt::format("Cutting Knowledge Date: December 2023\nToday Date: {}\n\n",
                        choice_.date.empty() ? style_->date : choice_.date);
  }
  const bool trims = style_->trims && !choice_.as_version_1;
  return text.append(trims ? trim_as_python(*system) : *system).append(markers.after_system);
}

std::vector<ChatTemplate::Exchange> ChatTemplate::lay_out(const Conversation& turns) const {
  if (style_ == nullptr) {
    refuse(
        "the model's chat template is not one that Guardbit knows, and another would show the "
        "model the wrong prompt. {} Or name a layout with --template.",
        choice_.how_to_prepare);
  }
  if (std::optional<Exchange> whole = as_laid_out(turns)) return {std::move(*whole)};
  const Markers& markers = *style_->markers;
  const auto shown = [&](std::string_view text) {
    return style_->trims && !choice_.as_version_1 ? trim_as_python(text) : text;
  };
  const size_t last_question = last_question_of(turns);
  std::vector<Exchange> exchanges;
  std::string context = opening(turns);
  for (size_t i = 0; i < turns.size(); ++i) {
    const Turn& turn = turns[i];
    if (turn.role == Turn::Role::system && i > 0) {
      context.append(markers.before_system).append(shown(turn.text)).append(markers.after_system);
    } else if (turn.role == Turn::Role::user) {
      std::string text = turn.text;
      if (i + 1 < turns.size() && turns[i + 1].role == Turn::Role::input) {
        text.append(markers.before_input).append(turns[i + 1].text);
      }
      context.append(markers.before_user).append(shown(text)).append(markers.after_user);
    } else if (turn.is_answer()) {
      exchanges.push_back(
          {std::move(context.append(markers.before_answer)),
           style_->thinks ? with_thinking(turns, i, last_question) : std::string(shown(turn.text)),
           turn.role == Turn::Role::answer});
      context = markers.after_end_token;
    }
  }
  return exchanges;
}

void ChatTemplate::add(const Exchange& exchange, std::optional<int32_t> end, RowTokens& row) const {
  // An end token parts a text's tokens, so a row can be tokenized an exchange at a time. Those on
  // either side are spelled out, since a tokenizer may treat the text beside them differently.
  const bool is_spelled = end && tokenizer_.is_special(*end) && !choice_.as_version_1;
  const std::string mark = is_spelled ? tokenizer_.decode(std::array{*end}) : "";
  const bool follows_mark = is_spelled && !row.ids.empty();
  const std::string context = (follows_mark ? mark : "") + exchange.context;
  std::string text = context + exchange.answer;
  // An answer may already spell out its end token.
  const bool has_end = is_spelled && detail::trim_back(exchange.answer).ends_with(mark);
  if (has_end) text.resize(detail::trim_back(text).size());
  std::vector<int32_t> ids = tokenizer_.encode(has_end ? text : text + mark);
  if (is_spelled && (ids.empty() || ids.back() != end)) ids = tokenizer_.encode(text);
  const size_t within = count_within(tokenizer_, context, ids);
  if (end && (within == ids.size() || ids.back() != end)) ids.push_back(*end);

  // A model's own template says for itself whether a chat opens with BOS.
  const bool is_exact = is_own_ && !exchange.context.empty() && !choice_.as_version_1 &&
                        style_->markers->start.empty();
  if (tokenizer_.starts_with_bos() && !is_exact && row.ids.empty() &&
      (ids.empty() || ids.front() != tokenizer_.bos())) {
    row = {{*tokenizer_.bos()}, {false}};
  }
  for (size_t i = follows_mark && ids.front() == end ? 1 : 0; i < ids.size(); ++i) {
    row.ids.push_back(ids[i]);
    row.counts.push_back(i >= within && exchange.counts);
  }
}

RowTokens ChatTemplate::encode(const Conversation& turns) const {
  RowTokens row;
  for (const Exchange& exchange : lay_out(turns)) add(exchange, answer_end_, row);
  return row;
}

RowTokens ChatTemplate::encode_document(std::string_view text) const {
  RowTokens row;
  add({"", std::string(text), true}, text_end_, row);
  return row;
}

std::vector<int32_t> ChatTemplate::prompt(Conversation turns) const {
  // How a template's last line end is split can depend on whether a word follows, as one does in
  // training. A bare prompt is tokenized as typed.
  const bool is_bare = style_ != nullptr && style_->markers == &bare;
  if (turns.empty() || !turns.back().is_answer())
    turns.push_back({Turn::Role::answer, is_bare ? "" : "A"});
  for (Turn& turn : turns) {
    if (turn.is_answer())
      turn.role = &turn == &turns.back() ? Turn::Role::answer : Turn::Role::uncounted_answer;
  }
  RowTokens row = encode(turns);
  row.ids.resize(std::find(row.counts.begin(), row.counts.end(), true) - row.counts.begin());
  if (row.ids.empty()) {
    const auto start = tokenizer_.bos() ? tokenizer_.bos() : text_end_;
    if (!start) refuse("the prompt is empty and the tokenizer has no start token. Give a prompt.");
    row.ids.push_back(*start);
  }
  return std::move(row.ids);
}

}  // namespace guardbit
