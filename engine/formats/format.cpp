// Reads `FORMAT{/option}`.

#include "engine/formats/format.h"

#include <bit>
#include <charconv>
#include <mutex>
#include <optional>
#include <set>

#include "engine/error.h"
#include "engine/formats/defined.h"
#include "engine/formats/names.h"
#include "engine/formats/tensor_core.h"
#include "engine/text.h"

namespace guardbit {
namespace {

// Room for a table of 256 levels.
constexpr size_t longest_name = 8192;

// clang-format off
constexpr auto foreign_names = std::to_array<NamedFormat>({
    {"float64",            "fp64"},
    {"double",             "fp64"},
    {"float32",            "fp32"},
    {"float16",            "fp16"},
    {"half",               "fp16"},
    {"bfloat16",           "bf16"},
    {"float8_e3m4",        "e3m4"},
    {"float8_e4m3",        "e4m3/ieee"},
    {"float8_e4m3fn",      "e4m3"},
    {"float8_e4m3fnuz",    "e4m3/fnuz"},
    {"float8_e4m3b11fnuz", "e4m3/fnuz/bias11"},
    {"float8_e5m2",        "e5m2"},
    {"float8_e5m2fnuz",    "e5m2/fnuz"},
    {"float8_e8m0fnu",     "e8m0"},
    {"float6_e2m3fn",      "e2m3"},
    {"float6_e3m2fn",      "e3m2"},
    {"float4_e2m1fn",      "e2m1"},
});
// clang-format on

// A Format borrows its name, so that kernels can copy it.
std::string_view lasting(const std::string& name) {
  static std::mutex mutex;
  static auto& names = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return *names.insert(name).first;
}

// Takes `word` and the number after it off the front of `text`.
std::optional<int> take(std::string_view& text, std::string_view word) {
  if (!text.starts_with(word)) return {};
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin() + word.size(), text.end(), number);
  if (error != std::errc()) return {};
  text = {end, text.end()};
  return number;
}

std::optional<int> number_after(std::string_view word, std::string_view text) {
  const std::optional<int> number = take(text, word);
  return text.empty() ? number : std::nullopt;
}

int within(std::string_view what, int value, int least, int most) {
  if (value < least || value > most) {
    refuse("{} is {}, and must be from {} to {}.", what, value, least, most);
  }
  return value;
}

// Quantiles of the normal distribution, as Dettmers et al. tabulate them.
constexpr Levels nf4_levels{
    16,
    {-1.0F, -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
     0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F, 0.44070983F, 0.562617F, 0.72295684F, 1.0F}};

Format elements_named(std::string_view name) {
  if (name == "nf4") return {.grid = {0, 3, Specials::none, 0, &nf4_levels}};
  if (const std::optional<Format> own = detail::own_format(name)) return *own;
  if (const std::optional<int> bits = number_after("int", name)) {
    return {.grid = {0, int8_t(within("an integer's width", *bits, 2, 16) - 1), Specials::none},
            .scaling = {Scaling::row}};
  }
  if (const std::optional<int> bits = number_after("uint", name)) {
    return {.grid = {0, int8_t(within("an integer's width", *bits, 1, 16)), Specials::positive},
            .scaling = {Scaling::row}};
  }
  std::string_view rest = name;
  if (const std::optional<int> exponent = take(rest, "e")) {
    if (const std::optional<int> fraction = number_after("m", rest)) {
      if (name == "e11m52") return fp64;
      // Values are simulated in fp32 or fp64, so no format can have a longer range than fp64's.
      within("the number of exponent bits", *exponent, 2, 11);
      within("the number of fraction bits", *fraction, 0, 31 - *exponent);
      return {.grid = {int8_t(*exponent), int8_t(*fraction),
                       name == "e8m0" ? Specials::positive : Specials::ieee}};
    }
  }
  for (const CoreModel& model : core_models) {
    if (name == name_of(model.core)) return {.grid = fp32.grid, .accumulator = {model.core}};
  }
  std::vector<std::string> names;
  names.reserve(named_formats.size());
  for (const NamedFormat& row : named_formats) names.emplace_back(row.name);
  refuse(
      "\"{}\" is not a format. {} So are any eXmY of up to 32 bits, intN and uintN of up to 16, "
      "and a table such as levels:-1:0:1.",
      name, choices(name, names));
}

struct Switch {
  std::string_view name;
  void (*set)(Format&);
  bool floats_only = false;
};

void set_specials(Format& f, Specials specials) {
  f.grid.specials = specials;
  f.grid.extra_bias = specials == Specials::unsigned_zero ? 1 : 0;
}

// With fewer exponent bits than fp16, a scale cannot span real tensors alone.
void set_scale(Format& f, int exponent_bits, int fraction_bits) {
  f.scaling.rule = exponent_bits < 5 ? ScaleRule::nested : ScaleRule::nearest;
  f.scaling.exponent_bits =
      int8_t(within("a scale's number of exponent bits", exponent_bits, 2, 8));
  f.scaling.fraction_bits = int8_t(
      within("a scale's number of fraction bits", fraction_bits, 0, exponent_bits < 5 ? 10 : 23));
}

// clang-format off
constexpr auto switches = std::to_array<Switch>({
    {"nearest",    [](Format& f) { f.rounding.mode = Rounding::nearest; }},
    {"zero",       [](Format& f) { f.rounding.mode = Rounding::zero; }},
    {"stochastic", [](Format& f) { f.rounding.mode = Rounding::stochastic, f.scaling.headroom = false; }},
    {"unbiased",   [](Format& f) { f.rounding.mode = Rounding::stochastic, f.scaling.headroom = true; }},
    {"saturate",   [](Format& f) { f.rounding.saturate = true; }},
    {"ftz",        [](Format& f) { f.rounding.flush = true; }, true},
    {"ieee",       [](Format& f) { set_specials(f, Specials::ieee); }, true},
    {"fn",         [](Format& f) { set_specials(f, Specials::nan_only); }, true},
    {"fnuz",       [](Format& f) { set_specials(f, Specials::unsigned_zero); }, true},
    {"finite",     [](Format& f) { set_specials(f, Specials::none); }, true},
    {"tensor",     [](Format& f) { f.scaling.extent = Scaling::tensor, f.scaling.length = 0; }},
    {"row",        [](Format& f) { f.scaling.extent = Scaling::row, f.scaling.length = 0; }},
    {"fp32",       [](Format& f) { set_scale(f, 8, 23); }},
    {"fp16",       [](Format& f) { set_scale(f, 5, 10); }},
    {"bf16",       [](Format& f) { set_scale(f, 8, 7); }},
    {"e8m0",       [](Format& f) { if (f.scaling.rule != ScaleRule::e8m0_ceil) f.scaling.rule = ScaleRule::e8m0_floor; }},
    {"floor",      [](Format& f) { f.scaling.rule = ScaleRule::e8m0_floor; }},
    {"ceil",       [](Format& f) { f.scaling.rule = ScaleRule::e8m0_ceil; }},
    {"4over6",     [](Format& f) { f.scaling.search = Search::four_over_six; }},
    {"mse",        [](Format& f) { f.scaling.search = Search::mse; }},
    {"zeropoint",  [](Format& f) { f.scaling.zero_point = true; }},
    {"reuse",      [](Format& f) { f.transform.reuse = true; }},
    {"smooth",     [](Format& f) { f.transform.smooth = true; }},
    {"hadamard",   [](Format& f) { f.transform.hadamard = 16; }},
    {"outliers",   [](Format& f) { f.transform.outliers = 6; }},
});
// clang-format on

void set_block(Format& f, int length, std::string_view rest) {
  f.scaling.length = int16_t(within("a block's length", length, 2, 16384));
  f.scaling.extent = rest.empty() ? Scaling::block : Scaling::tile;
  if (!rest.empty() && number_after("x", rest) != length) {
    refuse("a block in two dimensions is square. Write block{0}x{0}.", length);
  }
}

// `bias` waits for the end, since an option for the special values sets it too.
void set_option(Format& f, std::string_view option, std::optional<int>& bias) {
  std::vector<std::string> names{"block32",    "block16x16", "bias7",
                                 "promote128", "e4m3",       "history1024"};
  for (const Switch& known : switches) {
    names.emplace_back(known.name);
    if (known.name != option) continue;
    if (known.floats_only && f.grid.exponent_bits == 0) {
      refuse("\"{}\" is an option of floating-point formats only. Leave it out.", option);
    }
    return known.set(f);
  }
  std::string_view rest = option;
  if (const auto length = take(rest, "block")) return set_block(f, *length, rest);
  if (const auto exponent = take(rest, "e")) {
    if (const auto fraction = number_after("m", rest)) return set_scale(f, *exponent, *fraction);
  }
  if (const auto steps = number_after("history", option)) {
    f.scaling.history = int16_t(within("a history's length", *steps, 1, 16384));
    f.scaling.extent = Scaling::tensor, f.scaling.length = 0;
  } else if (const auto terms = number_after("promote", option)) {  // NOLINT(*-branch-clone)
    f.accumulator.promote = within("the promotion interval", *terms, 1, 1 << 20);
  } else if (const auto size = number_after("outliers", option)) {
    f.transform.outliers = int16_t(within("the outliers' threshold", *size, 1, 16384));
  } else if (const auto order = number_after("hadamard", option)) {
    f.transform.hadamard = int16_t(within("a rotation's length", *order, 2, 256));
    if (!std::has_single_bit(unsigned(*order))) refuse("a rotation's length is a power of two.");
  } else if (const auto given = number_after("bias", option); given && f.grid.exponent_bits > 0) {
    bias = within("the bias", *given, 0, (1 << f.grid.exponent_bits) - 1);
  } else {
    refuse("\"{}\" is not an option. {}", option, choices(option, names));
  }
}

bool fits(const Format& f, const Format& in) {
  return f.grid.exponent_bits == 0 ||
         (f.grid.fraction_bits <= in.grid.fraction_bits && max_exponent(f) <= max_exponent(in) &&
          min_exponent(f) >= min_exponent(in));
}

void check_scaling(const Format& f) {
  const Scaling& s = f.scaling;
  const bool searches = s.search != Search::none;
  if (s.search == Search::four_over_six &&
      (s.length == 0 || f.grid != Grid{2, 1, Specials::none})) {
    refuse("4over6 chooses between e2m1's two largest values, block by block. Use nvfp4/4over6.");
  }
  if (s.zero_point && (!is_integer(f) || s.rule == ScaleRule::nested)) {
    refuse(
        "a zero point needs an integer with one level of scales, as in int4/block128/zeropoint.");
  }
  if (s.zero_point && s.headroom && code_bits(f) == 1)
    refuse("one bit has no step to spare as headroom for a zero point. Use /stochastic.");
  if (s.zero_point && f.rounding.mode == Rounding::zero)
    refuse("a zero point moves the code that /zero would round toward. Leave one out.");
  if (s.history > 0 &&
      (s.extent != Scaling::tensor || s.rule == ScaleRule::nested || searches || s.zero_point)) {
    refuse(
        "a history keeps only the tensor's maximum, as in e4m3/history1024. Leave out the rest.");
  }
  if (s.headroom && (s.history > 0 || s.search == Search::mse))
    refuse("a scale from a history or from /mse can clip, which biases the mean. Use /stochastic.");
  if (f.transform.outliers > 0 && (searches || s.zero_point || s.history > 0))
    refuse("outliers need the plain scale of the largest magnitude, as in int8/outliers6.");
}

void check(const Format& f) {
  if (f.grid.specials == Specials::positive && !is_integer(f) &&
      (is_scaled(f) || f.transform.hadamard > 0)) {
    refuse("e8m0 has no sign, so it can be a scale, as in e4m3/block32/e8m0, but cannot take one.");
  }
  if (!fits(f, fp64)) refuse("its range is longer than fp64's. Use fewer exponent bits.");
  if (is_scaled(f) && !fits(f, fp32)) refuse("a scaled format must fit in fp32.");
  if (!is_scaled(f) &&
      (f.scaling != Scaling{.headroom = f.scaling.headroom} || f.transform.outliers > 0)) {
    refuse("it has no scale yet. Add /tensor, /row or /block32.");
  }
  check_scaling(f);
  if (f.transform.outliers > 0 && f.transform.hadamard > 0)
    refuse("take either outliers or hadamard, not both.");
  if (f.accumulator.core == Core::none) return;
  Format plain = f;
  plain.accumulator = {};
  if (plain != fp32) refuse("a GPU's only option is promotion, as in h100/promote128.");
}

Storage storage_for(Format f) {
  const bool deterministic = !is_stochastic(f);
  // These options act before or after the rounding, and leave the values as they are.
  f.transform = {.hadamard = is_scaled(f) ? f.transform.hadamard : int16_t{0}};
  f.accumulator.promote = 0;
  if (!deterministic) f.rounding.mode = Rounding::nearest;
  for (const Format& stored : {fp16, bf16, int8}) {
    f.storage = stored.storage;
    if (f == stored && (deterministic || stored != int8)) return stored.storage;
  }
  if (is_scaled(f)) return Storage::packed;
  return fits(f, fp32) ? Storage::f32 : Storage::f64;
}

// Whether a block's largest values can lie beyond the codes, unless its scale leaves headroom.
bool can_clip(const Format& f) {
  const Levels* table = f.grid.levels;
  if (table != nullptr && table->values[0] != -table->values[table->count - 1]) return is_scaled(f);
  return f.scaling.zero_point ||
         (f.scaling.rule != ScaleRule::e8m0_ceil && scale_format(f).grid != fp32.grid);
}

Format parse(const std::vector<std::string_view>& given) {
  std::vector<std::string_view> parts{given[0]};
  for (const NamedFormat& row : named_formats) {
    if (row.name == given[0]) parts = split(row.meaning, '/');
  }
  parts.insert(parts.end(), given.begin() + 1, given.end());

  Format f = elements_named(parts[0]);
  std::optional<int> bias;
  for (size_t i = 1; i < parts.size(); ++i) {
    if (f.function != nullptr && !parts[i].starts_with("hadamard") && parts[i] != "reuse" &&
        parts[i] != "smooth") {
      refuse("a function does its own scaling and rounding, so it cannot take /{}.", parts[i]);
    }
    set_option(f, parts[i], bias);
  }
  if (bias) f.grid.extra_bias = int16_t(f.grid.extra_bias + *bias - exponent_bias(f));
  f.scaling.headroom &= is_stochastic(f);
  check(f);
  // These saturate anyway.
  if (is_scaled(f) || f.grid.specials == Specials::none) f.rounding.saturate = false;
  // A power of two has one spelling, whatever scale it replaced.
  if (scale_format(f).grid.specials == Specials::positive)
    f.scaling.exponent_bits = 8, f.scaling.fraction_bits = 0;
  f.scaling.headroom &= can_clip(f);
  f.storage = storage_for(f);
  return f;
}

}  // namespace

std::string_view own_format_name(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(6);
  for (const auto& [foreign, own] : foreign_names) {
    if (name == foreign) return own;
  }
  return name;
}

Format parse_format(std::string_view text) {
  if (text.size() > longest_name) {
    refuse("a format has {} characters, and the limit is {}.", text.size(), longest_name);
  }
  std::string name = lower_case(trim(text));
  const std::string first = name.substr(0, name.find('/'));
  name.replace(0, first.size(), own_format_name(first));
  const std::vector<std::string_view> parts = split(name, '/');
  Format format;
  try {
    format = parse(parts);
  } catch (const InputError& error) {
    if (std::string_view(error.what()).starts_with('"')) throw;
    refuse("\"{}\": {}", name, error.what());
  }
  for (const Format& known : {fp64, fp32, tf32, fp16, bf16, int8}) {
    if (format == known) return known;
  }
  format.name = lasting(name);
  return format;
}

}  // namespace guardbit
