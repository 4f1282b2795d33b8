#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/tokenizer/tokenizer.h"
#include "train/data/row.h"

namespace guardbit {

struct TemplateChoice {
  /// Empty for the model's own, or `alpaca` if it has none.
  std::string name;
  /// What a template that gives the day is to say, as "26 Jul 2024". Empty for today.
  std::string date;
  /// As in runs of format version 1: no message is trimmed, or searched for markers.
  bool as_version_1 = false;
  /// The sentence that tells the user how to get a Jinja template run.
  std::string how_to_prepare;
};

/// Refuses a name that is no template's, and lists those that are.
void check_template_name(std::string_view name);

/// Lays conversations out for one tokenizer, with the ids that transformers' `apply_chat_template`
/// gives. A model's own template is known by its exact text, and no other is guessed at.
class ChatTemplate {
 public:
  ChatTemplate(Tokenizer tokenizer, TemplateChoice choice);

  /// With the defaults filled in. The name is empty if the model's own template is not known, and
  /// then every conversation is refused.
  const TemplateChoice& choice() const { return choice_; }
  /// Whether this is the template that the tokenizer's files have, known or not.
  bool is_own() const { return is_own_; }
  bool shows_reasoning() const;

  /// Up to the end token of the last answer.
  RowTokens encode(const Conversation& turns) const;
  /// All of it counts, and an end token follows.
  RowTokens encode_document(std::string_view text) const;
  /// The ids that training has before the last answer, or would have before one that followed.
  std::vector<int32_t> prompt(Conversation turns) const;

  /// The token that follows each answer, and the one that follows a document.
  std::optional<int32_t> answer_end() const { return answer_end_; }
  std::optional<int32_t> text_end() const { return text_end_; }

  /// The template that a text is already laid out in, if it has an answer's header.
  std::optional<std::string> found_in(std::string_view text) const;

  struct Style;

 private:
  /// An answer, and the text between it and the one before.
  struct Exchange {
    std::string context, answer;
    bool counts;
  };

  std::vector<Exchange> lay_out(const Conversation& turns) const;
  std::optional<Exchange> as_laid_out(const Conversation& turns) const;
  std::string opening(const Conversation& turns) const;
  void add(const Exchange& exchange, std::optional<int32_t> end, RowTokens& row) const;

  Tokenizer tokenizer_;
  TemplateChoice choice_;
  const Style* style_ = nullptr;
  bool is_own_ = false;
  std::optional<int32_t> text_end_, answer_end_;
};

/// An answer without the thinking before it.
std::string_view without_thinking(std::string_view answer);

}  // namespace guardbit
