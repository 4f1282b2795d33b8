#include "train/chat_template.h"

#include <algorithm>
#include <array>

#include "engine/error.h"
#include "train/conversation.h"

namespace guardbit {
namespace detail {

struct TemplateStyle {
  std::string_view name;
  /// A model whose chat template has this text uses this style.
  std::string_view marker;
  std::string_view start;
  /// These open a row that has no system turn.
  std::string_view preamble, preamble_with_input;
  std::string_view before_system, after_system;
  std::string_view before_user, before_input, after_user;
  std::string_view before_answer;
  /// Where this is empty or is not one token, the tokenizer's end token stands in.
  std::string_view end_token;
  std::string_view after_end_token;
};

}  // namespace detail

namespace {

using detail::TemplateStyle;
using Role = detail::Turn::Role;

constexpr std::array styles{
    TemplateStyle{.name = "alpaca",
                  .preamble = "Below is an instruction that describes a task. "
                              "Write a response that appropriately completes the request.\n\n",
                  .preamble_with_input =
                      "Below is an instruction that describes a task, paired with an "
                      "input that provides further context. "
                      "Write a response that appropriately completes the request.\n\n",
                  .after_system = "\n\n",
                  .before_user = "### Instruction:\n",
                  .before_input = "\n\n### Input:\n",
                  .after_user = "\n\n",
                  .before_answer = "### Response:\n",
                  .after_end_token = "\n\n"},
    TemplateStyle{.name = "chatml",
                  .marker = "<|im_start|>",
                  .before_system = "<|im_start|>system\n",
                  .after_system = "<|im_end|>\n",
                  .before_user = "<|im_start|>user\n",
                  .before_input = "\n\n",
                  .after_user = "<|im_end|>\n",
                  .before_answer = "<|im_start|>assistant\n",
                  .end_token = "<|im_end|>",
                  .after_end_token = "\n"},
    TemplateStyle{.name = "llama3",
                  .marker = "<|start_header_id|>",
                  .start = "<|begin_of_text|>",
                  .before_system = "<|start_header_id|>system<|end_header_id|>\n\n",
                  .after_system = "<|eot_id|>",
                  .before_user = "<|start_header_id|>user<|end_header_id|>\n\n",
                  .before_input = "\n\n",
                  .after_user = "<|eot_id|>",
                  .before_answer = "<|start_header_id|>assistant<|end_header_id|>\n\n",
                  .end_token = "<|eot_id|>"},
    TemplateStyle{.name = "none", .after_system = "\n\n", .before_input = "\n\n"},
};

const TemplateStyle& find_style(const Tokenizer& tokenizer, std::string_view asked) {
  for (const TemplateStyle& style : styles) {
    const bool is_marked =
        !style.marker.empty() && tokenizer.chat_template().find(style.marker) != std::string::npos;
    if (asked.empty() ? is_marked : asked == style.name) return style;
  }
  if (!asked.empty()) {
    refuse("there is no template \"{}\". Set --template to alpaca, chatml, llama3 or none.", asked);
  }
  return styles.front();
}

std::optional<int32_t> end_of_text(const Tokenizer& tokenizer) {
  // A tokenizer.json on its own does not say which token ends a text.
  for (const auto id :
       {tokenizer.eos(), tokenizer.find("<|endoftext|>"), tokenizer.find("<|end_of_text|>")}) {
    if (id) return id;
  }
  return std::nullopt;
}

// How many of `ids`, which encode the context and what follows it, lie wholly in the context. The
// context alone may end in other tokens, as when its last space joins the answer's first word.
size_t count_within(const Tokenizer& tokenizer, std::string_view context,
                    std::span<const int32_t> ids) {
  const std::vector<int32_t> alone = tokenizer.encode(context);
  size_t count =
      std::mismatch(alone.begin(), alone.end(), ids.begin(), ids.end()).first - alone.begin();
  // Lengths are those of decoded tokens, since normalising may have changed the text.
  auto left = std::ssize(tokenizer.decode(std::span(alone).subspan(count)));
  for (; count < ids.size(); ++count) {
    left -= std::ssize(tokenizer.decode(ids.subspan(count, 1)));
    if (left < 0) break;
  }
  return count;
}

}  // namespace

namespace detail {

ChatTemplate::ChatTemplate(Tokenizer tokenizer, std::string_view name)
    : tokenizer_(std::move(tokenizer)),
      style_(&find_style(tokenizer_, name)),
      text_end_(end_of_text(tokenizer_)),
      answer_end_(tokenizer_.find(style_->end_token)) {
  if (!answer_end_) answer_end_ = text_end_;
}

void ChatTemplate::add_exchange(const std::string& context, const std::string& answer,
                                RowTokens& row) const {
  const std::vector<int32_t> ids = tokenizer_.encode(context + answer);
  const bool lacks_bos = tokenizer_.starts_with_bos() && row.ids.empty() &&
                         (ids.empty() || ids.front() != tokenizer_.bos());
  if (lacks_bos) row.ids.push_back(*tokenizer_.bos());
  row.counts.resize(row.ids.size() + count_within(tokenizer_, context, ids), false);
  row.ids.insert(row.ids.end(), ids.begin(), ids.end());
  row.counts.resize(row.ids.size(), true);
}

RowTokens ChatTemplate::encode(const Conversation& turns) const {
  const TemplateStyle& style = *style_;
  const auto role_at = [&](size_t i) {
    return i < turns.size() ? std::optional(turns[i].role) : std::nullopt;
  };
  RowTokens row;
  const auto add_end = [&](std::optional<int32_t> id) {
    // A text may already spell out its end token.
    if (!id || (!row.ids.empty() && row.ids.back() == id && row.counts.back())) return;
    row.ids.push_back(*id);
    row.counts.push_back(true);
  };

  std::string context(style.start);
  if (role_at(0) != Role::system) {
    context += role_at(1) == Role::input ? style.preamble_with_input : style.preamble;
  }
  for (size_t i = 0; i < turns.size(); ++i) {
    const std::string& text = turns[i].text;
    switch (turns[i].role) {
      case Role::system:
        context.append(style.before_system).append(text).append(style.after_system);
        break;
      case Role::user:
        context.append(style.before_user).append(text);
        if (role_at(i + 1) != Role::input) context.append(style.after_user);
        break;
      case Role::input:
        context.append(style.before_input).append(text).append(style.after_user);
        break;
      case Role::assistant:
        add_exchange(context.append(style.before_answer), text, row);
        add_end(answer_end_);
        context = style.after_end_token;
        break;
      case Role::text:
        add_exchange("", text, row);
        add_end(text_end_);
        break;
    }
  }
  return row;
}

}  // namespace detail

std::string choose_template(const Tokenizer& tokenizer, std::string_view asked) {
  return std::string(find_style(tokenizer, asked).name);
}

std::vector<int32_t> prompt_ids(const Tokenizer& tokenizer, std::string_view template_name,
                                std::string_view prompt) {
  // How a template's last line end is split can depend on whether a word follows, as one does in
  // training. A bare prompt is tokenized as typed.
  const bool is_bare = find_style(tokenizer, template_name).before_answer.empty();
  detail::RowTokens row =
      detail::ChatTemplate(tokenizer, template_name)
          .encode({{Role::user, std::string(prompt)}, {Role::assistant, is_bare ? "" : "A"}});
  row.ids.resize(std::find(row.counts.begin(), row.counts.end(), true) - row.counts.begin());
  if (row.ids.empty()) {
    const auto start = tokenizer.bos() ? tokenizer.bos() : end_of_text(tokenizer);
    if (!start)
      refuse("the prompt is empty and the tokenizer has no start token. Give a --prompt.");
    row.ids.push_back(*start);
  }
  return std::move(row.ids);
}

std::vector<int32_t> stop_ids(const Tokenizer& tokenizer, std::string_view template_name) {
  std::vector<int32_t> ids;
  for (const auto id :
       {detail::ChatTemplate(tokenizer, template_name).answer_end(), end_of_text(tokenizer)}) {
    if (id && (ids.empty() || ids.front() != id)) ids.push_back(*id);
  }
  return ids;
}

}  // namespace guardbit
