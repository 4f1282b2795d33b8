#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/tensor.h"

namespace guardbit::python {

/// Ops that have no name of their own: a user's `Function`, or a built-in model.
struct Code {
  std::function<Tensor(const Tensors&)> run;
};

/// What any op may be given. Each reads its own part; the package checks how many there are.
struct Arguments {
  Tensors x;
  double number = 0;
  std::vector<int64_t> integers;
  std::string format;
  const Code* code = nullptr;
};

/// Runs an op, by the name that the package has for it, under the thread's context.
Tensor run_op(std::string_view name, Arguments arguments);

/// A run gives its parameters their formats as it loads them. Any other weight gets its format
/// here, from the recipe at `path`, if there is one.
Tensor as_loaded(const Tensor& weight, bool is_trained, std::string_view path, int64_t reach);

/// Refuses a format that no tensor can have, such as an accumulator.
Format dtype_named(std::string_view name);

/// A matrix of codes and scales as fp32, and any other tensor as it is.
inline Tensor as_floating(const Tensor& x) { return is_floating(x.format()) ? x : x.to(fp32); }

/// "cpu" or "cuda:N".
std::string name_of(const Device& device);
/// The device that x is on, if that has this name. It may be a GPU's exact one.
Device& device_named(std::string_view name, const Tensor& x);

}  // namespace guardbit::python
