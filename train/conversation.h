#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/tokenizer.h"

namespace guardbit::detail {

/// One part of a row. `input` is Alpaca's, and follows its `user` turn. `text` stands alone.
struct Turn {
  enum class Role : uint8_t { system, user, input, assistant, text };

  Role role;
  std::string text;
};

using Conversation = std::vector<Turn>;

struct RowTokens {
  std::vector<int32_t> ids;
  /// For each id, whether predicting it counts in the loss.
  std::vector<bool> counts;
};

struct TemplateStyle;

/// Lays conversations out in one template, for one tokenizer.
class ChatTemplate {
 public:
  /// `name` is as for `choose_template`.
  ChatTemplate(Tokenizer tokenizer, std::string_view name);

  /// Turns after the last answer are left out.
  RowTokens encode(const Conversation& turns) const;

  /// The token that follows each answer.
  std::optional<int32_t> answer_end() const { return answer_end_; }

 private:
  void add_exchange(const std::string& context, const std::string& answer, RowTokens& row) const;

  Tokenizer tokenizer_;
  const TemplateStyle* style_;
  std::optional<int32_t> text_end_;
  std::optional<int32_t> answer_end_;
};

}  // namespace guardbit::detail
