#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "engine/recipe.h"
#include "engine/tensor.h"

namespace guardbit {

struct LayerHistories;
namespace detail {
struct Quantised;
}

/// Reads or draws elements [begin, end) of a tensor, in row-major order: one axis, on the CPU, in
/// whichever floating format they come in.
using Source = std::function<Tensor(int64_t begin, int64_t end)>;

Source constant_source(double value);
Source uniform_source(double bound, Seed seed);
Source normal_source(double deviation, Seed seed);
Source tensor_source(const Tensor& tensor);

/// A model's tensor. It is described first, and holds no memory until `fill`.
struct Parameter {
  /// The full name, as a checkpoint has it: "model.layers.0.mlp.up_proj.weight".
  std::string name;
  /// The path of the module that it belongs to.
  std::string module;
  Shape shape;
  Source source;
  bool trainable = true;
  Reach reach = Reach::none;
  /// For a matrix that its file holds as codes and scales: their packed format, and how to read
  /// them. `source` gives their values. They stay packed where that changes no result.
  Format codes_format;
  std::function<detail::Quantised()> read_codes;

  /// Set by `resolve`: the recipe's choices for this tensor.
  Formats formats;
  /// What ops read: the master rounded to `compute`, or a frozen tensor in `frozen`.
  Tensor value;
  /// Trainable tensors only, with one axis: what the optimizer updates, in `weights`. It shares
  /// the memory of `value` when their formats agree.
  Tensor master;
  /// This rank's part of `value`, which the optimizer refreshes from `master`. No tensor if the two
  /// share their memory.
  Tensor value_shard;
  /// Under `update=kahan`: what rounding has left out of `master`, in the same format.
  Tensor remainder;
  /// `master` starts at element `first` of this rank's tensor-parallel part, and `split` says where
  /// that part's elements lie in the whole tensor.
  int64_t first = 0;
  Split split;
  /// With one axis: the sum over the step's micro-batches, in `grads`. No tensor before the first.
  Tensor gradient;
  /// For a matrix under delayed scaling: the maxima of the products that it is the weight of.
  std::shared_ptr<LayerHistories> histories;

  std::string name_in_module() const {
    return name.substr(module.size() + (module.empty() ? 0 : 1));
  }
  int64_t count() const { return element_count(shape); }
  const Format& value_format() const { return trainable ? formats.compute : formats.frozen; }

  /// Elements [begin, end) of the source, rounded once, read a piece at a time.
  Tensor read(int64_t begin, int64_t end, const Format& format, Device& device) const;
  /// For a frozen tensor with no scale: `source`, rounded already if `frozen` is stochastic.
  Source frozen_source() const;
  /// For one that is packed: its codes and scales.
  detail::Quantised frozen_codes() const;
  /// The whole of a frozen tensor, in `frozen`.
  Tensor read_frozen(Device& device = cpu()) const;
  /// The generator for one purpose, such as "reduce", on this tensor.
  Seed seed_for(std::string_view purpose, Seed seed = {}) const {
    return seed.with(name).with(purpose);
  }
  /// Adds one micro-batch's wide gradient: rounded to `reduce`, then summed into `grads`.
  void accumulate(const Tensor& contribution, Seed seed = {});
};

enum class Pass { forward, backward };

/// A named node of a model. A subclass holds its children as members, and opens a `Scope` on
/// itself when it is called.
class Module {
 public:
  /// A root, whose path is "".
  Module() = default;
  /// `name` may hold dots, as "model.layers.3" does.
  Module(Module& parent, std::string_view name);
  virtual ~Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  const std::string& path() const { return path_; }
  const std::vector<Module*>& children() const { return children_; }
  /// This module and all inside it, parents first.
  std::vector<Module*> modules();

  /// Makes the parameter `path().name`, which lives as long as this module. A module that shares
  /// another's tensor keeps a pointer to it.
  Parameter* add_parameter(std::string_view name, Shape shape, Source source,
                           Reach reach = Reach::none);
  std::vector<Parameter*> own_parameters() const;
  /// Those of `modules()`, in that order.
  std::vector<Parameter*> parameters();

  /// From now on its scope is that of `other`: the same path, hooks and recomputing. That lets one
  /// model's code run as a part of another.
  void stand_in_for(const Module& other);

  /// Whether it has LoRA's products, whose operands take no scaled format.
  virtual bool has_adapter() const { return false; }

  /// Whether scaled formats reach the matrix products in this module's scope.
  Reach reach = Reach::always;
  /// Keep only this module's inputs for backward, and compute the rest again there.
  bool recompute = false;
  /// Called as each pass goes into and out of this module's scope.
  std::function<void(Pass)> on_enter, on_exit;

 private:
  std::string path_;
  std::vector<Module*> children_;
  std::vector<std::unique_ptr<Parameter>> parameters_;
};

/// Whether `path` is that of `module`, or of one inside it.
bool is_within(std::string_view path, std::string_view module);

/// Checks the recipe against the model and sets each parameter's formats. It reads no weights.
void resolve(Module& model, const Recipe& recipe);

/// Resolves the recipe and loads every parameter from its source.
void fill(Module& model, const Recipe& recipe, Device& device = cpu());

}  // namespace guardbit
