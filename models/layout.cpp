#include "models/layout.h"

#include <cstring>

#include "engine/error.h"

namespace guardbit::detail {

Source stored_source(const Transformer& model, const Parameter& parameter, const Safetensors& file,
                     const std::string& name) {
  if (!model.is_stored_transposed(parameter)) return file.at(name, parameter.shape).source();
  return file.at(name, {parameter.shape[1], parameter.shape[0]}).transposed_source();
}

TensorEntry stored_entry(const Transformer& model, const Parameter& parameter, std::string name,
                         Whole whole) {
  const bool transposed = model.is_stored_transposed(parameter);
  return {.name = std::move(name),
          .shape = transposed ? Shape{parameter.shape[1], parameter.shape[0]} : parameter.shape,
          .tensor = [&parameter, transposed, whole = std::move(whole)] {
            const Tensor tensor = whole(parameter);
            return transposed ? tensor.reshaped(parameter.shape).transposed() : tensor;
          }};
}

bool same_values(const Tensor& original, const Tensor& copy) {
  const Tensor a = original.to(copy.format()).contiguous(), b = copy.contiguous();
  return a.bytes() == b.bytes() && std::memcmp(a.data(), b.data(), a.bytes()) == 0;
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    fail("cannot make the folder {}: {}. Check the path and its permissions.", folder.string(),
         error.message());
  }
}

}  // namespace guardbit::detail
