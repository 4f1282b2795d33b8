#pragma once

// Reads and writes a Transformer's parameters as the tensors of Hugging Face's files.

#include "models/model.h"

namespace guardbit::detail {

// Opens a model's or an adapter's tensors, without the parts that torch.compile and
// DistributedDataParallel add to their names.
Safetensors open_unwrapped(const fs::path& path);

// Reads the parameter from the file's tensor `name`, which must have the right shape.
Source stored_source(const Transformer& model, const Parameter& parameter, const Safetensors& file,
                     const std::string& name);

// Writes what `whole` gives for the parameter as the tensor `name`, and refuses a value that is not
// finite.
TensorEntry stored_entry(const Transformer& model, const Parameter& parameter, std::string name,
                         Whole whole);

void require_finite(const Tensor& tensor, const std::string& name);

// Whether `copy` holds the elements of `original`, rounded to its own format.
bool same_values(const Tensor& original, const Tensor& copy);

void make_folder(const fs::path& folder);

}  // namespace guardbit::detail
