#pragma once

// The kinds of work that `bench` times.

#include <functional>
#include <string>
#include <vector>

#include "io/safetensors.h"
#include "train/settings.h"

namespace guardbit {

/// Some work, loaded under one recipe.
struct Timed {
  std::function<void()> step;
  /// Does the work once, before any `step`, and gives the tensors whose error is measured.
  std::function<std::vector<TensorEntry>()> result;
  /// What a step cannot do without: its products' operations, and the bytes that it must read.
  double flops = 0, bytes = 0;
};

struct Work {
  /// "gemm", and with its sizes, "gemm 64x64x64". docs/reference/results.md lists each kind's.
  std::string kind, name;
  Shape sizes;
  /// In a step. A product has none.
  double tokens = 0;
  /// Refuses a recipe that cannot do this work, or has no room for it.
  std::function<void(const Recipe&, const Device&)> check;
  /// Writes the inputs into a folder, in fp32, for a peer to read.
  std::function<void(const fs::path&)> save_values;
  /// The recipe must outlive the result.
  std::function<Timed(const Recipe&, Device&)> load;
};

/// x W' by a frozen linear layer, for x of [m, k] and W of [n, k], both normal.
Work product_work(int64_t m, int64_t n, int64_t k, Seed seed);

/// Causal attention on normal numbers, forward and backward.
Work attention_work(int64_t rows, int64_t length, int64_t heads, int64_t kv_heads,
                    int64_t head_size, Seed seed);

/// The device's limits: nothing but products, and nothing but reading memory.
Timed peak_work(Device& device);
Timed bandwidth_work(Device& device);

struct ModelWorks {
  /// Any of "train", "eval", "decode" and "attention".
  std::vector<std::string> kinds;
  /// Decoding takes `new_tokens`, one at a time, after `past` others.
  int64_t past = 0, new_tokens = 32;
  bool has_batch = false, has_rank = false;
};

/// Those of a language model. Unless a rank was given, training takes LoRA if any recipe needs it.
std::vector<Work> model_works(Settings settings, const ModelWorks& asked,
                              std::span<const Recipe> recipes);

}  // namespace guardbit
