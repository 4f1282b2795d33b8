#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "engine/random.h"
#include "io/files.h"
#include "models/tokenizer/tokenizer.h"
#include "train/data/chat_template.h"

namespace guardbit {
namespace detail {
struct DatasetState;
}

struct DataOptions {
  std::string encoding = "utf-8";
  /// Entries of `--columns`, and whether it is an error that no row has a field which they name.
  std::vector<std::string> columns;
  bool columns_must_match = true;
  TemplateChoice layout;
  /// The most inputs in a window of a document.
  int64_t seq_len = 0;
  /// The most tokens in any other row; a longer one is an InputError. If this is 0, such rows are
  /// cut to `seq_len` tokens.
  int64_t row_limit = 0;
  /// Ids are below this.
  int64_t vocabulary = int64_t{1} << 24;
  /// As runs of format version 1 read rows, and cut their documents.
  bool as_version_1 = false;
};

/// Two lists of one length, at least 1. `targets[i]` is the token after `inputs[i]`, or -1 where it
/// does not count in the loss. At least one target counts.
struct Example {
  std::vector<int32_t> inputs;
  std::vector<int32_t> targets;
};

/// What loading found out about the files as a whole.
struct DataFacts {
  /// Whether some example is a window of a longer text.
  bool has_documents = false;
  /// Whether the rows are questions and answers, and if so the template that they are in.
  bool has_chats = false;
  TemplateChoice layout;
  /// The tokens that end answers, and those that end documents.
  std::set<int32_t> answer_ends, text_ends;
  int32_t largest_id = 0;
  int64_t cut_rows = 0, dropped_rows = 0;
  /// What the user should hear, such as how many rows were cut or dropped. One sentence each.
  std::vector<std::string> notes;
};

/// The tokenized examples of some files, in their order. A cheap handle.
class Dataset {
 public:
  /// Reads text, rows in JSON, JSONL, CSV or TSV, or a `.bin` of 16-bit token ids. A bad row, or a
  /// file that gives no example, is an InputError with the file, the place and the fix.
  static Dataset load(std::span<const fs::path> files, const Tokenizer& tokenizer,
                      const DataOptions& options);

  int64_t size() const { return size_; }
  Example operator[](int64_t index) const;

  /// The most inputs that one example has.
  int64_t longest() const { return longest_; }
  /// The inputs of all examples.
  int64_t tokens() const { return tokens_; }
  const DataFacts& facts() const;

  /// The examples to train on, and those of this share of the rows, which the seed chooses. The
  /// windows of a file of text count as rows.
  std::pair<Dataset, Dataset> split(double share, Seed seed) const;
  /// How many of these rows `other` has too, token for token. Windows of a text are left out.
  int64_t rows_also_in(const Dataset& other) const;
  /// Writes JSONL that loads as these examples: each row as its file has it, or a window's ids.
  void save(const fs::path& path) const;

 private:
  using State = detail::DatasetState;
  using Selection = std::shared_ptr<const std::vector<int64_t>>;
  Dataset(std::shared_ptr<const State> state, Selection selection);

  std::shared_ptr<const State> state_;
  /// The places of its examples among all those of the files. Null for all.
  Selection selection_;
  int64_t size_ = 0, longest_ = 0, tokens_ = 0;
};

/// An example as text, with ⟦ and ⟧ around what counts in the loss. Without a tokenizer, as ids.
std::string shown(const Example& example, const Tokenizer& tokenizer);

}  // namespace guardbit
