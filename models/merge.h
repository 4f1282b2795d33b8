#pragma once

#include "models/model.h"

namespace guardbit {

struct MergeReport {
  /// Linear layers that took an update, and tensors that a saved module replaced.
  int64_t merged = 0, replaced = 0;
  /// Matrices written from their dequantised values, which are what the adapter was trained on.
  int64_t dequantised = 0;
  /// Whether a tied head had to become a tensor of its own.
  bool untied = false;
  /// |written - exact| / |update|, in the 2-norm over the merged layers. 0 is exact, and 1 is
  /// what writing the base unchanged would give.
  double error = 0;
  /// The share of changed elements that rounding put back where they were.
  double vanished = 0;
};

/// Writes a described model, with its adapter folded in, to the folder `out`, a tensor at a time.
///
/// Each is the base as `recipe` freezes it, plus s B A, summed in fp64 and rounded once to the
/// floating `format`. The blocks' matrices are rounded to `quantised` instead, if it is given.
MergeReport merge(Transformer& model, const ModelSpec& spec, const Tokenizer& tokenizer,
                  const Recipe& recipe, const Format& format, const fs::path& out,
                  const std::optional<Format>& quantised = {});

}  // namespace guardbit
