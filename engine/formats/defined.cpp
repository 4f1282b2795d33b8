#include "engine/formats/defined.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <list>
#include <map>
#include <mutex>

#include "engine/error.h"
#include "engine/text.h"

namespace guardbit {
namespace {

// A Format points at its table or function, so both last as long as the process.
struct Registry {
  std::mutex mutex;
  std::list<Levels> tables;
  std::list<RoundingFunction> functions;
  std::map<std::string, Format, std::less<>> named;
};

Registry& registry() {
  static Registry& forever = *new Registry;
  return forever;
}

Format table_of(const std::vector<double>& given) {
  if (given.size() < 2 || given.size() > Levels::most)
    refuse("a table has 2 to {} levels, not {}.", Levels::most, given.size());
  Levels table{int(given.size())};
  const std::span levels(table.values.data(), given.size());
  // Adding zero makes -0 the same level as 0.
  std::ranges::transform(given, levels.begin(), [](double level) { return float(level) + 0.0F; });
  if (!std::ranges::all_of(levels, [](float level) { return std::fabs(level) < 0x1p126F; }))
    refuse("a table's levels must be finite, and below 2^126 in size.");
  std::ranges::sort(levels);
  if (const auto twin = std::ranges::adjacent_find(levels); twin != levels.end())
    refuse("a table has the level {} twice, once rounded to fp32.", *twin);
  if (levels.back() <= 0) refuse("a table needs a positive level.");

  const std::lock_guard lock(registry().mutex);
  std::list<Levels>& tables = registry().tables;
  auto kept = std::ranges::find(tables, table);
  if (kept == tables.end()) kept = tables.insert(kept, table);
  const auto bits = int(std::bit_width(given.size() - 1));
  return {.grid = {0, int8_t(bits - 1), Specials::none, 0, &*kept}};
}

std::optional<Format> defined(std::string_view name) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().named.find(name);
  return found != registry().named.end() ? std::optional(found->second) : std::nullopt;
}

bool is_built_in(const std::string& name) {
  if (defined(name)) return false;
  try {
    return !parse_format(name).name.empty();
  } catch (const InputError&) {
    return false;
  }
}

void define(std::string_view given, const Format& format) {
  const std::string name = lower_case(given);
  const auto is_letter = [](char c) { return c >= 'a' && c <= 'z'; };
  const auto fits = [&](char c) {
    return is_letter(c) || (c >= '0' && c <= '9') || c == '_' || c == '-';
  };
  if (name.empty() || name.size() > 64 || !is_letter(name[0]) || !std::ranges::all_of(name, fits)) {
    refuse(
        "define_format: \"{}\" cannot name a format. Use up to 64 letters, digits, - and _, with a "
        "letter first.",
        given);
  }
  // The last ones are values of other roles, which spelling a recipe out must leave alone.
  const std::array words{"nearest", "stochastic", "kahan", "none",
                         "dynamic", "whole",      "flash", "flash-shifted"};
  if (is_built_in(name) || std::ranges::count(words, name) > 0)
    refuse("define_format: \"{}\" has a meaning already. Choose another name.", given);
  const std::lock_guard lock(registry().mutex);
  registry().named[name] = format;
}

}  // namespace

void define_format(std::string_view name, const std::vector<double>& levels) {
  define(name, table_of(levels));
}

void define_format(std::string_view name, std::function<Tensor(const Tensor&)> round) {
  Format format{.grid = fp32.grid, .scaling = {Scaling::tensor}};
  {
    const std::lock_guard lock(registry().mutex);
    registry().functions.push_back({std::string(name), std::move(round)});
    format.function = &registry().functions.back();
  }
  define(name, format);
}

std::string with_tables_spelt_out(std::string_view text) {
  std::string all;
  for (size_t begin = 0, end = 0; begin <= text.size(); begin = end + 1) {
    end = std::min(text.find(',', begin), text.size());
    const std::string_view entry = text.substr(begin, end - begin);
    // An entry with no "=" is a preset, and gives an empty name.
    const size_t value = entry.find('=') < entry.size() ? entry.rfind('=') + 1 : entry.size();
    const std::string_view name = trim(entry.substr(value, entry.find('/', value) - value));
    const std::optional<Format> format = defined(lower_case(name));
    std::string spelt(entry);
    if (format && is_table(*format)) {
      const std::span levels(format->grid.levels->values.data(), format->grid.levels->count);
      spelt.insert(name.end() - entry.begin(), fmt::format(":{}", fmt::join(levels, ":")));
    }
    all += (begin > 0 ? "," : "") + spelt;
  }
  return all;
}

std::optional<Format> detail::own_format(std::string_view name) {
  const size_t colon = name.find(':');
  if (colon == std::string_view::npos) return defined(name);
  std::vector<double> levels;
  for (const std::string_view text : split(name.substr(colon + 1), ':')) {
    const char* const digits = text.begin() + (text.starts_with('+') ? 1 : 0);
    // Straight to fp32, which is what spelling a table out writes.
    float level = 0;
    const auto [end, error] = std::from_chars(digits, text.end(), level);
    if (error != std::errc() || end != text.end())
      refuse("the level \"{}\" is not a number. Write a table as levels:-1:0:1.", text);
    levels.push_back(level);
  }
  return table_of(levels);
}

Tensor detail::rounded_by_function(const Tensor& x, const Format& format) {
  const Format wide = wide_for(x.format());
  const Tensor copy = Tensor::empty(x.shape(), wide);
  copy.assign(x);
  const Tensor result = format.function->round(copy);
  if (!result || result.shape() != x.shape() || !is_floating(result.format())) {
    refuse(
        "the function of the format \"{}\" was given the shape {}, and returned {}. It must "
        "return floating values of the same shape.",
        format.function->name, to_string(x.shape()),
        result ? fmt::format("the shape {}", to_string(result.shape())) : "no tensor");
  }
  // A copy, since the function may use its result's memory again.
  Tensor out = Tensor::empty(x.shape(), wide, x.device());
  out.assign(result);
  return out;
}

}  // namespace guardbit
