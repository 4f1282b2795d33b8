#pragma once

// From one file to its examples.

#include <functional>

#include "train/data/dataset.h"
#include "train/data/rows.h"

namespace guardbit::detail {

struct FileExamples {
  fs::path path;
  int64_t size = 0;
  std::function<Example(int64_t)> example;
  /// An example's number of inputs.
  std::function<int64_t(int64_t)> length;
  /// The row that an example comes from, counted from 0. Empty for the windows of a text.
  std::function<int64_t(int64_t)> row;
};

/// Reads files one after another under the same options.
class FileReader {
 public:
  FileReader(const Tokenizer& tokenizer, DataOptions options, bool answers_are_optional = false);

  const ChatTemplate& layout() const { return layout_; }
  std::unique_ptr<DataFile> open(const fs::path& path) const;

  /// Visits each row with its first line. An InputError from `visit` gains the row's place.
  void for_each_row(const DataFile& file, const std::function<void(Row&, int64_t line)>& visit);
  /// Refuses a row that no template here can lay out.
  void require_plain(const Row& row) const;

  FileExamples examples_of(const fs::path& path);
  /// Among the examples so far.
  int32_t largest_id() const { return facts_.largest_id; }

  /// After the last file. Refuses a field of `--columns` that no row had.
  DataFacts finish() &&;

 private:
  class Collector;

  Tokenizer tokenizer_;
  DataOptions options_;
  ReadOptions reading_;
  ChatTemplate layout_;
  DataFacts facts_;
  std::set<std::string> sources_seen_;
};

}  // namespace guardbit::detail
