#include "engine/recipe.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <mutex>

#include "engine/error.h"
#include "engine/formats/defined.h"
#include "engine/roles.h"
#include "engine/text.h"

namespace guardbit {
namespace {

// Every place that an entry can set. A role names those whose parts include all of its own, so
// `matmul.wgrad` is two of them and `matmul.grad` another two.
struct Slot {
  std::string_view name;
  Format& (*in)(Formats&);
  /// Only a role with all of its parts names it.
  bool stands_apart = false;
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
    Slot{"accumulate.attention",  [](Formats& f) -> Format& { return f.attention.accumulate; }, true},
    Slot{"attention.query",       [](Formats& f) -> Format& { return f.attention.query; }},
    Slot{"attention.key",         [](Formats& f) -> Format& { return f.attention.key; }},
    Slot{"attention.value",       [](Formats& f) -> Format& { return f.attention.value; }},
    Slot{"attention.probabilities", [](Formats& f) -> Format& { return f.attention.probabilities; }},
    Slot{"attention.grad",        [](Formats& f) -> Format& { return f.attention.grad; }},
    Slot{"cache.key",             [](Formats& f) -> Format& { return f.cached_key; }},
    Slot{"cache.value",           [](Formats& f) -> Format& { return f.cached_value; }},
    Slot{"muon",                  [](Formats& f) -> Format& { return f.muon; }},
    Slot{"grads",                 [](Formats& f) -> Format& { return f.grads; }},
    Slot{"reduce",                [](Formats& f) -> Format& { return f.reduce; }},
    Slot{"moments.first",         [](Formats& f) -> Format& { return f.first_moment; }},
    Slot{"moments.second",        [](Formats& f) -> Format& { return f.second_moment; }},
};
// clang-format on

const std::vector<std::string> role_names{"weights", "frozen", "compute",    "residual",  "scores",
                                          "logits",  "matmul", "accumulate", "attention", "softmax",
                                          "cache",   "grads",  "reduce",     "moments",   "muon",
                                          "update",  "scale"};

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
    // The glob takes in the embedding and the head, which are a fifth of a small model's bytes.
    Preset{"w8a8", "fp32", "fp32", "fp32",
           "frozen=int8/block32/fp16,matmul=int8/block32,matmul.forward.weight=int8/block32/fp16,"
           "*:frozen=int8/block32/fp16,*:matmul=int8/block32,"
           "*:matmul.forward.weight=int8/block32/fp16"},
    Preset{"w4a8", "fp32", "fp32", "fp32",
           "*:frozen=int8/block32/fp16,*:matmul=int8/block32,"
           "*:matmul.forward.weight=int8/block32/fp16,frozen=int4/block32/fp16/mse,"
           "matmul=int8/block32,matmul.forward.weight=int4/block32/fp16/mse"},
    Preset{"fp8", "fp32", "bf16", "fp32", "matmul=e4m3/tensor,matmul.grad=e5m2/tensor"},
    Preset{"fp8-delayed", "fp32", "bf16", "fp32",
           "matmul=e4m3/history1024,matmul.grad=e5m2/history1024"},
    Preset{"deepseek-v3", "fp32", "bf16", "fp32",
           "moments=bf16,matmul=e4m3/block128,matmul.weight=e4m3/block128x128,"
           "matmul.wgrad.input=e4m3/block128/reuse,accumulate=h100/promote128"},
    Preset{"mxfp8", "fp32", "bf16", "fp32", "matmul=mxfp8"},
    Preset{"mxfp8-ceil", "fp32", "bf16", "fp32", "matmul=mxfp8/ceil"},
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
    if (slots[i].stands_apart && asked.size() < parts.size()) continue;
    if (asked[0] == parts[0] && std::all_of(asked.begin(), asked.end(), has)) found.push_back(i);
  }
  if (!found.empty()) return found;
  std::vector<std::string> refined;
  for (const Slot& slot : slots) {
    if (slot.name.starts_with(std::string(asked[0]) + '.')) refined.emplace_back(slot.name);
  }
  refuse("\"{}\" is not a role. {}", role, choices(role, refined.empty() ? role_names : refined));
}

template <class Enum>
Enum choice_of(std::string_view value, std::string_view what,
               const std::vector<std::string>& names) {
  const auto found = std::find(names.begin(), names.end(), value);
  if (found == names.end()) refuse("\"{}\" is not {}. {}", value, what, choices(value, names));
  return Enum(found - names.begin());
}

// Whether a format keeps to the tensors that `Reach` allows.
bool is_confined(const Format& f) { return is_scaled(f) || f.transform.reuse; }

