#include "io/json.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <vector>

#include "engine/error.h"

namespace guardbit {
namespace {

// A value of two bytes takes up to a hundred in memory. The largest tokenizers have two million.
constexpr size_t value_limit = size_t{1} << 22;

std::string too_deep() {
  return fmt::format("lists and objects nest past the limit of {}", json_nesting_limit);
}

// The library's own builder searches an ordered object for every new key, which takes minutes on a
// vocabulary. This one looks keys up in a hash map, and bounds the depth.
class Builder {
 public:
  enum class Numbers { as_values, as_text };

  explicit Builder(Numbers numbers) : keep_spelling_(numbers == Numbers::as_text) {}

  Json take() { return std::move(root_); }
  /// Why the parser stopped, if it did.
  const std::string& fault() const { return fault_; }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& text) {
    // A row, its messages, and one of those. Deeper numbers, such as a tool's arguments, are data.
    constexpr size_t message_depth = 3;
    return keep_spelling_ && open_.size() <= message_depth ? add(text) : add(value);
  }
  bool string(std::string& value) { return add(value); }
  bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(true); }
  bool start_array(size_t /*size*/) { return open(false); }

  bool key(std::string& name) {
    Container& object = open_.back();
    const auto [place, is_new] = object.places.try_emplace(name, object.values.size());
    if (is_new) {
      object.keys.push_back(name);
      object.values.emplace_back();
    }
    object.current = place->second;
    return true;
  }

  bool end_object() {
    Container& object = open_.back();
    Json::object_t members;
    members.reserve(object.keys.size());
    for (size_t i = 0; i < object.keys.size(); ++i) {
      members.emplace_back(std::move(object.keys[i]), std::move(object.values[i]));
    }
    open_.pop_back();
    return add(std::move(members));
  }

  bool end_array() {
    Json::array_t values = std::move(open_.back().values);
    open_.pop_back();
    return add(std::move(values));
  }

  bool parse_error(size_t /*byte*/, const std::string& /*token*/, const std::exception& error) {
    // "[json.exception.parse_error.101] parse error at line 1, column 2: CAUSE; last read: ..."
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    for (const std::string_view lead : {"] ", ": ", " - "}) {
      if (const size_t at = cause.find(lead); at != cause.npos) {
        cause.remove_prefix(at + lead.size());
      }
    }
    fault_ = cause.substr(0, 200);
    return false;
  }

 private:
  struct Container {
    bool is_object;
    Json::array_t values;
    std::vector<std::string> keys;
    std::unordered_map<std::string, size_t> places;
    size_t current = 0;
  };

  bool open(bool is_object) {
    if (open_.size() == json_nesting_limit) {
      fault_ = too_deep();
      return false;
    }
    open_.push_back({.is_object = is_object});
    return true;
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Container& parent = open_.back(); parent.is_object) {
      parent.values[parent.current] = std::move(value);
    } else {
      parent.values.push_back(std::move(value));
    }
    return true;
  }

  bool keep_spelling_;
  std::string fault_;
  std::vector<Container> open_;
  Json root_;
};

// A place in a text of one or more JSON values.
class Reader {
 public:
  Reader(std::string_view text, std::string_view where)
      : text_(text), where_(where), at_(text.data()), counted_(at_), line_start_(at_) {}

  // Skips white space, and tells whether anything follows.
  bool more() {
    while (at_ != end() && (*at_ == ' ' || *at_ == '\t' || *at_ == '\n' || *at_ == '\r')) ++at_;
    return at_ != end();
  }

  bool take(char mark) {
    if (!more() || *at_ != mark) return false;
    ++at_;
    return true;
  }

  bool sees(char mark) { return more() && *at_ == mark; }

  // Passes over one value, without checking it.
  void skip() {
    bool in_string = false;
    for (int64_t depth = 0; at_ != end(); ++at_) {
      const char c = *at_;
      in_string ^= c == '"';
      if (in_string) {
        at_ += c == '\\' && at_ + 1 != end();
      } else if (c == '[' || c == '{') {
        ++depth;
      } else if (depth == 0 && (c == ',' || c == ':' || c == ']' || c == '}')) {
        return;
      } else if ((c == ']' || c == '}') && --depth == 0) {
        ++at_;
        return;
      }
    }
  }

  // A key or a value inside an object. The parser alone would read past the end of a number.
  Json inner_value(size_t limit) {
    const char* const start = at_;
    Json found = value(Builder::Numbers::as_text, limit, false);
    const char* const parsed = at_;
    at_ = start;
    skip();
    if (at_ > parsed && std::string_view(parsed, at_).find_first_not_of(" \t\r\n") != text_.npos) {
      at_ = parsed;
      reject("expected ',' or '}' after a value");
    }
    return found;
  }

