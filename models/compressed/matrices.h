#pragma once

// The tensors in which compressed-tensors keeps a quantised matrix.

#include <set>

#include "io/safetensors.h"

namespace guardbit::detail {

// Makes the parameter read its module's codes and scales, whose shapes and types are checked here.
// Their names are added to `used`.
void attach_compressed(Parameter& parameter, const Format& format, const Safetensors& file,
                       std::set<std::string>& used);

// The tensors that hold what `whole` gives, quantised to `format`.
std::vector<TensorEntry> compressed_entries(const Parameter& parameter, const Format& format,
                                            std::function<Tensor(const Parameter&)> whole);

}  // namespace guardbit::detail
