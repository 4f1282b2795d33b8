#pragma once

// The lessons: short experiments that show a failure of low precision, and then its cure.

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace guardbit {

/// Where a lesson writes. It lays text out for a terminal, and keeps the numbers of its tables.
class Board {
 public:
  struct Column {
    std::string name;
    /// For fmt. One that ends in % shows a share as a percentage.
    std::string format = "{:.4f}";
  };
  struct Figure {
    std::string row, column;
    double value = 0;
  };

  /// `show` gets the text as it is written.
  explicit Board(std::function<void(std::string_view)> show) : show_(std::move(show)) {}

  void paragraph(std::string_view text);
  /// Starts a table, whose rows are named in a first column under `corner`.
  void table(std::string_view corner, std::vector<Column> columns);
  void row(std::string_view name, const std::vector<double>& values);
  /// Ends a lesson with a command, given without the program's name.
  void try_next(std::string_view why, std::string_view command);

  const std::vector<Figure>& figures() const { return figures_; }

 private:
  std::function<void(std::string_view)> show_;
  std::vector<Column> columns_;
  std::vector<Figure> figures_;
};

struct Lesson {
  std::string_view name, summary;
  /// Needs no file, network or other process.
  void (*run)(Board&);
};

/// In an order to read them in.
std::span<const Lesson> lessons();

}  // namespace guardbit
