#pragma once

// One row of a data file, whatever its layout there.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace guardbit {

/// One part of a chat.
struct Turn {
  enum class Role : uint8_t {
    system,
    user,
    input,      ///< Alpaca's, which follows its `user` turn.
    reasoning,  ///< The thinking that leads to the next turn.
    answer,
    uncounted_answer,  ///< The model sees it, and is not trained on it.
  };

  Role role;
  std::string text;

  bool is_answer() const { return role == Role::answer || role == Role::uncounted_answer; }
};

using Conversation = std::vector<Turn>;

struct RowTokens {
  std::vector<int32_t> ids;
  /// For each id, whether predicting it counts in the loss.
  std::vector<bool> counts;
};

struct Row {
  enum class Kind {
    chat,      ///< `turns`
    document,  ///< `text`
    labelled,  ///< `tokens`, as they are
    ids,       ///< `tokens`, of a document: all count
  };

  Kind kind = Kind::chat;
  Conversation turns;
  std::string text;
  RowTokens tokens;
  /// Of `tokens`: where an answer is to be generated from, if not from the last that counts.
  std::optional<int64_t> prompt_length;

  /// The first thing in the row that only the model's Jinja template can lay out, such as a tool.
  std::string needs_jinja;
  /// JSON objects with the other fields that such a template may read: the row's own, and those of
  /// its messages by turn.
  std::string other_fields;
  std::map<size_t, std::string> other_turn_fields;
};

}  // namespace guardbit
