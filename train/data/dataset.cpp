#include "train/data/dataset.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "engine/error.h"
#include "io/hash.h"
#include "io/unicode.h"
#include "train/data/examples.h"

namespace guardbit {
namespace detail {

struct DatasetState {
  std::vector<FileExamples> files;
  /// The examples before each file, and then all of them.
  std::vector<int64_t> starts{0};
  DataOptions options;
  DataFacts facts;

  /// The file that has an example, and the example's index there.
  std::pair<const FileExamples&, int64_t> locate(int64_t place) const {
    const auto file = std::upper_bound(starts.begin(), starts.end(), place) - starts.begin() - 1;
    return {files[file], place - starts[file]};
  }
};

}  // namespace detail

Dataset::Dataset(std::shared_ptr<const State> state, Selection selection)
    : state_(std::move(state)),
      selection_(std::move(selection)),
      size_(selection_ ? std::ssize(*selection_) : state_->starts.back()) {
  for (int64_t i = 0; i < size_; ++i) {
    const auto [file, index] = state_->locate(selection_ ? (*selection_)[i] : i);
    tokens_ += file.length(index);
    longest_ = std::max(longest_, file.length(index));
  }
}

Dataset Dataset::load(std::span<const fs::path> files, const Tokenizer& tokenizer,
                      const DataOptions& options) {
  State state{.options = options};
  detail::FileReader reader(tokenizer, options);
  for (const fs::path& path : files) {
    state.files.push_back(reader.examples_of(path));
    state.starts.push_back(state.starts.back() + state.files.back().size);
    if (const int32_t id = reader.largest_id(); id >= options.vocabulary) {
      refuse(
          "{} has the token id {}, but the model knows only {} tokens. Give the --tokenizer or "
          "--model that the file was made for.",
          path.string(), id, options.vocabulary);
    }
  }
  state.facts = std::move(reader).finish();
  return {std::make_shared<const State>(std::move(state)), nullptr};
}

Example Dataset::operator[](int64_t index) const {
  if (index < 0 || index >= size()) refuse("there is no example {} among {}.", index, size());
  const auto [file, own] = state_->locate(selection_ ? (*selection_)[index] : index);
  return file.example(own);
}

const DataFacts& Dataset::facts() const { return state_->facts; }

std::pair<Dataset, Dataset> Dataset::split(double share, Seed seed) const {
  const auto place_of = [&](int64_t i) { return selection_ ? (*selection_)[i] : i; };
  // The windows of one document stay together, or its start would give its end away.
  const auto opens_row = [&](int64_t i) {
    const auto [file, index] = state_->locate(place_of(i));
    return !file.row || index == 0 || file.row(index) != file.row(index - 1);
  };
  int64_t rows = 0;
  for (int64_t i = 0; i < size_; ++i) rows += opens_row(i);
  int64_t wanted = std::max<int64_t>(1, std::llround(share * double(rows)));
  if (wanted >= rows) {
    refuse("--eval-split {} of {} row{} leaves none to train on. Add rows, or lower the share.",
           share, rows, rows == 1 ? "" : "s");
  }

  // Each row is taken with the chance that fills the share exactly: Knuth's selection sampling.
  std::vector<int64_t> trained, held_out;
  bool is_held_out = false;
  for (int64_t i = 0; i < size_; ++i) {
    if (opens_row(i)) {
      is_held_out = int64_t(seed.bits(rows) % rows) < wanted;
      wanted -= is_held_out;
      --rows;
    }
    (is_held_out ? held_out : trained).push_back(place_of(i));
  }
  const auto subset = [&](std::vector<int64_t>& places) {
    return Dataset(state_, std::make_shared<const std::vector<int64_t>>(std::move(places)));
  };
  return {subset(trained), subset(held_out)};
}

int64_t Dataset::rows_also_in(const Dataset& other) const {
  // Calls `visit` with a hash of each row. The windows of a document follow each other.
  const auto for_each_row = [](const Dataset& data, const auto& visit) {
    Hash hash;
    for (int64_t i = 0; i < data.size_; ++i) {
      const auto [file, index] = data.state_->locate(data.selection_ ? (*data.selection_)[i] : i);
      if (!file.row) continue;
      Example example = file.example(index);
      example.inputs.push_back(example.targets.back());
      hash.add({reinterpret_cast<const char*>(example.inputs.data()), 4 * example.inputs.size()});
      const bool ends_row = index + 1 == file.size || file.row(index + 1) != file.row(index);
      if (ends_row) visit(std::exchange(hash, {}).hex());
    }
  };
  std::unordered_map<std::string, int64_t> copies;
  for_each_row(*this, [&](const std::string& hash) { ++copies[hash]; });
  int64_t shared = 0;
  if (copies.empty()) return 0;
  for_each_row(other, [&](const std::string& hash) {
    if (const auto found = copies.extract(hash)) shared += found.mapped();
  });
  return shared;
}

void Dataset::save(const fs::path& path) const {
  OutputFile out(path);
  std::string lines;
  const auto write = [&](const std::string& line) {
    lines.append(line).append("\n");
    if (lines.size() > (1 << 20)) out.write(std::exchange(lines, {}));
  };
  const DataOptions& options = state_->options;
  const detail::ReadOptions reading{detail::Columns(options.columns)};
  const auto located = [&](int64_t i) { return state_->locate(selection_ ? (*selection_)[i] : i); };
  for (int64_t i = 0; i < size_;) {
    const detail::FileExamples& file = located(i).first;
    if (!file.row) {
      Example window = (*this)[i++];
      window.inputs.push_back(window.targets.back());
      write(fmt::format(R"({{"input_ids":[{}]}})", fmt::join(window.inputs, ",")));
      continue;
    }
    const auto is_in_file = [&] { return i < size_ && &located(i).first == &file; };
    int64_t row = 0;
    const detail::DataFile source(file.path, options.encoding, reading, "");
    source.for_each_row([&](const Json& fields, int64_t /*line*/) {
      const int64_t before = i;
      while (is_in_file() && file.row(located(i).second) == row) ++i;
      if (i > before) write(reading.columns.renamed(fields).dump());
      ++row;
    });
    if (is_in_file()) refuse("{} has changed while it was read. Try again.", file.path.string());
  }
  out.write(lines);
  out.commit();
}

std::string shown(const Example& example, const Tokenizer& tokenizer) {
  std::string text;
  bool is_open = false;
  for (size_t at = 0; at <= example.inputs.size(); ++at) {
    const bool counts = at > 0 && example.targets[at - 1] >= 0;
    if (std::exchange(is_open, counts) != counts) text += counts ? "⟦" : "⟧";
    const int32_t id = at < example.inputs.size() ? example.inputs[at] : example.targets.back();
    text += tokenizer.is_missing() ? fmt::format(" {}", id) : tokenizer.decode({&id, 1});
  }
  return detail::printable(text + "⟧");
}

}  // namespace guardbit
