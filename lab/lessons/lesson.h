#pragma once

// The lessons: short experiments that show a failure of low precision, and then its cure.

#include <span>

#include "lab/lessons/board.h"
#include "train/field.h"

namespace guardbit {

struct Lesson {
  /// A number that a student can change. If its default is a whole number, it takes only those.
  struct Flag {
    std::string_view name;
    double value = 0;
    Limits limits;
    std::string_view help;
  };

  std::string_view name, summary;
  /// Needs no file, network or other process.
  void (*run)(Board&);
  std::span<const Flag> flags;
};

/// In an order to read them in.
std::span<const Lesson> lessons();

/// The lesson of this name, in either letter case and with "_" for "-", or null.
const Lesson* find_lesson(std::string_view name);

/// Checks the flags that are `given`, and runs the lesson. The others keep their defaults.
Board teach(const Lesson& lesson, Board::Flags given, std::function<void(std::string_view)> show);

}  // namespace guardbit
