#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "models/tokenizer.h"

namespace guardbit {

/// `alpaca`, `chatml`, `llama3` or `none`. If none is asked for, the one whose markers the model's
/// chat template has, else `alpaca`. An unknown name is an InputError.
std::string choose_template(const Tokenizer& tokenizer, std::string_view asked);

/// The ids that come before the answer in a training row with this instruction.
std::vector<int32_t> prompt_ids(const Tokenizer& tokenizer, std::string_view template_name,
                                std::string_view prompt);

/// The ids that end an answer.
std::vector<int32_t> stop_ids(const Tokenizer& tokenizer, std::string_view template_name);

}  // namespace guardbit
