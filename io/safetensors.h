#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/module.h"
#include "io/files.h"

namespace guardbit {

using Metadata = std::map<std::string, std::string>;

inline constexpr uint64_t safetensors_header_limit = 100'000'000;

/// Where a tensor lies in a file, which stays open as long as this or a source of it lives.
struct StoredTensor {
  std::string name;
  /// As the file spells it: "BF16".
  std::string dtype;
  /// fp64, fp32, fp16 or bf16. Reading any other dtype is an InputError.
  std::optional<Format> format;
  Shape shape;
  std::shared_ptr<const InputFile> file;
  uint64_t offset = 0;

  /// The whole tensor, on the CPU.
  Tensor read() const;
  /// Reads only the elements that it is asked for.
  Source source() const;
  /// The same for the transpose of a matrix.
  Source transposed_source() const;
};

/// The checked table of contents of a `.safetensors` file, or of the shards that a
/// `.safetensors.index.json` lists beside itself. A file that is cut short, or whose header does
/// not account for each of its bytes once, is an InputError.
class Safetensors {
 public:
  explicit Safetensors(const fs::path& path);

  const fs::path& path() const { return files_.front(); }
  /// The file, or the index and then its shards.
  const std::vector<fs::path>& files() const { return files_; }
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }

  /// Changes the names that tensors are found by. Each keeps the file's own, for messages.
  void rename(const std::function<std::string(const std::string&)>& new_name);

  /// Null if there is none.
  const StoredTensor* find(const std::string& name) const;
  /// Refuses a tensor that is missing, has another shape, or has another type than `dtype`, which
  /// by default is any that can be read.
  const StoredTensor& at(const std::string& name, const Shape& shape,
                         std::string_view dtype = {}) const;

 private:
  void open_file(const fs::path& path);
  void open_index(const fs::path& path);

  std::vector<fs::path> files_;
  Metadata metadata_;
  std::map<std::string, StoredTensor> tensors_;
};

/// A tensor to be written.
struct TensorEntry {
  std::string name;
  Shape shape;
  /// The floating format that it is rounded to; by default its own. tf32 is stored as F32.
  std::optional<Format> format;
  /// Gives a tensor of that many elements. It is called once, in the order of the entries.
  std::function<Tensor()> tensor;
  /// For a type that no tensor has, its name in the file: "F8_E4M3". `tensor` then gives the bytes.
  std::string_view dtype;
};

/// Replaces the file atomically, holding one tensor at a time. Its bytes depend on the arguments
/// alone.
void write_safetensors(const fs::path& path, const std::vector<TensorEntry>& entries,
                       const Metadata& metadata = {{"format", "pt"}});

}  // namespace guardbit
