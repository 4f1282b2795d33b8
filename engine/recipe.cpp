#include "engine/recipe.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <charconv>

#include "engine/error.h"
#include "engine/roles.h"
#include "engine/text.h"

namespace guardbit {
namespace {

// Every place that an entry can set. A role names those whose parts include all of its own, so
// `matmul.wgrad` is two of them and `matmul.grad` another two.
struct Slot {
  std::string_view name;
  Format& (*in)(Formats&);
};

// clang-format off
constexpr std::array slots{
    Slot{"weights",               [](Formats& f) -> Format& { return f.weights; }},
    Slot{"frozen",                [](Formats& f) -> Format& { return f.frozen; }},
    Slot{"compute",               [](Formats& f) -> Format& { return f.compute; }},
    Slot{"residual",              [](Formats& f) -> Format& { return f.residual; }},
    Slot{"scores",                [](Formats& f) -> Format& { return f.scores; }},
    Slot{"logits",                [](Formats& f) -> Format& { return f.logits; }},
    Slot{"matmul.forward.input",  [](Formats& f) -> Format& { return f.matmul.forward_input; }},
    Slot{"matmul.forward.weight", [](Formats& f) -> Format& { return f.matmul.forward_weight; }},
    Slot{"matmul.dgrad.grad",     [](Formats& f) -> Format& { return f.matmul.dgrad_grad; }},
    Slot{"matmul.dgrad.weight",   [](Formats& f) -> Format& { return f.matmul.dgrad_weight; }},
    Slot{"matmul.wgrad.grad",     [](Formats& f) -> Format& { return f.matmul.wgrad_grad; }},
    Slot{"matmul.wgrad.input",    [](Formats& f) -> Format& { return f.matmul.wgrad_input; }},
    Slot{"accumulate",            [](Formats& f) -> Format& { return f.accumulate; }},
    Slot{"grads",                 [](Formats& f) -> Format& { return f.grads; }},
    Slot{"reduce",                [](Formats& f) -> Format& { return f.reduce; }},
    Slot{"moments.first",         [](Formats& f) -> Format& { return f.first_moment; }},
    Slot{"moments.second",        [](Formats& f) -> Format& { return f.second_moment; }},
};
// clang-format on

const std::vector<std::string> roles{"weights", "frozen", "compute",    "residual", "scores",
                                     "logits",  "matmul", "accumulate", "grads",    "reduce",
                                     "moments", "update", "scale"};

struct Preset {
  std::string_view name;
  // What is kept between steps, what flows through the model, and the model's residual stream.
  std::string_view state, narrow, residual;
  std::string_view more;
};

constexpr std::array preset_table{
    Preset{"fp64", "fp64", "fp64", "fp64", "scores=fp64,logits=fp64"},
    Preset{"fp32", "fp32", "fp32", "fp32"},
    Preset{"tf32", "fp32", "fp32", "fp32", "matmul=tf32"},
    Preset{"bf16-mixed", "fp32", "bf16", "fp32"},
    Preset{"fp16-mixed", "fp32", "fp16", "fp32", "scale=dynamic"},
    Preset{"bf16-true", "bf16", "bf16", "bf16"},
    Preset{"fp16-true", "fp16", "fp16", "fp16"},
    Preset{"int8", "fp32", "bf16", "fp32", "frozen=int8"},
    Preset{"nf4", "fp32", "bf16", "fp32", "frozen=nf4"},
    Preset{"llm-int8", "fp32", "fp16", "fp32",
           "scale=dynamic,frozen=int8,matmul.forward=int8/outliers6"},
    Preset{"fp8", "fp32", "bf16", "fp32", "matmul=e4m3/tensor,matmul.grad=e5m2/tensor"},
    Preset{"mxfp8", "fp32", "bf16", "fp32", "matmul=mxfp8"},
    Preset{"mxfp4", "fp32", "bf16", "fp32", "matmul=mxfp4"},
    Preset{"nvfp4", "fp32", "bf16", "fp32",
           "matmul=nvfp4,matmul.weight=nvfp4/block16x16,matmul.dgrad.grad=nvfp4/stochastic,"
           "matmul.wgrad.input=nvfp4/hadamard16,matmul.wgrad.grad=nvfp4/hadamard16/stochastic"},
};

// Lightning's spellings, in which a bare 16-bit name means mixed.
constexpr std::array<std::pair<std::string_view, std::string_view>, 10> aliases{{
    {"64", "fp64"},
    {"64-true", "fp64"},
    {"32", "fp32"},
    {"32-true", "fp32"},
    {"16", "fp16-mixed"},
    {"16-mixed", "fp16-mixed"},
    {"fp16", "fp16-mixed"},
    {"bf16", "bf16-mixed"},
    {"16-true", "fp16-true"},
    {"transformer-engine", "fp8"},
}};

std::string preset_entries(std::string_view given) {
  std::string name(own_format_name(lower_case(given)));
  for (const auto& [alias, meaning] : aliases) {
    if (name == alias) name = meaning;
  }
  for (const Preset& p : preset_table) {
    if (p.name != name) continue;
    return fmt::format(
        "weights={0},frozen={1},compute={1},residual={2},scores=fp32,logits=fp32,grads={0},"
        "reduce={0},moments={0},update=nearest,scale=none,{3}",
        p.state, p.narrow, p.residual, p.more);
  }
  if (name.find('=') != std::string::npos) {
    refuse("a recipe starts with a preset, as in \"bf16-mixed,{}\".", given);
  }
  refuse("\"{}\" is not a preset. {}", given, choices(name, Recipe::presets()));
}

std::vector<size_t> slots_of(std::string_view role) {
  const std::vector<std::string_view> asked = split(role, '.');
  std::vector<size_t> found;
  for (size_t i = 0; i < slots.size(); ++i) {
    const std::vector<std::string_view> parts = split(slots[i].name, '.');
    const auto has = [&](std::string_view part) {
      return std::find(parts.begin(), parts.end(), part) != parts.end();
    };
    if (asked[0] == parts[0] && std::all_of(asked.begin(), asked.end(), has)) found.push_back(i);
  }
  if (!found.empty()) return found;
  std::vector<std::string> refined;
  for (const Slot& slot : slots) {
    if (slot.name.starts_with(std::string(asked[0]) + '.')) refined.emplace_back(slot.name);
  }
  refuse("\"{}\" is not a role. {}", role, choices(role, refined.empty() ? roles : refined));
}

UpdateRule update_for(std::string_view value) {
  const std::vector<std::string> names{"nearest", "stochastic", "kahan"};
  const auto found = std::find(names.begin(), names.end(), value);
  if (found == names.end())
    refuse("\"{}\" is not an update rule. {}", value, choices(value, names));
  return UpdateRule(found - names.begin());
}

void check_passes(const MatmulFormats& m, const Format& accumulate) {
  detail::check_product(m.forward_input, m.forward_weight, accumulate);
  detail::check_product(m.dgrad_grad, m.dgrad_weight, accumulate);
  detail::check_product(m.wgrad_grad, m.wgrad_input, accumulate);
}

LossScaling scaling_for(std::string_view value) {
  if (value == "none") return {};
  if (value == "dynamic") return {.dynamic = true, .initial = 65536};
  double scale = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), scale);
  if (error != std::errc() || end != value.end() || !(scale >= 0x1p-64 && scale <= 0x1p64)) {
    refuse("the scale \"{}\" must be none, dynamic, or a number from 2^-64 to 2^64.", value);
  }
  return {.initial = scale};
}

