#include "lab/lessons/board.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/text.h"
#include "io/json.h"

namespace guardbit {
namespace {

constexpr size_t line_width = 80, name_width = 30;

size_t width_of(const Board::Column& column) { return std::max<size_t>(column.name.size(), 8) + 2; }

std::string shown(const Board::Column& column, double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return "inf";
  return fmt::format(fmt::runtime(column.format),
                     column.format.ends_with('%') ? 100 * value : value);
}

// With `joint` at each break, after a start that has taken up `used` columns.
template <class Word>
std::string wrap(const std::vector<Word>& words, std::string_view joint, size_t used = 0) {
  const size_t indent = joint.size() - joint.find('\n') - 1, room = line_width - joint.find('\n');
  std::string text;
  for (const Word& word : words) {
    if (!text.empty()) {
      const bool fits = used + 1 + word.size() <= room;
      text += fits ? " " : joint;
      used = fits ? used + 1 : indent;
    }
    text += word;
    used += word.size();
  }
  return text;
}

// The values along one axis of a picture, spread over so many characters.
struct Extent {
  int base = 0, cells = 0;
  double low = INFINITY, high = -INFINITY;

  double mapped(double value) const { return base > 0 ? std::log(value) : value; }
  void include(double value) {
    if (std::isfinite(mapped(value))) low = std::min(low, value), high = std::max(high, value);
  }
  double place(double value) const {
    const double span = mapped(high) - mapped(low);
    return (mapped(value) - mapped(low)) / (span > 0 ? span : 1) * (cells - 1);
  }
};

std::string in_characters(const Picture& picture) {
  constexpr std::string_view marks = "o+*#=~";
  Extent across{picture.across.base, 64}, up{picture.up.base, 12};
  for (const Picture::Curve& curve : picture.curves) {
    for (const auto& [x, y] : curve.points) across.include(x), up.include(y);
  }
  // The row above the axis's end is for values that are not finite.
  std::vector<std::string> rows(up.cells + 1, std::string(across.cells, ' '));
  std::vector<std::string> key;
  bool overlaps = false;
  for (const Picture::Curve& curve : picture.curves) {
    const char mark = marks[key.size() % marks.size()];
    key.push_back(fmt::format("{} {}  ", mark, curve.name));
    const auto put = [&](double column, double row) {
      char& cell = rows[std::lround(row)][std::lround(column)];
      cell = cell == ' ' || cell == mark ? mark : '@';
      overlaps |= cell == '@';
    };
    double last_x = NAN, last_y = NAN;
    for (const auto& point : curve.points) {
      const double x = across.place(point.first), y = up.place(point.second);
      if (!std::isfinite(point.second)) put(x, up.cells);
      if (std::isfinite(y)) put(x, y);
      for (int i = 1; std::isfinite(last_y + y) && last_x + i < x; ++i)
        put(last_x + i, std::lerp(last_y, y, i / (x - last_x)));
      last_x = x, last_y = y;
    }
  }
  if (overlaps) key.emplace_back("@ several");

  const auto named = [](const Picture::Axis& axis) {
    return axis.title + (axis.base > 0 ? " (log scale)" : "");
  };
  std::string text = fmt::format("\n  {}\n\n  {}\n", picture.title, named(picture.up));
  for (int row = up.cells; row >= 0; --row) {
    const std::string marked = rows[row].substr(0, rows[row].find_last_not_of(' ') + 1);
    const std::string label = row == up.cells       ? "not finite"
                              : row == up.cells - 1 ? fmt::format("{:.3g}", up.high)
                              : row == 0            ? fmt::format("{:.3g}", up.low)
                                                    : "";
    if (row < up.cells || !marked.empty()) text += fmt::format("{:>12} |{}\n", label, marked);
  }
  text += fmt::format("{:13}+{:-<64}\n", "", "");
  text += fmt::format("{:14}{:<10.5g}{:^44}{:>10.5g}\n", "", across.low, named(picture.across),
                      across.high);
  return text + "  " + wrap(key, "\n  ", 2) + "\n";
}

Json picture_as_json(const Picture& picture) {
  Json json{{"title", picture.title},
            {"across", {{"title", picture.across.title}, {"base", picture.across.base}}},
            {"up", {{"title", picture.up.title}, {"base", picture.up.base}}}};
  for (const auto& [name, points] : picture.curves)
    json["curves"].push_back({{"name", name}, {"points", points}});
  return json;
}

}  // namespace

void Picture::add(std::string_view curve, double x, double y) {
  auto found = std::ranges::find(curves, curve, &Curve::name);
  if (found == curves.end()) found = curves.insert(found, {std::string(curve)});
  found->points.emplace_back(x, y);
}

void Board::write(const std::string& text) {
  text_ += text;
  show_(text);
}

void Board::paragraph(std::string_view text) {
  parts_.push_back({Part::paragraph, std::string(text)});
  write("\n" + wrap(split(text, ' '), "\n") + "\n");
}

void Board::table(std::string_view corner, std::vector<Column> columns) {
  columns_ = std::move(columns);
  parts_.push_back({Part::table});
  std::vector<std::string>& heading = parts_.back().cells.emplace_back(1, std::string(corner));
  std::string line = fmt::format("{:{}}", corner, name_width);
  for (const Column& column : columns_)
    line += fmt::format("{:>{}}", heading.emplace_back(column.name), width_of(column));
  write(fmt::format("\n  {}\n  {}\n", line, std::string(line.size(), '-')));
}

void Board::row(std::string_view name, const std::vector<double>& values) {
  std::vector<std::string>& cells = parts_.back().cells.emplace_back(1, std::string(name));
  std::string line = fmt::format("  {:{}}", name, name_width);
  for (size_t i = 0; i < values.size(); ++i) {
    const Column& column = columns_.at(i);
    line += fmt::format("{:>{}}", cells.emplace_back(shown(column, values[i])), width_of(column));
    figures_.push_back({std::string(name), column.name, values[i]});
  }
  write(line + "\n");
}

void Board::draw(Picture picture) {
  write(in_characters(picture));
  parts_.push_back({.kind = Part::picture, .drawn = std::move(picture)});
}

void Board::try_next(std::string_view why, std::string_view command) {
  const bool has_data = command.find("samples/") != command.npos;
  paragraph(
      fmt::format("Try next: {}{}", why, has_data ? " `guardbit samples` writes the data." : ""));
  parts_.push_back({Part::command, fmt::format("guardbit {}", command)});
  std::vector<std::string> phrases{"guardbit"};  // A flag stays on the line of its value.
  for (const std::string_view word : split(command, ' ')) {
    word.starts_with("--") ? phrases.emplace_back(word) : phrases.back().append(" ").append(word);
  }
  write("\n  " + wrap(phrases, " \\\n    ", 2) + "\n");
}

void Board::ask(std::string_view first, std::string_view second) {
  paragraph("Two questions. Guess each answer, and then run the lesson again to check it.");
  for (int number = 0; const std::string_view question : {first, second}) {
    parts_.push_back({Part::question, std::string(question)});
    write(fmt::format("\n  {}. {}\n", ++number, wrap(split(question, ' '), "\n     ", 5)));
  }
}

std::string Board::json(std::string_view name, std::string_view summary) const {
  Json json{{"name", name},
            {"summary", summary},
            {"flags", flags_},
            {"text", fmt::format("{}: {}\n{}", name, summary, text_)}};
  for (const auto& [row, column, value] : figures_) json["figures"][row][column] = value;
  for (const Part& part : parts_) {
    const char* const kind =
        std::array{"paragraph", "table", "picture", "command", "question"}[part.kind];
    json["parts"].push_back({{kind, part.kind == Part::table     ? Json(part.cells)
                                    : part.kind == Part::picture ? picture_as_json(part.drawn)
                                                                 : Json(part.text)}});
  }
  return json.dump(2) + "\n";
}

}  // namespace guardbit
