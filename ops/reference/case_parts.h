#pragma once

// What the two halves of the case list share.

#include "ops/reference/cases.h"

namespace guardbit::reference {

using Cases = std::vector<Case>;
using Names = std::vector<std::string>;

inline Case also_under(const Names& recipes, Case c) {
  c.recipes.insert(c.recipes.end(), recipes.begin(), recipes.end());
  return c;
}

inline Names narrow_weights() {
  return {"int8", "fp16-mixed,frozen=int8", "fp32,frozen=int8", "fp32,frozen=bf16"};
}

// Repeats some, and leaves others out.
inline std::vector<int32_t> random_ids(int64_t count, int64_t limit) {
  std::vector<int32_t> ids(count);
  for (int64_t i = 0; i < count; ++i) ids[i] = int32_t(Seed{5}.bits(i) % limit);
  ids.front() = int32_t(limit - 1);
  return ids;
}

/// Products, losses and the transformer's ops.
void add_layer_cases(Cases& all);

}  // namespace guardbit::reference
