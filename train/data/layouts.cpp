#include "train/data/layouts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "io/unicode.h"
#include "train/data/table.h"

namespace guardbit::detail {
namespace {

using Role = Turn::Role;

// A field, and the layout that it shows a row to have, which is named for its first field.
constexpr auto signs = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"input_ids", "input_ids"},
    {"messages", "messages"},
    {"instruction", "instruction"},
    {"prompt", "prompt"},
    {"output", "instruction"},
    {"completion", "prompt"},
    {"text", "text"},
    {"conversations", "conversations"},
    {"question", "question"},
    {"answer", "question"},
});

bool is_filled(const Json& value) {
  return value.is_string() ? !trim_front(value.get_ref<const std::string&>()).empty()
                           : !value.empty();
}

// A table's cells, and JSON's fractions, come as text.
std::optional<double> number_in(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (value.is_boolean()) return value.get<bool>();
  if (!value.is_string()) return {};
  const std::string text = field_name(value.get_ref<const std::string&>());
  if (text == "true" || text == "false") return text == "true";
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && *end == '\0' ? std::optional(number) : std::nullopt;
}

// A table's cell holds a list as JSON text.
bool is_list(const Json& value) {
  return value.is_array() ||
         (value.is_string() && trim_front(value.get_ref<const std::string&>()).starts_with('['));
}

}  // namespace

// The reading of one row. Taking a field removes it, so that what is left was not used.
class RowReader::OneRow {
 public:
  OneRow(RowReader& reader, const Json& row)
      : reader_(reader),
        is_old_(reader.options_.as_version_1),
        source_(row),
        fields_(fields_of(row, "the row")) {}

  Row read() && {
    const std::string_view layout = find_layout();
    if (!is_old_) refuse_other_training(layout);
    if (layout == "input_ids") {
      read_ids();
    } else if (layout == "text") {
      row_ = {.kind = Row::Kind::document, .text = required(fields_, "text")};
    } else {
      read_chat(layout);
    }
    note_unused(fields_);
    return std::move(row_);
  }

 private:
  using Fields = std::map<std::string, const Json*, std::less<>>;

