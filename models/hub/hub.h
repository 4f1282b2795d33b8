#pragma once

#include <string>
#include <string_view>

#include "io/files.h"

namespace guardbit {

/// How much of a model is needed. Each value includes those before it.
enum class Fetch {
  config,     ///< config.json
  tokenizer,  ///< tokenizer.json and its settings, where the model has them
  all,        ///< the safetensors, one file or sharded, and generation_config.json
};

/// Whether the text is spelled like `name` or `owner/name` on the Hugging Face hub, with or without
/// `@REVISION`: a branch, a tag or a commit.
bool is_hub_id(std::string_view text);

/// The model's snapshot folder in the standard Hugging Face cache, which is named for its commit.
/// Files that are missing from it are downloaded and verified.
///
/// An unknown, private or gated model is an InputError. A failed download is a runtime_error, and
/// the next call carries on where it stopped.
fs::path fetch_model(const std::string& id, Fetch what);
/// The same for a PEFT adapter, with its tokenizer if it has one.
fs::path fetch_adapter(const std::string& id);

/// Refuses a name that is not here, unless it is to be looked up on the hub. `kind` and `choices`
/// are for the message: what was wanted, and the other ways to name one.
void require_hub_id(const std::string& name, std::string_view kind, std::string_view choices);

}  // namespace guardbit
