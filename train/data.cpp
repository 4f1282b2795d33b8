#include "train/data.h"

#include <algorithm>
#include <deque>
#include <functional>

#include "engine/error.h"
#include "models/unicode.h"
#include "train/rows.h"
#include "train/token_store.h"

namespace guardbit {
namespace detail {

struct DatasetState {
  std::function<Example(int64_t)> example;
  int64_t size = 0;
  int64_t longest = 0;
  int64_t tokens = 0;
  int32_t largest_id = 0;
  bool is_text = false;
  std::vector<std::string> notes;
};

}  // namespace detail

namespace {

using detail::Conversation;
using detail::DatasetState;
using detail::Turn;

template <class Ids>
DatasetState windows_of(Ids ids, const fs::path& path, int64_t seq_len) {
  const int64_t inputs = ids.size() - 1;
  if (inputs < 1) {
    refuse("{} gives {} tokens. It takes two to predict one from the other: add text.",
           path.string(), ids.size());
  }
  const int64_t length = std::min(seq_len, inputs);
  DatasetState state{.size = (inputs + length - 1) / length,
                     .longest = length,
                     .tokens = inputs,
                     .largest_id = ids.largest(),
                     .is_text = true};
  state.example = [ids = std::move(ids), inputs, length](int64_t index) {
    Example window;
    for (int64_t at = index * length; at < std::min(inputs, (index + 1) * length); ++at) {
      window.inputs.push_back(ids[at]);
      window.targets.push_back(ids[at + 1]);
    }
    return window;
  };
  return state;
}

// Rows are kept as text, and tokenized again when asked for. That takes microseconds, while their
// ids, with a template around each row, can take several times the file's size.
class RowStore {
 public:
  void reserve(size_t bytes) { bytes_.reserve(bytes); }

  void push_back(const Conversation& row) {
    for (const Turn& turn : row) {
      bytes_ += turn.text;
      bytes_ += static_cast<char>(first_mark + static_cast<uint8_t>(turn.role));
    }
    bounds_.push_back(bytes_.size());
  }

  Conversation operator[](int64_t index) const {
    Conversation row;
    for (size_t start = bounds_[index], at = start; at < bounds_[index + 1]; ++at) {
      const auto byte = static_cast<uint8_t>(bytes_[at]);
      if (byte < first_mark) continue;
      row.push_back({Turn::Role(byte - first_mark), bytes_.substr(start, at - start)});
      start = at + 1;
    }
    return row;
  }

 private:
  // A turn ends in a byte that gives its role, from those that UTF-8 never uses.
  static constexpr uint8_t first_mark = 0xF8;

  std::string bytes_;
  std::deque<size_t> bounds_{0};
};

// Of the row's first `seq_len` tokens, those up to the last one that counts.
Example shift(const detail::RowTokens& row, int64_t seq_len) {
  int64_t length = std::min<int64_t>(std::ssize(row.ids), seq_len);
  while (length > 0 && !row.counts[length - 1]) --length;
  Example example;
  for (int64_t at = 1; at < length; ++at) {
    example.inputs.push_back(row.ids[at - 1]);
    example.targets.push_back(row.counts[at] ? row.ids[at] : -1);
  }
  return example;
}

bool has_text(const Conversation& row, Turn::Role role) {
  return std::any_of(row.begin(), row.end(), [&](const Turn& turn) {
    return turn.role == role && !detail::trim_front(turn.text).empty();
  });
}

// The rows that met one fate.
struct Tally {
  int64_t count = 0;
  int64_t first_line = 0;

  void add(int64_t line) {
    if (count++ == 0) first_line = line;
  }
};

class RowCollector {
 public:
  RowCollector(detail::ChatTemplate layout, const fs::path& path, int64_t seq_len, size_t bytes)
      : layout_(std::move(layout)), where_(path.string()), seq_len_(seq_len), bytes_(bytes) {}

  void add(const Conversation& row, int64_t line) {
    if (rows_++ == 0) store_.reserve(bytes_);
    const bool has_answer = has_text(row, Turn::Role::assistant);
    const detail::RowTokens tokens =
        has_answer || has_text(row, Turn::Role::text) ? encode(row, line) : detail::RowTokens();
    const Example example = shift(tokens, seq_len_);
    const bool is_cut = std::ssize(tokens.ids) > seq_len_;
    longest_row_ = std::max<int64_t>(longest_row_, std::ssize(tokens.ids));
    if (example.inputs.empty()) {
      (is_cut ? crowded_out_ : unanswered_).add(line);
      return;
    }
    if (is_cut) cut_.add(line);
    if (has_answer && !has_text(row, Turn::Role::user)) unasked_.add(line);
    store_.push_back(row);
    ++state_.size;
    state_.tokens += std::ssize(example.inputs);
    state_.longest = std::max<int64_t>(state_.longest, std::ssize(example.inputs));
    state_.largest_id = std::max({state_.largest_id, example.targets.back(),
                                  *std::max_element(example.inputs.begin(), example.inputs.end())});
  }