  template <class... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> message, Args&&... args) const {
    refuse("{}: {}", reader_.place(), fmt::format(message, std::forward<Args>(args)...));
  }

  Fields fields_of(const Json& object, std::string_view what) const {
    if (!object.is_object()) {
      reject("{} is {}, where an object with named fields belongs.", what, excerpt(object.dump()));
    }
    Fields fields;
    for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
      const auto [entry, is_new] = fields.emplace(field_name(key), &value);
      if (!is_new && Columns().is_field(entry->first, is_old_)) {
        reject("{} has two fields named \"{}\". Rename or remove one.", what, entry->first);
      }
    }
    return fields;
  }

  static bool has(const Fields& fields, std::string_view name) {
    const auto found = fields.find(name);
    return found != fields.end() && is_filled(*found->second);
  }

  static const Json* take(Fields& fields, std::string_view name) {
    const auto found = fields.find(name);
    return found == fields.end() ? nullptr : fields.extract(found).mapped();
  }

  // Of several names for one field: the first that is filled, or else is there at all.
  static std::string_view pick(const Fields& fields, Names names) {
    for (const bool needs_content : {true, false}) {
      for (const std::string_view name : names) {
        if (needs_content ? has(fields, name) : fields.contains(name)) return name;
      }
    }
    return *names.begin();
  }

  std::string required(Fields& fields, std::string_view name) const {
    const Json* value = take(fields, name);
    if (value == nullptr && &fields == &fields_ && reader_.number_ == 1) {
      reject("\"{}\" is missing. {}", name, suggest_columns(source_));
    }
    if (value == nullptr || value->is_null()) {
      reject("\"{}\" is {}. Give it a text, or remove the row.", name,
             value == nullptr ? "missing" : "null");
    }
    if (value->is_structured()) {
      reject("\"{}\" is an {}, {}, where a text belongs. Write it as a string.", name,
             value->type_name(), excerpt(value->dump()));
    }
    return value->is_string() ? value->get<std::string>() : value->dump();
  }

  // Empty if the field is absent. A list that was text is parsed into `room`.
  const Json& take_list(std::string_view name, Json& room) {
    const Json* value = take(fields_, name);
    room = Json::array();
    if (value == nullptr || !is_filled(*value)) return room;
    if (value->is_string()) {
      value = &(room = parse_json(value->get_ref<const std::string&>(),
                                  fmt::format("{}: \"{}\"", reader_.place(), name)));
    }
    if (!value->is_array())
      reject("\"{}\" is {}, where a list belongs.", name, excerpt(value->dump()));
    return *value;
  }

  // A file that mixes layouts has empty fields for those that a row does not use.
  std::string_view find_layout() const {
    for (const bool needs_content : {true, false}) {
      for (const auto& [field, layout] : signs) {
        if (is_old_ && field == "input_ids" && needs_content) continue;
        if (!(needs_content ? has(fields_, field) : fields_.contains(field))) continue;
        const bool asks_in_input = fields_.contains("input") && !fields_.contains("instruction");
        if (field == "output" && asks_in_input) return "input";
        return layout;
      }
    }
    if (reader_.options_.answers_are_optional && has(fields_, "input")) return "input";
    std::vector<std::string> names;
    for (const auto& entry : source_.items()) names.push_back(entry.key());
    reject("its fields, \"{}\", are in no layout that is known. {}",
           excerpt(fmt::to_string(fmt::join(names, ", "))), suggest_columns(source_));
  }

  void refuse_other_training(std::string_view layout) {
    const auto refuse_field = [&](std::string_view name, std::string_view meaning) {
      reject(
          "\"{0}\" {1}, which is not supported. Remove the row, or pass --columns {0}= to "
          "train on it without that field.",
          name, meaning);
    };
    for (const char* name : {"image", "images", "video", "videos", "audio", "audios"}) {
      if (has(fields_, name) && layout != "text") refuse_field(name, "adds more than text");
    }
    for (const char* name : {"weight", "sample_weight", "loss_scale"}) {
      if (has(fields_, name) && number_in(*fields_.at(name)).value_or(1) != 1) {
        refuse_field(name, "weighs the row's loss");
      }
    }
    for (const char* name : {"label", "kto_tag"}) {
      const Json& value = has(fields_, name) && layout != "text" ? *fields_.at(name) : source_;
      if (value == false || value == "false" || value == "False") {
        refuse_field(name, "marks the answer as one to avoid");
      }
    }
    if (has(fields_, "functions") && is_list(*fields_.at("functions"))) {
      refuse_field("functions", "is the older form of \"tools\"");
    }
    if (has(fields_, "mask") && layout == "conversations" && *fields_.at("mask") != "User") {
      refuse_field("mask", "hides another role than the user's");
    }
  }

  void read_chat(std::string_view layout) {
    add_optional(is_old_ ? "system" : pick(fields_, {"system", "system_prompt"}), Role::system);
    if (!is_old_) read_template_fields();
    if (layout == "messages" || layout == "conversations") return add_messages(layout, true);

    if (!is_old_) add_history();
    if (holds_messages(layout)) {
      add_messages(layout, false);
    } else {
      row_.turns.push_back({Role::user, required(fields_, layout)});
      const bool has_context = !is_old_ && layout != "prompt" && layout != "input";
      add_optional(has_context ? pick(fields_, {"input", "context"}) : "input", Role::input);
    }
    const std::string_view answer = layout == "prompt" ? pick(fields_, {"completion", "response"})
                                    : layout == "question" ? "answer"
                                                           : pick(fields_, {"output", "response"});
    // --columns may give an answer's name from another layout.
    const std::string_view named = named_answer().value_or(answer);
    if (holds_messages(named)) return add_messages(named, true);
    if (reader_.options_.answers_are_optional && !has(fields_, named)) return;
    row_.turns.push_back({Role::answer, required(fields_, named)});
  }

  std::optional<std::string_view> named_answer() const {
    for (const std::string_view name : {"completion", "output", "response", "answer"}) {
      const auto& sources = reader_.options_.columns.sources();
      const auto found = sources.find(std::string(name));
      if (found != sources.end() && fields_.contains(name)) return name;
    }
    return {};
  }

  bool holds_messages(std::string_view name) const {
    return !is_old_ && has(fields_, name) && is_list_of_messages(*fields_.find(name)->second);
  }

  void add_optional(std::string_view name, Role role) {
    if (has(fields_, name)) row_.turns.push_back({role, required(fields_, name)});
  }

  // LLaMA-Factory's earlier exchanges, all of which it trains on.
  void add_history() {
    if (!has(fields_, "history") || !is_list(*fields_.at("history"))) return;
    Json room;
    for (const Json& pair : take_list("history", room)) {
      if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string()) {
        reject("\"history\" has {}, where a list of a question and its answer belongs.",
               excerpt(pair.dump()));
      }
      row_.turns.insert(row_.turns.end(), {{Role::user, pair[0]}, {Role::answer, pair[1]}});
    }
  }

  void need_jinja(std::string what) {
    if (row_.needs_jinja.empty()) row_.needs_jinja = std::move(what);
  }

  void read_template_fields() {
    Json fields, room;
    for (const char* name : {"tools", "documents"}) {
      if (!has(fields_, name) || !is_list(*fields_.at(name))) continue;
      if (const Json& list = take_list(name, room); !list.empty()) fields[name] = list;
    }
    for (const char* name : {"chat_template_kwargs", "enable_thinking"}) {
      if (has(fields_, name)) fields[name] = *take(fields_, name);
    }
    if (fields.is_null()) return;
    need_jinja(fmt::format("\"{}\"", fields.begin().key()));
    row_.other_fields = fields.dump();
  }

  void add_messages(std::string_view name, bool answers_count) {
    Json room;
    for (const Json& message : take_list(name, room)) {
      Fields fields = fields_of(message, "a message");
      Json others;
      Role role = take_role(fields, others);
      if (!is_old_) {
        if (!take_weight(fields, role) || (role == Role::answer && !answers_count)) {
          role = Role::uncounted_answer;
        }
        take_template_fields(fields, role, others);
      }
      const std::string_view content = pick(fields, {"content", "value"});
      const bool is_call_alone = others.contains("tool_calls") && !has(fields, content);
      row_.turns.push_back({role, is_call_alone ? "" : take_content(fields, content)});
      note_unused(fields);
      for (const auto& [key, value] : fields) {
        if (is_filled(*value)) others[key] = *value;
      }
      if (!others.is_null()) row_.other_turn_fields[row_.turns.size() - 1] = others.dump();
    }
  }

  Role take_role(Fields& fields, Json& others) {
    const std::string role = field_name(required(fields, pick(fields, {"role", "from"})));
    if (role == "system") return Role::system;
    if (is_among(role, {"user", "human"})) return Role::user;
    if (is_among(role, {"assistant", "gpt"})) return Role::answer;
    if (!is_among(role, {"tool", "ipython", "developer"})) {
      reject(
          "a message has the role \"{}\". Use system, user, assistant or tool, and write a call "
          "as the assistant's \"tool_calls\".",
          excerpt(role));
    }
    need_jinja(fmt::format("the role \"{}\"", role));
    others["role"] = role;
    return Role::user;
  }

  // False for an answer that is marked not to be trained on, in any of the common trainers' ways.
  bool take_weight(Fields& fields, Role role) const {
    bool counts = true;
    for (const std::string_view name : {"weight", "train", "training", "loss", "loss_mask",
                                        "step_loss_mask", "loss_scale", "masked"}) {
      if (!has(fields, name)) continue;
      const Json& value = *take(fields, name);
      const double number = number_in(value).value_or(-1);
      if (number != 0 && number != 1) {
        reject("a message has \"{}\": {}. Use 0 or 1: a message counts in full, or not at all.",
               name, excerpt(value.dump()));
      }
      const bool is_on = (number == 1) != (name == "masked");
      if (is_on && role != Role::answer) {
        reject(
            "\"{}\" asks to train on a message that is not the assistant's, and only answers "
            "count. Remove it, or give input_ids and labels.",
            name);
      }
      counts &= is_on || role != Role::answer;
    }
    return counts;
  }

  void take_template_fields(Fields& fields, Role role, Json& others) {
    for (const char* name :
         {"function_call", "train_detail", "training_detail", "ipython", "eot"}) {
      const double usual = std::string_view(name) == "eot" ? 1 : 0;
      if (!has(fields, name) || number_in(*take(fields, name)) == usual) continue;
      reject(
          "a message has \"{}\", which is not supported. Write a call as \"tool_calls\", or "
          "give input_ids and labels.",
          name);
    }
    if (has(fields, "tool_calls")) {
      need_jinja("\"tool_calls\"");
      others["tool_calls"] = *take(fields, "tool_calls");
    }
    const auto reasoning = fields.find("reasoning_content");
    if (reasoning != fields.end() && !reasoning->second->is_null() && Turn{role}.is_answer()) {
      row_.turns.push_back({Role::reasoning, required(fields, "reasoning_content")});
    }
  }

  // A text, or a list of parts that are all text.
  std::string take_content(Fields& fields, std::string_view name) const {
    const auto found = fields.find(name);
    if (found == fields.end() || !found->second->is_array()) return required(fields, name);
    std::string text;
    for (const Json& part : *take(fields, name)) {
      Fields parts = fields_of(part, "a part of a message");
      if (const std::string type = required(parts, "type"); type != "text") {
        reject("a message has a part of the type \"{}\". Only text can be used.", excerpt(type));
      }
      text += required(parts, pick(parts, {"text", "content"}));
    }
    return text;
  }

  // A list with a whole number for each token. Empty if the row has no such field.
  std::vector<int32_t> take_numbers(std::string_view name, std::optional<size_t> count = {}) {
    Json room;
    std::vector<int32_t> numbers;
    for (const Json& value : take_list(name, room)) {
      const double number = number_in(value).value_or(0.5);
      if (!(std::fabs(number) <= INT32_MAX) || number != std::floor(number)) {
        reject("\"{}\" has {}, where a whole number belongs.", name, excerpt(value.dump()));
      }
      numbers.push_back(int32_t(number));
    }
    if (!numbers.empty() && numbers.size() != count.value_or(numbers.size())) {
      reject("\"{}\" has {} items, and \"input_ids\" {}. Give one for each id.", name,
             numbers.size(), *count);
    }
    return numbers;
  }

  void read_ids() {
    const std::vector<int32_t> ids = take_numbers("input_ids");
    const std::vector<int32_t> labels = take_numbers("labels", ids.size());
    const std::vector<int32_t> attended = take_numbers("attention_mask", ids.size());
    std::vector<bool> counts(ids.size(), true);
    row_.kind = labels.empty() ? Row::Kind::ids : Row::Kind::labelled;
    for (const char* name : {"completion_mask", "assistant_masks", "loss_mask"}) {
      const std::vector<int32_t> mask = take_numbers(name, ids.size());
      for (size_t i = 0; i < mask.size(); ++i) counts[i] = counts[i] && mask[i] != 0;
      if (!mask.empty()) row_.kind = Row::Kind::labelled;
    }
    const std::vector<int32_t> positions = take_numbers("position_ids", ids.size());
    if (take_numbers("seq_lengths").size() > 1 ||
        !std::is_sorted(positions.begin(), positions.end())) {
      reject("it is several texts packed together. Give each a row of its own.");
    }
    for (size_t i = 0; i < ids.size(); ++i) {
      if (!attended.empty() && attended[i] == 0) continue;
      const bool has_label = !labels.empty() && labels[i] != -100;
      if (ids[i] < 0) reject("\"input_ids\" has {}. No id is negative.", ids[i]);
      if (has_label && labels[i] != ids[i]) {
        reject(
            "\"labels\" has {} where \"input_ids\" has {}. As in transformers, a label is the id "
            "in the same place, or -100 if that does not count: do not shift them.",
            labels[i], ids[i]);
      }
      row_.tokens.ids.push_back(ids[i]);
      row_.tokens.counts.push_back(counts[i] && (labels.empty() || has_label));
    }
    if (!has(fields_, "prompt_length")) return;
    const double length = number_in(*take(fields_, "prompt_length")).value_or(0);
    if (!(length >= 1 && length <= double(row_.tokens.ids.size()))) {
      reject("\"prompt_length\" must be from 1 to the row's {} ids.", row_.tokens.ids.size());
    }
    row_.prompt_length = int64_t(length);
  }

  void note_unused(const Fields& fields) {
    std::vector<std::string>& unused = reader_.unused_;
    for (const auto& [name, value] : fields) {
      if (name.empty() || unused.size() == 10 || !is_filled(*value)) continue;
      std::string shown = excerpt(name);
      if (std::count(unused.begin(), unused.end(), shown) == 0) unused.push_back(std::move(shown));
    }
  }

  RowReader& reader_;
  bool is_old_;
  const Json& source_;
  Fields fields_;
  Row row_;
};

