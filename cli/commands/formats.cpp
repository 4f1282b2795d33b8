// The `formats` command.

#include "lab/formats.h"

#include <cfenv>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/formats/names.h"
#include "engine/parallel.h"

namespace guardbit::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

void print(const Table& table) {
  std::vector<size_t> widths(table[0].size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : table) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) line += fmt::format("{:{}}", row[i], widths[i] + 2);
    fmt::print("{}\n", line.erase(line.find_last_not_of(' ') + 1));
  }
}

std::string brief(double x) { return fmt::format("{:.5g}", x); }
std::string percent(double share) { return fmt::format("{:.3g}%", 100 * share); }

double number_from(const std::string& text, int direction = FE_TONEAREST) {
  char* end = nullptr;
  std::fesetround(direction);
  const double number = std::strtod(text.c_str(), &end);
  std::fesetround(FE_TONEAREST);
  if (text.empty() || *end != '\0') {
    refuse("--round: \"{}\" is not a number. Write it as 0.1, 1e-8, 0x1p-14, inf or nan.", text);
  }
  return number;
}

// The nearest double may be a tie of a narrower format, which the text was not. The neighbour whose
// last bit is odd never is, so rounding it gives what one rounding of the text would.
double rounded_to_odd(const std::string& text) {
  const double below = number_from(text, FE_DOWNWARD);
  return math::to_bits(below) % 2 == 1 ? below : number_from(text, FE_UPWARD);
}

Table describe(const std::vector<Format>& formats, Json& json) {
  Table table{{"format", "bits", "largest", "least normal", "least", "step at 1", "specials",
               "scale", "memory"}};
  for (const Format& format : formats) {
    const FormatFacts f = facts_of(format);
    table.push_back({std::string(format.name), brief(f.bits), brief(f.largest),
                     brief(f.smallest_normal), brief(f.smallest), brief(f.spacing), f.specials,
                     f.scale, f.memory});
    json["formats"].push_back({{"name", format.name},
                               {"bits", f.bits},
                               {"largest", f.largest},
                               {"smallest_normal", f.smallest_normal},
                               {"smallest", f.smallest},
                               {"spacing", f.spacing},
                               {"specials", f.specials},
                               {"scale", f.scale},
                               {"memory", f.memory}});
  }
  return table;
}

Table round_all(const std::vector<Format>& formats, const Options& o, Json& json) {
  Table table{{"format", "number", "rounds to", "error", "bits", ""}};
  for (size_t i = 0; i < formats.size(); ++i) {
    const bool is_double = formats[i].grid.fraction_bits == fp64.grid.fraction_bits;
    std::vector<double> numbers;
    numbers.reserve(o.numbers.size());
    for (const std::string& text : o.numbers) {
      numbers.push_back(is_double ? number_from(text) : rounded_to_odd(text));
    }
    Json& entry = json["formats"][i];
    auto text = o.numbers.begin();
    for (RoundedNumber& r : round_numbers(numbers, formats[i], {uint64_t(o.settings.seed)})) {
      r.given = number_from(*text++);
      const double error = r.value == r.given ? 0 : std::fabs((r.value - r.given) / r.given);
      table.push_back({std::string(formats[i].name), fmt::to_string(r.given),
                       fmt::to_string(r.value), std::isfinite(error) ? percent(error) : "", r.bits,
                       is_scaled(formats[i]) && !r.bits.empty()
                           ? fmt::format("{} x {}", brief(r.code), brief(r.scale))
                           : ""});
      entry["values"].push_back(r.value);
      entry["codes"].push_back(r.bits);
    }
  }
  json["values"] = Json(json["formats"][0]["values"]);
  return table;
}

Table measure(const std::vector<Format>& formats, Settings& s, Json& json) {
  const Assembly a = assemble(s, Fetch::all);
  if (!a.is_pretrained) say("This model has no weights, so these are random ones.");
  const std::vector<WeightError> errors = weight_errors(*a.model, formats, {uint64_t(s.seed)});
  Table table{{"format", "bits", "error", "to zero", "overflowed", "worst", "in"}};
  for (size_t i = 0; i < formats.size(); ++i) {
    const WeightError& e = errors[i];
    table.push_back({std::string(formats[i].name), brief(facts_of(formats[i]).bits),
                     percent(e.error), percent(e.flushed), percent(e.overflowed),
                     percent(e.worst_error), e.worst});
    json["formats"][i].update({{"error", e.error},
                               {"flushed", e.flushed},
                               {"overflowed", e.overflowed},
                               {"worst_error", e.worst_error},
                               {"worst", e.worst}});
  }
  return table;
}

}  // namespace

int formats_command(Options& o) {
  check(o.settings);
  if (o.settings.threads) set_thread_count(int(*o.settings.threads));
  std::vector<Format> formats;
  formats.reserve(o.formats.size());
  for (const std::string& name : o.formats) formats.push_back(parse_format(name));
  for (const NamedFormat& row : named_formats) {
    if (o.formats.empty()) formats.push_back(parse_format(row.name));
  }
  for (const Format& format : formats) {
    if (format.accumulator.core == Core::none) continue;
    refuse("{0} is a way to sum, and not a number format. Use it as accumulate={0}.", format.name);
  }

  Json json{{"values", Json::array()}};
  std::vector<Table> tables{describe(formats, json)};
  if (o.has("round") || o.has("model")) tables.clear();
  if (o.has("round")) tables.push_back(round_all(formats, o, json));
  if (o.has("model")) tables.push_back(measure(formats, o.settings, json));
  if (o.json) {
    fmt::print("{}\n", json.dump());
    return 0;
  }
  for (const Table& table : tables) print(table);
  if (!o.has("round") && !o.has("model")) {
    fmt::print(
        "\nRanges are before the scale. A stored format takes its true width. A packed one does so "
        "for frozen\nweights, and is otherwise simulated: its values are exact, and kept in "
        "fp32.\n");
  }
  return 0;
}

}  // namespace guardbit::cli
