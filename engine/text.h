#pragma once

// For reading names that people type, and for answering their typos.

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace guardbit {

std::string_view trim(std::string_view text);
/// ASCII letters only.
std::string lower_case(std::string_view text);
/// The trimmed pieces between separators; always at least one.
std::vector<std::string_view> split(std::string_view text, char separator);

/// The candidate that the fewest edits turn `word` into.
std::string nearest(std::string_view word, std::span<const std::string> candidates);
/// A sentence or two that list the candidates, and suggest one if it is close to `word`.
std::string choices(std::string_view word, std::span<const std::string> candidates);

/// Quoted, if a shell would not take it as one word.
std::string shell_word(const std::string& text);

/// "1.5 GB", in powers of 1000.
std::string byte_size(double bytes);

}  // namespace guardbit
