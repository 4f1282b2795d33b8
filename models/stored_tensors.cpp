#include "models/stored_tensors.h"

#include <fmt/ranges.h>

#include <cstring>

#include "engine/error.h"
#include "engine/formats/quantise.h"
#include "engine/text.h"

namespace guardbit::detail {

Safetensors open_unwrapped(const fs::path& path) {
  Safetensors file(path);
  file.rename([](const std::string& name) {
    std::vector<std::string_view> parts = split(name, '.');
    std::erase_if(parts, [](auto part) { return part == "_orig_mod" || part == "module"; });
    return fmt::to_string(fmt::join(parts, "."));
  });
  return file;
}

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
            require_finite(tensor, parameter.name);
            return transposed ? tensor.reshaped(parameter.shape).transposed() : tensor;
          }};
}

void require_finite(const Tensor& tensor, const std::string& name) {
  // In pieces, since the search for a maximum keeps wide copies of its row.
  constexpr int64_t piece = 1 << 16;
  const Tensor row = tensor.reshaped({1, tensor.count()}).contiguous();
  bool finite = true;
  for (int64_t at = 0; finite && at < row.count(); at += piece) {
    const Tensor part = row.sliced(1, at, std::min(row.count(), at + piece));
    finite = math::is_finite(block_maxima(part, 1, part.count()).item<double>());
  }
  if (finite) return;
  refuse(
      "the tensor \"{}\" has a NaN or an infinity in {}, and no model is written with one. Check "
      "the file that it comes from{}.",
      name, tensor.format().name,
      tensor.format() == fp16 ? ", or give it more range with --dtype fp32" : "");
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