// An option that is meant for some of a role's operands, as outliers are for the input, leaves the
// others as they would be without it.
Format with_options_for(std::string_view slot, Format f) {
  const Transform given = f.transform;
  if (slot != "matmul.forward.input") f.transform.outliers = 0;
  f.transform.reuse &= slot == "matmul.dgrad.weight" || slot == "matmul.wgrad.input";
  f.transform.smooth &= slot == "attention.key";
  return f.transform != given && f == int8 ? int8 : f;  // For its name.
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

AttentionFormats AttentionFormats::following(const Format& compute) {
  Format f = compute;
  if (is_stochastic(f)) f.rounding.mode = Rounding::nearest;
  return {f, f, f, f, f, wide_for(f)};
}

Formats Formats::all(const Format& f) {
  const Format wide = wide_for(f);
  const MatmulFormats operands{f, f, f, f, f, f};
  return {f,
          f,
          f,
          f,
          wide,
          wide,
          operands,
          wide,
          f,
          f,
          f,
          f,
          operands,
          UpdateRule::nearest,
          AttentionFormats::following(f),
          f,
          f,
          f};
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

// Every call of a module asks, and going through the entries would cost more than a small op.
struct Recipe::Resolved {
  std::mutex mutex;
  std::array<std::map<std::string, Formats, std::less<>>, 3> by_reach;
};

Recipe::Recipe(std::string_view text) : text_(trim(text)), resolved_(std::make_shared<Resolved>()) {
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
    entry.update =
        choice_of<UpdateRule>(entry.value, "an update rule", {"nearest", "stochastic", "kahan"});
  } else if (entry.role == "softmax") {
    entry.softmax = choice_of<SoftmaxOrder>(entry.value, "an order for softmax",
                                            {"whole", "flash", "flash-shifted"});
  } else {
    entry.slots = slots_of(entry.role);
    entry.format = detail::format_for(entry.role, entry.value);
  }
  // Replace an entry that this one hides, if none between them could be affected by the move.
  // A scaled format hides nothing: other tensors keep the role's previous value.
  const bool scaled = entry.format && is_confined(*entry.format);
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
  return with_tables_spelt_out(text);
}

bool Recipe::is_stochastic() const {
  return std::any_of(entries_.begin(), entries_.end(), [](const Entry& e) {
    return e.update == UpdateRule::stochastic || (e.format && guardbit::is_stochastic(*e.format));
  });
}

bool Recipe::has_history() const {
  return std::ranges::any_of(
      entries_, [](const Entry& e) { return e.format && e.format->scaling.history > 0; });
}

Formats Recipe::assigned(std::string_view path, Reach reach) const {
  Formats formats;
  for (const Entry& entry : entries_) {
    if (!entry.glob.empty() && !covers(entry.glob, path)) continue;
    formats.update = entry.update.value_or(formats.update);
    formats.attention.softmax = entry.softmax.value_or(formats.attention.softmax);
    const bool reaches = reach == Reach::always || (reach == Reach::named && !entry.glob.empty());
    if (!entry.format || (is_confined(*entry.format) && !reaches)) continue;
    for (const size_t slot : entry.slots)
      slots[slot].in(formats) = with_options_for(slots[slot].name, *entry.format);
  }
  // What presets leave unset follows `compute`. The sum of a linear layer waits for its operands.
  const AttentionFormats plain = AttentionFormats::following(formats.compute);
  for (const Slot& slot : slots) {
    Format& unset = slot.in(formats);
    if (!unset.name.empty() || slot.name == "accumulate") continue;
    unset = slot.name == "muon"                   ? (formats.wide() == fp64 ? fp64 : bf16)
            : slot.name == "accumulate.attention" ? plain.accumulate
            : slot.name.starts_with("attention")  ? plain.query
                                                  : formats.compute;
  }
  return formats;
}

Formats Recipe::at(std::string_view path, Reach reach) const {
  const std::lock_guard lock(resolved_->mutex);
  auto& known = resolved_->by_reach.at(size_t(reach));
  const auto found = known.find(path);
  return (found != known.end() ? found : known.emplace(path, resolve(path, reach)).first)->second;
}

Formats Recipe::resolve(std::string_view path, Reach reach) const {
  Formats formats = assigned(path, reach);
  bool has_scaled_operand = false, has_fp64_operand = false;
  for (const Slot& slot : slots) {
    if (!slot.name.starts_with("matmul")) continue;
    has_scaled_operand |= is_confined(slot.in(formats));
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
    if (!entry.glob.empty() && entry.glob != "*" &&
        std::none_of(paths.begin(), paths.end(), is_covered)) {
      refuse("recipe \"{}\": the glob \"{}\" matches no module. The nearest path is \"{}\".", text_,
             entry.glob, nearest(entry.glob, paths));
    }
  }
}

void Recipe::check_products(std::string_view path, Reach reach, bool has_adapter) const {
  const Formats formats = at(path, reach);
  std::string_view whose;
  try {
    detail::check_passes(formats.matmul, formats.accumulate);
    detail::check_attention(formats.attention);
    if (formats.wide() == fp64) detail::check_product(fp64, fp64, formats.accumulate);
    whose = "in LoRA's products, which no scaled format reaches, ";
    if (has_adapter) detail::check_passes(formats.unscaled_matmul, formats.accumulate);
  } catch (const InputError& error) {
    refuse("recipe \"{}\": {}{}", text_, whose, error.what());
  }
}

}  // namespace guardbit
