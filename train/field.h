#pragma once

// A row that says everything about one flag. Its default is the initial value of its member.

#include <cmath>
#include <optional>
#include <variant>
#include <vector>

#include "engine/error.h"
#include "io/files.h"

namespace guardbit {

/// When a setting may differ from the one that a checkpoint was made with.
enum class Changes { never, in_a_branch, freely };

struct Limits {
  double low = -INFINITY, high = INFINITY;
  /// The end that is itself out of range, if one is.
  enum Open { neither, at_low, at_high } open = neither;

  /// Refuses a value outside them, or a NaN.
  void check(std::string_view flag, double value) const {
    if ((open == at_low ? value > low : value >= low) &&
        (open == at_high ? value < high : value <= high))
      return;
    refuse("--{} is {}, and must be {}.", flag, value,
           open == at_low     ? fmt::format("above {}", low)
           : open == at_high  ? fmt::format("at least {} and below {}", low, high)
           : std::isinf(high) ? fmt::format("at least {}", low)
                              : fmt::format("from {} to {}", low, high));
  }
};

template <class Owner>
struct Field {
  /// The flag without its dashes. Files store it with "_" for "-".
  std::string_view name;
  std::variant<bool Owner::*, int64_t Owner::*, double Owner::*, std::string Owner::*,
               fs::path Owner::*, std::optional<int64_t> Owner::*, std::optional<double> Owner::*,
               std::vector<double> Owner::*, std::vector<std::string> Owner::*,
               std::vector<fs::path> Owner::*>
      member;
  /// The commands that take it, with spaces between. `plan`, `diagnose` and `compare` also take all
  /// of `train`'s. A field that no command takes is only stored.
  std::string_view commands;
  /// For `--help`, which adds the default unless the text has one in brackets.
  std::string_view group, value, help;
  Changes changes = Changes::never;
  std::optional<Limits> limits;

  void check_limits(const Owner& owner) const {
    const auto check = [&]<class T>(const T& given) {
      if constexpr (std::is_same_v<T, std::vector<double>>) {
        for (const double each : given) limits->check(name, each);
      } else if constexpr (std::is_convertible_v<T, std::optional<double>>) {
        if (const std::optional<double> number = given) limits->check(name, *number);
      }
    };
    if (limits) std::visit([&](auto in) { check(owner.*in); }, member);
  }
};

}  // namespace guardbit
