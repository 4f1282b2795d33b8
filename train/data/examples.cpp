#include "train/data/examples.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <deque>

#include "engine/error.h"
#include "io/unicode.h"
#include "train/data/read_text.h"
#include "train/data/token_store.h"

namespace guardbit::detail {
namespace {

template <class Ids>
FileExamples windows_of(Ids ids, const fs::path& path, int64_t seq_len, DataFacts& facts) {
  const int64_t inputs = ids.size() - 1;
  if (inputs < 1) {
    refuse("{} gives {} tokens. It takes two to predict one from the other: add text.",
           path.string(), ids.size());
  }
  facts.has_documents = true;
  facts.largest_id = std::max(facts.largest_id, ids.largest());
  const auto length = [=](int64_t index) { return std::min(seq_len, inputs - index * seq_len); };
  const auto example = [ids = std::make_shared<Ids>(std::move(ids)), length,
                        seq_len](int64_t index) {
    const std::vector<int32_t> window = ids->read(index * seq_len, length(index) + 1);
    return Example{{window.begin(), window.end() - 1}, {window.begin() + 1, window.end()}};
  };
  return {path, (inputs + seq_len - 1) / seq_len, example, length};
}

bool has_text(const Conversation& chat, Turn::Role role) {
  return std::any_of(chat.begin(), chat.end(), [&](const Turn& turn) {
    return turn.role == role && !trim_front(turn.text).empty();
  });
}

// Of a row's first `most` tokens, those up to the last one that counts.
int64_t counted_length(const RowTokens& row, int64_t most) {
  int64_t length = std::min<int64_t>(std::ssize(row.ids), most);
  while (length > 0 && !row.counts[length - 1]) --length;
  return length;
}

}  // namespace

// Chats are kept as text, and tokenized again when asked for. That takes microseconds, while their
// ids, with a template around each row, can take several times the file's size.
class ChatStore {
 public:
  void reserve(size_t bytes) { bytes_.reserve(bytes); }

  // Returns where the chat starts.
  int64_t push_back(const Conversation& chat) {
    const auto start = std::ssize(bytes_);
    for (const Turn& turn : chat) {
      bytes_ += turn.text;
      bytes_ += static_cast<char>(first_mark + static_cast<uint8_t>(turn.role));
    }
    bytes_ += static_cast<char>(end_mark);
    return start;
  }

  Conversation read(size_t start) const {
    Conversation chat;
    for (size_t at = start; static_cast<uint8_t>(bytes_[at]) != end_mark; ++at) {
      const auto byte = static_cast<uint8_t>(bytes_[at]);
      if (byte < first_mark) continue;
      chat.push_back({Turn::Role(byte - first_mark), bytes_.substr(start, at - start)});
      start = at + 1;
    }
    return chat;
  }

 private:
  // A turn ends in a byte that gives its role, from those that UTF-8 never uses.
  static constexpr uint8_t first_mark = 0xF8, end_mark = 0xFF;

  std::string bytes_;
};

// The examples of a file of rows.
struct RowExamples {
  struct Entry {
    uint64_t start : 38, inputs : 25, is_chat : 1;
  };

  Example operator[](int64_t index) const {
    const Entry& entry = entries[index];
    RowTokens row = entry.is_chat ? layout.encode(chats.read(entry.start)) : RowTokens();
    if (!entry.is_chat) {
      for (const int32_t code : tokens.read(entry.start, entry.inputs + 1)) {
        row.ids.push_back(code / 2);
        row.counts.push_back(code % 2 == 1);
      }
    }
    Example example;
    for (size_t at = 1; at <= entry.inputs; ++at) {
      example.inputs.push_back(row.ids[at - 1]);
      example.targets.push_back(row.counts[at] ? row.ids[at] : -1);
    }
    return example;
  }

  ChatTemplate layout;
  // Twice the id, plus one if it counts.
  PackedIds tokens;
  ChatStore chats;
  std::deque<Entry> entries;
  std::deque<uint32_t> rows;
};

// The rows that met one fate.
struct RowCount {
  int64_t count = 0;
  int64_t first_line = 0;

  void add(int64_t line) {
    if (count++ == 0) first_line = line;
  }
};

class FileReader::Collector {
 public:
  Collector(FileReader& reader, const DataFile& file)
      : reader_(reader),
        options_(reader.options_),
        facts_(reader.facts_),
        layout_(reader.layout_),
        file_(file),
        kept_(std::make_shared<RowExamples>(layout_, PackedIds(int32_t(2 * options_.vocabulary)))) {
  }

