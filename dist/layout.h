#pragma once

// Where each element of a model lies on a mesh. Working it out needs neither ranks nor weights.

#include <optional>
#include <string>
#include <vector>

#include "dist/group.h"
#include "dist/split.h"
#include "ops/layers.h"

namespace guardbit {

/// What a model says about its own sharding. The default gathers all of it at once, and has no
/// tensor parallelism.
struct ShardingPlan {
  struct Stage {
    Module* module = nullptr;
    bool read_in_backward = true;
  };
  /// The modules whose tensors FSDP gathers together, in the order of forward. Tensors outside them
  /// stay gathered for the whole of a micro-batch.
  std::vector<Stage> stages;
  /// Where forward takes another order: the stages' places in that list, as it enters them. A stage
  /// that is left out stays gathered too.
  std::optional<std::vector<size_t>> turns;

  enum class Style {
    outputs,  ///< A linear layer whose output features are split.
    inputs,   ///< A linear layer whose input features are split.
  };
  struct Rule {
    /// The end of a module's path, from a dot on.
    std::string name;
    Style style = Style::outputs;
    /// For `outputs`: how many projections the layer holds end to end.
    int fused = 1;
  };
  std::vector<Rule> rules;

  struct Size {
    std::string what;
    int64_t count = 0;
  };
  /// What tensor parallelism must divide, such as {"key-value heads", 8}.
  std::vector<Size> divided;

  /// Every `--tp` that the model can take, from 1 up.
  std::vector<int> tp_sizes() const;
};

/// Elements [begin, end).
struct Range {
  int64_t begin = 0, end = 0;

  int64_t count() const { return end - begin; }
};

/// Of `count` elements that start at `offset` of a bucket, those in a data rank's chunk.
Range owned_range(int64_t offset, int64_t count, int64_t chunk, int rank);

/// One parameter's tensor-parallel part, and its place in a bucket.
struct Placement {
  Parameter* parameter = nullptr;
  Cut cut;
  /// In the bucket's elements, at whole units. The second is for an int8 matrix's scales.
  int64_t offset = 0, scales_offset = 0;
};

/// Tensors laid end to end, so that one collective moves them all. It is cut into equal chunks, and
/// data rank r holds the r-th.
struct Bucket {
  /// Trainable tensors that agree in `compute`, `reduce` and `grads`; or frozen ones, as bytes.
  bool trainable = false;
  Format format, reduce, grads;
  std::vector<Placement> members;
  /// In elements, and whole units.
  int64_t length = 0, chunk = 0;
};

struct Layout {
  /// Call it after `resolve`. A `--tp` that the model cannot take is refused with those it can.
  Layout(Module& model, const ShardingPlan& plan, MeshShape mesh);

  struct Stage : ShardingPlan::Stage {
    std::vector<Bucket> buckets;
  };
  /// First the tensors outside the plan's stages, without a module; then those stages.
  std::vector<Stage> stages;
  /// Places in that list: the stages that are gathered in turn, and those that stay gathered.
  std::vector<size_t> turns, staying;

  struct SplitLayer {
    Linear* layer = nullptr;
    bool by_inputs = false;
    int fused = 1;
  };
  std::vector<SplitLayer> split_layers;
};

}  // namespace guardbit
