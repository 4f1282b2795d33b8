#pragma once

// Rows as questions to ask a model, and as input for its Jinja template.

#include <functional>
#include <optional>

#include "io/json.h"
#include "train/data/dataset.h"

namespace guardbit {

struct Question {
  /// The ids that training would have before the row's last answer.
  std::vector<int32_t> prompt;
  /// That answer, if the row has one.
  std::optional<std::string> answer;
};

/// One for each row. A row may lack an answer, and a document is a text to continue. No prompt is
/// cut: one past `options.row_limit` is an InputError. `system` opens each chat that has no
/// system turn.
std::vector<Question> read_questions(std::span<const fs::path> files, const Tokenizer& tokenizer,
                                     const DataOptions& options,
                                     const std::optional<std::string>& system,
                                     std::vector<std::string>& notes);

/// Whether two answers are the same, but for their thinking and the spaces around them.
bool is_exact_match(std::string_view answer, std::string_view expected);

/// Visits each row as `input_ids`, with `labels` unless all count. A chat that is for the model's
/// own template comes as `messages` instead, with the `place` that it has in its file. Returns the
/// number of rows.
int64_t for_each_plain_row(std::span<const fs::path> files, const Tokenizer& tokenizer,
                           const DataOptions& options, std::vector<std::string>& notes,
                           const std::function<void(const Json&)>& visit);

}  // namespace guardbit