  void add(Row& row, int64_t line) {
    ++rows_;
    line_ = line;
    reader_.require_plain(row);
    if (row.kind == Row::Kind::chat) return add_chat(row.turns);
    if (row.kind == Row::Kind::document && !trim_front(row.text).empty()) {
      row.tokens = layout_.encode_document(row.text);
      if (layout_.text_end()) facts_.text_ends.insert(*layout_.text_end());
      note_template_in(row.text);
    } else if (rows_ == 1) {
      note_template_in(reader_.tokenizer_.decode(row.tokens.ids));
    }
    const bool is_whole =
        row.kind == Row::Kind::ids && std::ssize(row.tokens.ids) <= options_.row_limit;
    if (row.kind == Row::Kind::labelled || is_whole || options_.as_version_1) {
      return add_tokens(row.tokens, row.kind == Row::Kind::labelled);
    }
    add_document(row.tokens);
  }

  FileExamples finish() && {
    const std::string& where = file_.where();
    if (kept_->entries.empty() && crowded_out_.count > 0) {
      refuse(
          "{}: no row has any of its answer within --seq-len {}. The longest row has {} tokens: "
          "raise --seq-len.",
          where, options_.seq_len, longest_row_);
    }
    if (kept_->entries.empty()) {
      refuse("{} has {} to train on. Add rows that have an answer or a text.", where,
             rows_ == 0 ? "no rows" : "nothing in its rows");
    }
    const auto report = [&](const RowCount& tally, std::string_view verb, std::string_view why) {
      if (tally.count == 0) return;
      facts_.notes.push_back(fmt::format("{}: {} {} of {} rows (the first on line {}) {}.", where,
                                         verb, tally.count, rows_, tally.first_line, why));
    };
    const std::string limit =
        fmt::format("--seq-len {}; the longest row has {} tokens", options_.seq_len, longest_row_);
    report(unanswered_, "dropped", "with no answer or text");
    report(crowded_out_, "dropped", "whose prompt leaves no room for the answer in " + limit);
    report(cut_, "cut", "to " + limit);
    report(unasked_, "kept", "with an empty instruction or prompt");
    report(unshown_, "kept",
           "without their reasoning_content, for which the template has no place");
    facts_.cut_rows += cut_.count;
    facts_.dropped_rows += unanswered_.count + crowded_out_.count;
    return {where, std::ssize(kept_->entries), [kept = kept_](int64_t i) { return (*kept)[i]; },
            [kept = kept_](int64_t i) { return int64_t(kept->entries[i].inputs); },
            [kept = kept_](int64_t i) { return int64_t{kept->rows[i]}; }};
  }

 private:
  void add_chat(const Conversation& chat) {
    const bool thinks = has_text(chat, Turn::Role::reasoning);
    const bool has_answer =
        has_text(chat, Turn::Role::answer) || (thinks && layout_.shows_reasoning());
    const RowTokens tokens = has_answer ? layout_.encode(chat) : RowTokens();
    const int64_t inputs = inputs_kept(tokens);
    if (inputs == 0) return;
    if (!layout_.answer_end() && !options_.as_version_1) {
      refuse(
          "the tokenizer names no end token, so the model could not learn to stop. Set "
          "\"eos_token\" in its tokenizer_config.json.");
    }
    if (!has_text(chat, Turn::Role::user)) unasked_.add(line_);
    if (thinks && !layout_.shows_reasoning()) unshown_.add(line_);
    facts_.has_chats = true;
    facts_.layout = layout_.choice();
    if (layout_.answer_end()) facts_.answer_ends.insert(*layout_.answer_end());
    if (kept_->entries.empty()) kept_->chats.reserve(file_.text().size());
    note_ids(tokens, inputs + 1);
    keep(kept_->chats.push_back(chat), inputs, true);
  }

  void add_tokens(const RowTokens& tokens, bool has_labels) {
    const int64_t inputs = inputs_kept(tokens);
    if (inputs == 0) return;
    keep(store(tokens, inputs + 1), inputs, false);
    if (!has_labels) return;
    facts_.has_chats |= layout_.is_own();
    const int32_t last = tokens.ids[counted_length(tokens, INT64_MAX) - 1];
    if (reader_.tokenizer_.is_special(last)) facts_.answer_ends.insert(last);
  }

  void add_document(const RowTokens& tokens) {
    const int64_t inputs = std::ssize(tokens.ids) - 1;
    if (inputs < 1) return unanswered_.add(line_);
    facts_.has_documents = true;
    const int64_t start = store(tokens, inputs + 1);
    for (int64_t at = 0; at < inputs; at += options_.seq_len) {
      keep(start + at, std::min(options_.seq_len, inputs - at), false);
    }
  }

  // Text or ids that are laid out as a chat teach the model that template.
  void note_template_in(std::string_view text) {
    if (facts_.has_chats) return;
    if (const std::optional<std::string> name = layout_.found_in(text)) {
      facts_.has_chats = true;
      facts_.layout = *name == layout_.choice().name ? layout_.choice() : TemplateChoice{*name};
    }
  }

