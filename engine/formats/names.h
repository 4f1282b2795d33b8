#pragma once

#include <array>
#include <string_view>

namespace guardbit {

/// A format that users can name, in terms of `eXmY`, `intN` or `nf4` and options.
struct NamedFormat {
  std::string_view name, meaning;
};

// clang-format off
inline constexpr auto named_formats = std::to_array<NamedFormat>({
    {"fp64",   "e11m52"},
    {"fp32",   "e8m23"},
    {"tf32",   "e8m10"},
    {"fp16",   "e5m10"},
    {"bf16",   "e8m7"},
    {"e5m2",   "e5m2"},
    {"e4m3",   "e4m3/fn"},
    {"e3m2",   "e3m2/finite"},
    {"e2m3",   "e2m3/finite"},
    {"e2m1",   "e2m1/finite"},
    {"int8",   "int8/row"},
    {"int4",   "int4/row"},
    {"mxfp8",  "e4m3/fn/block32/e8m0"},
    {"mxfp6",  "e2m3/finite/block32/e8m0"},
    {"mxfp4",  "e2m1/finite/block32/e8m0"},
    {"nvfp4",  "e2m1/finite/block16/e4m3"},
    {"nf4",    "nf4/block64"},
});
// clang-format on

}  // namespace guardbit