  int64_t line() {
    for (; counted_ < at_; ++counted_) {
      const bool is_lone_cr = *counted_ == '\r' && (counted_ + 1 == end() || counted_[1] != '\n');
      if (*counted_ != '\n' && !is_lone_cr) continue;
      ++line_;
      line_start_ = counted_ + 1;
    }
    return line_;
  }

  // Finds a text that is past the limits in a hundredth of the time that building it would take.
  void survey() {
    int64_t depth = 0;
    size_t values = 1;
    bool in_string = false;
    for (size_t i = 0; i < text_.size(); ++i) {
      const char c = text_[i];
      in_string ^= c == '"';
      if (in_string) {
        i += c == '\\';
        continue;
      }
      const bool opens = c == '[' || c == '{';
      depth += int(opens) - int(c == ']' || c == '}');
      values += opens || c == ',';
      if (values > value_limit) {
        refuse("{} has more than the limit of {} JSON values.", where_, value_limit);
      }
      if (depth > int64_t{json_nesting_limit}) {
        at_ = text_.data() + i;
        reject(too_deep());
      }
    }
  }

  Json value(Builder::Numbers numbers, size_t limit, bool is_last) {
    const char* const start = at_;
    const char* stop = at_ + std::min<size_t>(limit, end() - at_);
    Builder builder(numbers);
    if (Json::sax_parse(Cursor{&at_}, Cursor{&stop}, &builder, Json::input_format_t::json,
                        is_last)) {
      return builder.take();
    }
    if (at_ == stop && stop != end()) {
      at_ = start;
      refuse(
          "{}, line {}: the row is longer than the limit of {} bytes. Each row must be an "
          "object of its own, in a top-level list or on a line.",
          where_, line(), limit);
    }
    const bool ran_out = at_ == end() && (builder.fault().starts_with("unexpected end") ||
                                          builder.fault().ends_with("closing quote"));
    if (!ran_out && at_ != start) --at_;  // back to the byte that the parser could not use
    reject(builder.fault());
  }

  [[noreturn]] void reject(std::string_view cause) {
    const int64_t at_line = line();
    const std::string_view before = text_.substr(0, at_ - text_.data()), after(at_, end());
    const size_t last = before.find_last_not_of(" \t\r\n");
    if ((after.starts_with(']') || after.starts_with('}')) && last != before.npos &&
        before[last] == ',') {
      cause = "nothing follows the last comma";
    }
    const std::string fix =
        after.empty()
            ? "It may have been cut short: save or fetch it again."
            : fmt::format("Correct it at {:?}.",
                          after.substr(0, std::min<size_t>(20, after.find_first_of("\r\n", 1))));
    refuse("{} is not valid JSON at line {}, column {}: {}. {}", where_, at_line,
           at_ - line_start_ + 1, cause, fix);
  }

 private:
  // The parser copies its iterators. This one moves the reader, which so learns where a value ends.
  struct Cursor {
    using iterator_category = std::input_iterator_tag;
    using value_type = char;
    using difference_type = ptrdiff_t;
    using pointer = const char*;
    using reference = char;

    const char** at;

    // The parser would take a NUL for the end of the text, and ignore what follows it.
    char operator*() const { return **at == '\0' ? '\1' : **at; }
    Cursor& operator++() {
      ++*at;
      return *this;
    }
    bool operator==(const Cursor& other) const { return *at == *other.at; }
  };

  const char* end() const { return text_.data() + text_.size(); }

  std::string_view text_;
  std::string_view where_;
  const char* at_;
  const char* counted_;
  const char* line_start_;
  int64_t line_ = 1;
};

using RowVisitor = std::function<void(const Json&, int64_t)>;

// Reads one row, or a list of them.
void read_rows(Reader& reader, size_t row_limit, const RowVisitor& visit) {
  const auto read_row = [&] {
    reader.more();
    const int64_t line = reader.line();
    visit(reader.value(Builder::Numbers::as_text, row_limit, false), line);
  };
  if (!reader.take('[')) return read_row();
  if (reader.take(']')) return;
  do {
    read_row();
  } while (reader.take(','));
  if (!reader.take(']')) reader.reject("expected ',' or ']' after a row");
}

struct Member {
  std::string key;
  Reader value;
};

