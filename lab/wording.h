#pragma once

// Numbers and paragraphs, for people.

#include "lab/telemetry/telemetry.h"

namespace guardbit::detail {

/// "3.1%", or for a share too small to read that way, "2.4e-7".
std::string percent(double share);
/// "65504", "0.25" or "1.31e7". With fewer `digits` than 3, whole numbers are rounded too.
std::string magnitude(double value, int digits = 3);
/// "1 row", "8 rows".
std::string counted(int64_t count, std::string_view noun);

/// `text` in lines of at most 100 columns: the first starts with `lead`, and the rest line up.
std::string paragraph(std::string_view lead, std::string_view text);

/// A few lines under the heading "First bad value".
std::string describe(const NonFinite& bad);

}  // namespace guardbit::detail
