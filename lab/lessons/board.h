#pragma once

// Where a lesson writes: text for a terminal as it comes, and the same as JSON for its page.

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace guardbit {

/// Curves over two axes.
struct Picture {
  struct Axis {
    std::string title;
    /// 2 or 10 makes it logarithmic.
    int base = 0;
  };
  struct Curve {
    std::string name;
    /// In the order of x. A y that is not finite is drawn as a cross at the top.
    std::vector<std::pair<double, double>> points;
  };

  /// Adds a point to the curve of that name, and starts the curve if it is new.
  void add(std::string_view curve, double x, double y);

  std::string title;
  Axis across, up;
  std::vector<Curve> curves;
};

class Board {
 public:
  using Flags = std::map<std::string, double, std::less<>>;
  struct Column {
    std::string name;
    /// For fmt. One that ends in % shows a share as a percentage.
    std::string format = "{:.4f}";
  };

  /// `show` gets the text as it is written.
  Board(Flags flags, std::function<void(std::string_view)> show)
      : flags_(std::move(flags)), show_(std::move(show)) {}

  /// The value of one of the lesson's flags.
  double number(std::string_view flag) const { return flags_.at(std::string(flag)); }
  int count(std::string_view flag) const { return int(number(flag)); }

  void paragraph(std::string_view text);
  /// Starts a table, whose rows are named in a first column under `corner`.
  void table(std::string_view corner, std::vector<Column> columns);
  void row(std::string_view name, const std::vector<double>& values);
  void draw(Picture picture);
  /// A command to run next, given without the program's name.
  void try_next(std::string_view why, std::string_view command);
  /// Ends a lesson, with two questions that its flags can answer.
  void ask(std::string_view first, std::string_view second);

  /// What `lesson --json` prints.
  std::string json(std::string_view name, std::string_view summary) const;

 private:
  struct Part {
    enum Kind { paragraph, table, picture, command, question } kind;
    std::string text;
    /// A table's heading and rows, as they are shown.
    std::vector<std::vector<std::string>> cells;
    Picture drawn;
  };
  struct Figure {
    std::string row, column;
    double value = 0;
  };

  void write(const std::string& text);

  Flags flags_;
  std::function<void(std::string_view)> show_;
  std::string text_;
  std::vector<Part> parts_;
  std::vector<Column> columns_;
  std::vector<Figure> figures_;
};

}  // namespace guardbit