// The members of the object that is all of the text, or none if the text is something else. An
// object that is cut short counts, so that its rows can be read up to the cut.
std::vector<Member> members_of_lone_object(Reader& reader, size_t row_limit) {
  constexpr size_t member_limit = 16384;
  std::vector<Member> members;
  if (!reader.take('{')) return {};
  do {
    if (!reader.sees('"') || members.size() == member_limit) return {};
    const std::string key = reader.inner_value(row_limit);
    if (!reader.take(':')) return {};
    members.push_back({key, reader});
    reader.skip();
  } while (reader.take(','));
  Reader after = reader;
  after.take('}');
  return after.more() ? std::vector<Member>() : members;
}

// Each column is an object from a row's label to its cell. They are read side by side.
void read_columns(std::vector<Member>& columns, size_t row_limit, const RowVisitor& visit) {
  for (Member& column : columns) column.value.take('{');
  for (bool more = !columns[0].value.sees('}'); more;) {
    Json::object_t row;
    row.reserve(columns.size());
    Json label;
    for (auto& [name, reader] : columns) {
      const bool is_first = row.empty();
      const Json own = reader.sees('"') ? reader.inner_value(row_limit) : Json();
      if (is_first) label = own;
      if (own.is_null() || own != label || !reader.take(':')) {
        reader.reject("its columns do not have the same rows in the same order");
      }
      row.emplace_back(name, reader.inner_value(row_limit));
      const bool goes_on = reader.take(',');
      if (is_first) more = goes_on;
    }
    visit(Json(std::move(row)), columns[0].value.line());
  }
  for (Member& column : columns) {
    if (!column.value.take('}')) column.value.reject("expected '}' where the first column ends");
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view where) {
  if (text.size() > json_size_limit) {
    refuse("{} has {} bytes of JSON, and the limit is {}.", where, text.size(), json_size_limit);
  }
  Reader reader(text, where);
  reader.survey();
  return reader.value(Builder::Numbers::as_values, text.size(), true);
}

Json read_json(const fs::path& path) {
  return parse_json(read_file(path, json_size_limit), path.string());
}

void write_json(const fs::path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

// As RFC 4180 has it. A spreadsheet runs a cell that begins like a formula, even in quotes, and an
// apostrophe before it prevents that. Only text gets one, so a negative number stays a number.
std::string as_csv(const Json& rows) {
  const auto cell = [](const Json& value) {
    if (!value.is_string()) return value.is_null() ? "" : value.dump();
    const std::string text = value;
    std::string quoted = text.find_first_of("=+-@\t\r") == 0 ? "\"'" : "\"";
    for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
    return quoted + '"';
  };
  std::string head, body;
  for (const Json& row : rows) {
    std::vector<std::string> keys, cells;
    for (const auto& [key, value] : row.items()) keys.push_back(key), cells.push_back(cell(value));
    head = fmt::format("{}\r\n", fmt::join(keys, ","));
    body += fmt::format("{}\r\n", fmt::join(cells, ","));
  }
  return head + body;
}

void detail::for_each_json_row(std::string_view text, std::string_view where, size_t row_limit,
                               const std::function<bool(const std::string&)>& is_field,
                               const RowVisitor& visit) {
  Reader past_members(text, where);
  std::vector<Member> members = members_of_lone_object(past_members, row_limit);
  std::vector<Member> lists;
  bool has_field = false, are_columns = !members.empty();
  for (const Member& member : members) {
    Reader value = member.value;
    has_field |= is_field(member.key);
    are_columns &= value.sees('{');
    if (value.take('[') && value.sees('{')) lists.push_back(member);
  }
  if (are_columns) {
    read_columns(members, row_limit, visit);
  } else if (!has_field && lists.size() > 1) {
    refuse("{} has lists of rows under both {:?} and {:?}. Save each in a file of its own.", where,
           lists[0].key, lists[1].key);
  } else if (!has_field && lists.size() == 1) {
    read_rows(lists[0].value, row_limit, visit);
  } else {
    for (Reader reader(text, where); reader.more();) read_rows(reader, row_limit, visit);
    return;
  }
  if (!past_members.take('}')) past_members.reject("expected '}' at the end");
}

void detail::replace_nan(std::string& text) {
  std::vector<size_t> places;
  bool in_string = false;
  for (size_t i = text.find("NaN") == text.npos ? text.size() : 0; i < text.size(); ++i) {
    in_string ^= text[i] == '"';
    i += in_string && text[i] == '\\';
    if (!in_string && text[i] == 'N' && text.compare(i, 3, "NaN") == 0) places.push_back(i);
  }
  if (places.empty()) return;
  std::string result;
  result.reserve(text.size() + places.size());
  size_t from = 0;
  for (const size_t place : places) {
    result.append(text, from, place - from).append("null");
    from = place + 3;
  }
  text = std::move(result.append(text, from));
}

}  // namespace guardbit