// A glob covers what is inside the module that it names, so it is tried on each prefix of the path.
bool covers(const std::string& glob, std::string_view path) {
  for (std::string prefix(path); !prefix.empty();) {
    if (fnmatch(glob.c_str(), prefix.c_str(), 0) == 0) return true;
    const size_t dot = prefix.rfind('.');
    prefix.resize(dot == std::string::npos ? 0 : dot);
  }
  return false;
}

}  // namespace

Formats Formats::all(const Format& f) {
  const Format wide = wide_for(f);
  const MatmulFormats operands{f, f, f, f, f, f};
  return {f, f, f, f, wide, wide, operands, wide, f, f, f, f, operands};
}

std::vector<Format> Formats::of(std::string_view role) const {
  Formats own = *this;
  std::vector<Format> found;
  for (const size_t slot : slots_of(role)) found.push_back(slots[slot].in(own));
  return found;
}

std::vector<std::string> Recipe::presets() {
  std::vector<std::string> names;
  names.reserve(preset_table.size());
  for (const Preset& preset : preset_table) names.emplace_back(preset.name);
  return names;
}

Recipe::Recipe(std::string_view text) : text_(trim(text)) {
  constexpr size_t longest = 1 << 16;
  if (text.size() > longest) {
    refuse("the recipe has {} characters, and the limit is {}. Use globs.", text.size(), longest);
  }
  try {
    const size_t comma = std::min(text.find(','), text.size());
    const std::string all =
        preset_entries(trim(text.substr(0, comma))) + std::string(text.substr(comma));
    for (const std::string_view entry : split(all, ',')) {
      if (!entry.empty()) add(entry);
    }
  } catch (const InputError& error) {
    refuse("recipe \"{}\": {}", text_, error.what());
  }
}