  // How many inputs a row that stays in one piece gives. 0 if it is dropped.
  int64_t inputs_kept(const RowTokens& tokens) {
    const int64_t length = counted_length(tokens, INT64_MAX);
    if (options_.row_limit > 0 && length > options_.row_limit) {
      refuse(
          "it has {} tokens, and the model was made for {}. Shorten or remove the row, or give "
          "--seq-len to cut such rows.",
          length, options_.row_limit);
    }
    longest_row_ = std::max(longest_row_, length);
    const int64_t kept = options_.row_limit > 0 ? length : counted_length(tokens, options_.seq_len);
    if (kept < 2) {
      (kept < length ? crowded_out_ : unanswered_).add(line_);
      return 0;
    }
    if (kept < length) cut_.add(line_);
    return kept - 1;
  }

  void note_ids(const RowTokens& tokens, int64_t count) {
    const int32_t largest = *std::max_element(tokens.ids.begin(), tokens.ids.begin() + count);
    if (largest >= options_.vocabulary) {
      refuse(
          "it has the token id {}, but the model knows only {} tokens. Give the --tokenizer or "
          "--model that the file was made for.",
          largest, options_.vocabulary);
    }
    facts_.largest_id = std::max(facts_.largest_id, largest);
  }

  // Returns where the first `count` tokens start among those kept.
  int64_t store(const RowTokens& tokens, int64_t count) {
    note_ids(tokens, count);
    for (int64_t i = 0; i < count; ++i)
      kept_->tokens.push_back(2 * tokens.ids[i] + tokens.counts[i]);
    return kept_->tokens.size() - count;
  }

  void keep(uint64_t start, uint64_t inputs, bool is_chat) {
    kept_->entries.push_back({start, inputs, is_chat});
    kept_->rows.push_back(uint32_t(rows_ - 1));
  }

  FileReader& reader_;
  const DataOptions& options_;
  DataFacts& facts_;
  const ChatTemplate& layout_;
  const DataFile& file_;
  std::shared_ptr<RowExamples> kept_;
  int64_t rows_ = 0, line_ = 0, longest_row_ = 0;
  RowCount unanswered_, crowded_out_, cut_, unasked_, unshown_;
};

FileReader::FileReader(const Tokenizer& tokenizer, DataOptions options, bool answers_are_optional)
    : tokenizer_(tokenizer),
      options_(std::move(options)),
      reading_{Columns(options_.columns), answers_are_optional, options_.as_version_1},
      layout_(tokenizer, options_.layout) {}

std::unique_ptr<DataFile> FileReader::open(const fs::path& path) const {
  return std::make_unique<DataFile>(path, options_.encoding, reading_,
                                    options_.layout.how_to_prepare);
}

void FileReader::for_each_row(const DataFile& file,
                              const std::function<void(Row&, int64_t)>& visit) {
  RowReader reader(file.where(), reading_);
  file.for_each_row([&](const Json& fields, int64_t line) {
    Row row = reader.read(fields, line);
    try {
      visit(row, line);
    } catch (const InputError& error) {
      refuse("{}: {}", reader.place(), error.what());
    }
  });
  sources_seen_.insert(reader.sources_seen().begin(), reader.sources_seen().end());
  if (reader.unused_fields().empty()) return;
  facts_.notes.push_back(fmt::format("{}: these fields are not used: {}.", file.where(),
                                     fmt::join(reader.unused_fields(), ", ")));
}

void FileReader::require_plain(const Row& row) const {
  if (row.needs_jinja.empty()) return;
  refuse("it has {}, which only the model's own chat template can lay out. {}", row.needs_jinja,
         options_.layout.how_to_prepare);
}

FileExamples FileReader::examples_of(const fs::path& path) {
  if (options_.seq_len < 1) refuse("--seq-len is {}. It must be at least 1.", options_.seq_len);
  if (extension_of(path) == ".bin")
    return windows_of(StoredIds(path), path, options_.seq_len, facts_);
  const std::unique_ptr<DataFile> file = open(path);
  facts_.notes.insert(facts_.notes.end(), file->notes().begin(), file->notes().end());
  if (file->has_rows()) {
    Collector collector(*this, *file);
    for_each_row(*file, [&](Row& row, int64_t line) { collector.add(row, line); });
    return std::move(collector).finish();
  }
  PackedIds ids(tokenizer_.size());
  try {
    tokenizer_.encode(file->text(), [&](std::span<const int32_t> more) {
      for (const int32_t id : more) ids.push_back(id);
    });
  } catch (const InputError& error) {
    refuse("{}: {}", path.string(), error.what());
  }
  return windows_of(std::move(ids), path, options_.seq_len, facts_);
}

DataFacts FileReader::finish() && {
  for (const auto& [name, source] : reading_.columns.sources()) {
    if (!options_.columns_must_match || source.empty() || sources_seen_.contains(source)) continue;
    refuse("--columns has {}={}, but no row has a field \"{}\". Check its spelling.", name, source,
           source);
  }
  return std::move(facts_);
}

}  // namespace guardbit::detail
