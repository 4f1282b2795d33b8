#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/files.h"
#include "models/tokenizer.h"

namespace guardbit {
namespace detail {
struct DatasetState;
}

struct DataOptions {
  std::string encoding = "utf-8";
  /// Empty leaves the choice to `choose_template`.
  std::string template_name;
  /// The most inputs in a window of text, and the most tokens kept of a row.
  int64_t seq_len = 0;
};

/// Two lists of one length, from 1 to `seq_len`. `targets[i]` is the token after `inputs[i]`, or -1
/// where it does not count in the loss. At least one target counts.
struct Example {
  std::vector<int32_t> inputs;
  std::vector<int32_t> targets;
};

/// The tokenized examples of one file, in the file's order. A cheap handle.
class Dataset {
 public:
  /// Reads text, rows in JSON, JSONL, CSV or TSV, or a `.bin` of 16-bit token ids. A bad row, or a
  /// file that gives no example, is an InputError with the file, the place and the fix.
  static Dataset load(const fs::path& path, const Tokenizer& tokenizer, const DataOptions& options);

  int64_t size() const;
  Example operator[](int64_t index) const;

  /// The most inputs that one example has.
  int64_t longest() const;
  /// The inputs of all examples.
  int64_t tokens() const;
  int32_t largest_id() const;
  /// Whether the examples are windows of one long text, not rows.
  bool is_text() const;
  /// What the user should hear, such as how many rows were cut or dropped. One sentence each.
  const std::vector<std::string>& notes() const;

 private:
  using State = detail::DatasetState;
  explicit Dataset(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// A file's text as UTF-8, without a BOM. Line ends stay as they are. `encoding` is a name that
/// iconv knows; bytes that do not fit it are an InputError with their offset.
std::string read_text(const fs::path& path, std::string_view encoding);

}  // namespace guardbit