void Recipe::add(std::string_view text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string_view::npos) {
    refuse("\"{}\" is not an entry. Write role=value or GLOB:role=value, such as frozen=int8.",
           text);
  }
  const size_t colon = text.rfind(':', equals);
  const size_t start = colon == std::string_view::npos ? 0 : colon + 1;
  Entry entry{.glob = std::string(start > 0 ? trim(text.substr(0, colon)) : ""),
              .role = lower_case(trim(text.substr(start, equals - start))),
              .value = lower_case(trim(text.substr(equals + 1)))};
  if (start > 0 && entry.glob.empty()) refuse("\"{}\" has no glob before its colon.", text);
  if (entry.role == "scale") {
    if (start > 0) refuse("a run has one loss scale, so \"{}\" can have no glob.", text);
    scaling_ = scaling_for(entry.value);
  } else if (entry.role == "update") {
    entry.update = update_for(entry.value);
  } else {
    entry.slots = slots_of(entry.role);
    entry.format = detail::format_for(entry.role, entry.value);
  }
  // Replace an entry that this one hides, if none between them could be affected by the move.
  // A scaled format hides nothing: other tensors keep the role's previous value.
  const bool scaled = entry.format && is_scaled(*entry.format);
  for (auto earlier = entries_.rbegin(); !scaled && earlier != entries_.rend(); ++earlier) {
    if (split(earlier->role, '.')[0] != split(entry.role, '.')[0]) continue;
    if (earlier->role != entry.role || earlier->glob != entry.glob) break;
    *earlier = std::move(entry);
    return;
  }
  entries_.push_back(std::move(entry));
}

std::string Recipe::spelled_out() const {
  std::string text = "fp32";  // Any preset would do: the entries set every role that one sets.
  for (const Entry& e : entries_) {
    text += fmt::format(",{}{}{}={}", e.glob, e.glob.empty() ? "" : ":", e.role, e.value);
  }
  return text;
}

bool Recipe::is_stochastic() const {
  return std::any_of(entries_.begin(), entries_.end(), [](const Entry& e) {
    return e.update == UpdateRule::stochastic || (e.format && guardbit::is_stochastic(*e.format));
  });
}

Formats Recipe::assigned(std::string_view path, Reach reach) const {
  Formats formats;
  for (const Entry& entry : entries_) {
    if (!entry.glob.empty() && !covers(entry.glob, path)) continue;
    formats.update = entry.update.value_or(formats.update);
    const bool reaches = reach == Reach::always || (reach == Reach::named && !entry.glob.empty());
    if (!entry.format || (is_scaled(*entry.format) && !reaches)) continue;
    for (const size_t slot : entry.slots) slots[slot].in(formats) = *entry.format;
  }
  // Presets leave only `matmul` and `accumulate` unset. They follow `compute`.
  for (const Slot& slot : slots) {
    if (!slot.name.starts_with("matmul")) continue;
    Format& operand = slot.in(formats);
    if (operand.name.empty()) operand = formats.compute;
    if (slot.name == "matmul.forward.input" || operand.transform.outliers == 0) continue;
    operand.transform.outliers = 0;
    if (operand == int8) operand = int8;  // For its name.
  }
  return formats;
}

Formats Recipe::at(std::string_view path, Reach reach) const {
  Formats formats = assigned(path, reach);
  bool has_scaled_operand = false, has_fp64_operand = false;
  for (const Slot& slot : slots) {
    if (!slot.name.starts_with("matmul")) continue;
    has_scaled_operand |= is_scaled(slot.in(formats));
    has_fp64_operand |= wide_for(slot.in(formats)) == fp64;
  }
  formats.unscaled_matmul =
      has_scaled_operand ? assigned(path, Reach::none).matmul : formats.matmul;
  if (formats.accumulate.name.empty())
    formats.accumulate = has_fp64_operand ? fp64 : formats.wide();
  return formats;
}

void Recipe::check(std::span<const std::string> paths) const {
  check_globs(paths);
  for (const std::string& path : paths) check_products(path, Reach::always, false);
}

void Recipe::check_globs(std::span<const std::string> paths) const {
  for (const Entry& entry : entries_) {
    const auto is_covered = [&](const std::string& path) { return covers(entry.glob, path); };
    if (!entry.glob.empty() && std::none_of(paths.begin(), paths.end(), is_covered)) {
      refuse("recipe \"{}\": the glob \"{}\" matches no module. The nearest path is \"{}\".", text_,
             entry.glob, nearest(entry.glob, paths));
    }
  }
}

void Recipe::check_products(std::string_view path, Reach reach, bool has_adapter) const {
  const Formats formats = at(path, reach);
  std::string_view whose;
  try {
    check_passes(formats.matmul, formats.accumulate);
    if (formats.wide() == fp64) detail::check_product(fp64, fp64, formats.accumulate);
    whose = "in LoRA's products, which no scaled format reaches, ";
    if (has_adapter) check_passes(formats.unscaled_matmul, formats.accumulate);
  } catch (const InputError& error) {
    refuse("recipe \"{}\": {}{}", text_, whose, error.what());
  }
}

}  // namespace guardbit
