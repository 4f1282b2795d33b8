#pragma once

// What each role can take, and which formats go together.

#include "engine/recipe.h"

namespace guardbit::detail {

/// The format that `value` names for a role such as "matmul.wgrad". Refuses one that means nothing
/// there, and names one that does.
Format format_for(std::string_view role, std::string_view value);

/// Refuses operands that cannot be multiplied under an accumulator.
void check_product(const Format& a, const Format& b, const Format& accumulate,
                   std::string_view role = "matmul");
/// The same for all the products of a linear layer, and of attention.
void check_passes(const MatmulFormats& operands, const Format& accumulate);
void check_attention(const AttentionFormats& formats);

}  // namespace guardbit::detail
