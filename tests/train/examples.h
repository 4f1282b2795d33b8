#pragma once

// Loads a file's text, and shows its examples.

#include <catch2/catch.hpp>

#include "tests/support/refusal.h"
#include "tests/support/small_tokenizer.h"
#include "train/data/dataset.h"

namespace guardbit::testing {

using namespace std::string_literals;
using Catch::Contains;
using Ids = std::vector<int32_t>;
using Lines = std::vector<std::string>;

inline const DataOptions bare{.layout = {"none"}, .seq_len = 1000};

inline const Tokenizer& bytes() {
  static const Tokenizer tokenizer = Tokenizer::bytes();
  return tokenizer;
}

inline Dataset load(std::string_view name, std::string_view content,
                    const DataOptions& options = bare, const Tokenizer& tokenizer = bytes()) {
  return Dataset::load(std::array{Scratch().write(name, content)}, tokenizer, options);
}

// Each example's text, with brackets around what counts in the loss, and $ for the end of text.
inline Lines show(const Dataset& data, const Tokenizer& tokenizer = bytes()) {
  const auto spell = [&](int32_t id) { return id == 256 ? "$" : tokenizer.decode(Ids{id}); };
  Lines lines;
  for (int64_t i = 0; i < data.size(); ++i) {
    const auto [inputs, targets] = data[i];
    std::string line = spell(inputs[0]);
    for (size_t at = 0; at < targets.size(); ++at) {
      const bool counts = targets[at] >= 0, counted = at > 0 && targets[at - 1] >= 0;
      if (counts != counted) line += counts ? '[' : ']';
      line += spell(counts ? targets[at] : inputs.at(at + 1));
    }
    lines.push_back(line + ']');
  }
  return lines;
}

inline Lines rows(std::string_view name, std::string_view content) {
  return show(load(name, content));
}

inline std::string fault(std::string_view name, std::string_view content,
                         const DataOptions& options = bare) {
  return refusal([&] { load(name, content, options); });
}

}  // namespace guardbit::testing
