#pragma once

// Which part of a tensor each tensor-parallel rank holds.

#include <vector>

#include "engine/module.h"

namespace guardbit {

/// A vector or matrix cut into equal parts along one axis, or with one part, left whole.
struct Cut {
  Shape whole;
  int axis = 0;
  int parts = 1;
  /// The first axis is this many tensors end to end, as GPT-2's q, k and v are. Each is cut alone.
  int fused = 1;

  /// The shape of one part.
  Shape shape() const;
  int64_t count() const { return element_count(whole) / parts; }
  /// The elements in a part's row. A vector is one column.
  int64_t width() const;

  /// How many neighbours along the axis go to one part.
  int64_t run() const { return whole[axis] / fused / parts; }

  /// The row of the whole that is a part's `row`.
  int64_t whole_row(int part, int64_t row) const;

  /// Rows [first, last) of a part, as a contiguous matrix on the CPU. Rows are rounded before they
  /// are cut, so that an int8 row's scale does not depend on the split.
  Tensor rows(const Source& source, int part, int64_t first, int64_t last,
              const Format& format) const;

  /// The whole tensor, from all of its parts.
  Source join(std::vector<Source> sources) const;
};

}  // namespace guardbit