  DatasetState finish(std::vector<std::string> notes) && {
    if (state_.size == 0 && crowded_out_.count > 0) {
      refuse(
          "{}: no row has any of its answer within --seq-len {}. The longest row has {} tokens: "
          "raise --seq-len.",
          where_, seq_len_, longest_row_);
    }
    if (state_.size == 0) {
      refuse("{} has {} to train on. Add rows that have an answer or a text.", where_,
             rows_ == 0 ? "no rows" : "nothing in its rows");
    }
    const auto report = [&](const Tally& tally, std::string_view verb, std::string_view why) {
      if (tally.count == 0) return;
      notes.push_back(fmt::format("{}: {} {} of {} rows (the first on line {}) {}.", where_, verb,
                                  tally.count, rows_, tally.first_line, why));
    };
    const std::string limit =
        fmt::format("--seq-len {}; the longest row has {} tokens", seq_len_, longest_row_);
    report(unanswered_, "dropped", "with no answer or text");
    report(crowded_out_, "dropped", "whose prompt leaves no room for the answer in " + limit);
    report(cut_, "cut", "to " + limit);
    report(unasked_, "kept", "with an empty instruction or prompt");
    if (!layout_.answer_end()) {
      notes.emplace_back("The tokenizer names no end token, so the model will not learn to stop.");
    }
    state_.notes = std::move(notes);
    state_.example = [store = std::move(store_), layout = layout_, seq_len = seq_len_](int64_t i) {
      return shift(layout.encode(store[i]), seq_len);
    };
    return std::move(state_);
  }

 private:
  detail::RowTokens encode(const Conversation& row, int64_t line) const {
    try {
      return layout_.encode(row);
    } catch (const InputError& error) {
      refuse("{}, line {}: {}", where_, line, error.what());
    }
  }

  detail::ChatTemplate layout_;
  std::string where_;
  int64_t seq_len_;
  size_t bytes_;
  RowStore store_;
  DatasetState state_;
  int64_t rows_ = 0;
  int64_t longest_row_ = 0;
  Tally unanswered_, crowded_out_, cut_, unasked_;
};

detail::PackedIds tokenize(std::string_view text, const Tokenizer& tokenizer,
                           const fs::path& path) {
  detail::PackedIds ids(tokenizer.size());
  try {
    tokenizer.encode(text, [&](std::span<const int32_t> more) {
      for (const int32_t id : more) ids.push_back(id);
    });
  } catch (const InputError& error) {
    refuse("{}: {}", path.string(), error.what());
  }
  return ids;
}

DatasetState read_examples(const fs::path& path, const Tokenizer& tokenizer,
                           const DataOptions& options) {
  if (options.seq_len < 1) refuse("--seq-len is {}. It must be at least 1.", options.seq_len);
  detail::ChatTemplate layout(tokenizer, options.template_name);
  if (detail::extension_of(path) == ".bin") {
    return windows_of(detail::MappedIds(path), path, options.seq_len);
  }

  const std::string text = read_text(path, options.encoding);
  if (detail::trim_front(text).empty()) refuse("{} is empty. Add text or rows.", path.string());
  // UTF-16 without a BOM, and many binary files, pass as UTF-8.
  if (const size_t nul = text.find('\0'); nul != text.npos) {
    refuse(
        "{} has a NUL byte at offset {}. If the file is UTF-16, pass --encoding utf-16le or "
        "utf-16be; if it holds token ids, name it .bin; else remove the byte.",
        path.string(), nul);
  }
  RowCollector rows(std::move(layout), path, options.seq_len, text.size());
  std::vector<std::string> notes;
  if (detail::for_each_row(text, path, notes,
                           [&](const Conversation& row, int64_t line) { rows.add(row, line); })) {
    return std::move(rows).finish(std::move(notes));
  }
  DatasetState windows = windows_of(tokenize(text, tokenizer, path), path, options.seq_len);
  windows.notes = std::move(notes);
  return windows;
}

}  // namespace

Dataset Dataset::load(const fs::path& path, const Tokenizer& tokenizer,
                      const DataOptions& options) {
  return Dataset(std::make_shared<const State>(read_examples(path, tokenizer, options)));
}

Example Dataset::operator[](int64_t index) const {
  if (index < 0 || index >= size()) refuse("there is no example {} among {}.", index, size());
  return state_->example(index);
}

int64_t Dataset::size() const { return state_->size; }
int64_t Dataset::longest() const { return state_->longest; }
int64_t Dataset::tokens() const { return state_->tokens; }
int32_t Dataset::largest_id() const { return state_->largest_id; }
bool Dataset::is_text() const { return state_->is_text; }
const std::vector<std::string>& Dataset::notes() const { return state_->notes; }

}  // namespace guardbit