Row RowReader::read(const Json& row, int64_t line) {
  ++number_;
  line_ = line;
  if (options_.columns.sources().empty() || !row.is_object()) return OneRow(*this, row).read();
  for (const auto& entry : row.items()) {
    const std::string name = field_name(entry.key());
    if (options_.columns.is_field(name, false)) sources_seen_.insert(name);
  }
  return OneRow(*this, options_.columns.renamed(row)).read();
}

std::string RowReader::place() const {
  return fmt::format("{}, row {} (line {})", where_, number_, line_);
}

Json as_messages(const Row& row) {
  Json all = row.other_fields.empty() ? Json::object() : Json::parse(row.other_fields);
  Json& messages = all["messages"] = Json::array();
  std::optional<std::string> reasoning;
  for (size_t i = 0; i < row.turns.size(); ++i) {
    const auto& [role, text] = row.turns[i];
    if (role == Role::input) {
      messages.back()["content"].get_ref<std::string&>().append("\n\n").append(text);
    } else if (role == Role::reasoning) {
      reasoning = text;
    } else {
      const char* name = role == Role::system ? "system"
                         : role == Role::user ? "user"
                                              : "assistant";
      Json message{{"role", name}, {"content", text}};
      if (reasoning) message["reasoning_content"] = *std::exchange(reasoning, std::nullopt);
      if (role == Role::uncounted_answer) message["weight"] = 0;
      if (row.other_turn_fields.contains(i))
        message.update(Json::parse(row.other_turn_fields.at(i)));
      messages.push_back(std::move(message));
    }
  }
  return all;
}

}  // namespace guardbit::detail
