#pragma once

// From a trained model to a folder that transformers or PEFT loads.

#include "dist/shards.h"
#include "train/language/assemble.h"

namespace guardbit {

/// Writes `adapter/` or `model/` inside `run`, and returns that folder. Every rank calls it, and
/// the first writes, a tensor at a time.
fs::path export_trained(const Assembly& assembly, const Shards& shards, const RunInfo& info,
                        const fs::path& run, bool is_finished);

/// Makes the tokens that a model was trained to end with, the answers' first, end its texts.
void adopt_end_tokens(const std::vector<int32_t>& ids, ModelSpec& spec, Tokenizer& tokenizer);

}  // namespace guardbit
