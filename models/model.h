#pragma once

// From a model's name to a described Transformer, and back to a folder.

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "models/generation_config.h"
#include "models/hub/hub.h"
#include "models/tokenizer/tokenizer.h"
#include "models/transformer.h"

namespace guardbit {

namespace detail {
struct Compression;
}

struct ModelSpec {
  /// As it was given.
  std::string name;
  /// Empty for `tiny` and a bare config.json, whose weights are drawn from a seed.
  fs::path folder;
  /// For a hub id: the commit whose files these are.
  std::string commit;
  ModelConfig config;
  GenerationConfig generation;
  /// Whether an adapter has changed the vocabulary's size, and so brings its own tables.
  bool is_resized = false;
  /// Always there for a folder or hub id found with `Fetch::all`; otherwise if they are at hand.
  std::optional<Safetensors> weights;
  /// Null unless the checkpoint is quantised.
  std::shared_ptr<const detail::Compression> compression;
  /// The config and the weights: what to hash to identify the model. None for `tiny`.
  std::vector<fs::path> files;

  bool has_weights() const { return weights.has_value(); }
  /// Makes a token end a text, in `config` and `generation` alike.
  void add_end_token(int32_t id);
};

/// `name` is `tiny`, a folder, a config.json or a hub id, tried in that order. No tensor is kept.
ModelSpec find_model(const std::string& name, Fetch what = Fetch::all);

/// The tokenizer at `choice` (a folder, a tokenizer.json, a hub id or `bytes`); if that is empty,
/// the model's. Drawn weights take bytes, and trained ones without a tokenizer get
/// `Tokenizer::missing`. One with more ordinary tokens than the model has rows is refused.
///
/// `tiny` takes its vocabulary from the tokenizer, so call this before `describe`.
Tokenizer find_tokenizer(ModelSpec& spec, const std::string& choice = {},
                         Tokenizer::Declared declared = Tokenizer::Declared::anywhere);

/// A model that holds no memory until `fill`. Its sources are the checkpoint's tensors, whose
/// names and shapes are all checked here, or draws from `seed` where there is no folder.
std::unique_ptr<Transformer> describe(const ModelSpec& spec, Seed seed = {});

/// The format that the checkpoint has a base parameter in, or that config.json declares while the
/// weights are not at hand. Nothing for drawn weights and LoRA's factors.
std::optional<Format> stored_format(const ModelSpec& spec, const Parameter& parameter);

/// Gives all of a parameter's elements, in any shape, in the floating format to write.
using Whole = std::function<Tensor(const Parameter&)>;

/// Writes a folder that transformers loads, making it if need be. `whole` is called once for each
/// of `model.parameters()` but LoRA's factors, in that order. A value that is not finite is
/// refused. With `quantised`, the blocks' matrices are rounded to it, as compressed-tensors.
void save_model(Transformer& model, const ModelSpec& spec, const Tokenizer& tokenizer,
                const fs::path& folder, const Whole& whole,
                const std::optional<Format>& quantised = {});

}  // namespace guardbit
