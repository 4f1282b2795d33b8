#pragma once

#include <deque>
#include <map>
#include <tuple>

#include "engine/module.h"
#include "python/ops.h"

namespace guardbit::python {

/// The engine's copy of a Python module: its paths and parameters, but none of its code.
class Tree : public Module {
 public:
  /// A name, the values, whether they are trained, and their `Reach`.
  using Weight = std::tuple<std::string, Tensor, bool, int>;
  /// A module's path, that of its parent, its `Reach`, and its own parameters.
  using Part = std::tuple<std::string, std::string, int, std::vector<Weight>>;

  /// Parents come before their children, and the root first. `parameters()` keeps that order.
  explicit Tree(const std::vector<Part>& parts) {
    for (const auto& [path, parent, reach, weights] : parts) {
      Module& module = path.empty()
                           ? *this
                           : parts_.emplace_back(
                                 at(parent), path.substr(parent.empty() ? 0 : parent.size() + 1));
      by_path_[path] = &module;
      module.reach = Reach(reach);
      for (const auto& [name, values, is_trained, weight_reach] : weights) {
        module
            .add_parameter(name, values.shape(), tensor_source(as_floating(values).to(cpu())),
                           Reach(weight_reach))
            ->trainable = is_trained;
      }
    }
  }

  Module& at(const std::string& path) const { return *by_path_.at(path); }

 private:
  std::deque<Module> parts_;
  std::map<std::string, Module*> by_path_;
};

}  // namespace guardbit::python
