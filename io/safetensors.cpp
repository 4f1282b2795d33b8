#include "io/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <set>

#include "engine/error.h"
#include "engine/parallel.h"
#include "io/json.h"

namespace guardbit {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors are little-endian");

struct Dtype {
  std::string_view name;
  uint64_t bits;
  std::optional<Format> format;
};

// Those without a format are known only by size, so that a file's unused buffers do no harm.
// clang-format off
constexpr auto dtypes = std::to_array<Dtype>({
    {"F64", 64, fp64}, {"F32", 32, fp32}, {"F16", 16, fp16}, {"BF16", 16, bf16},
    {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E8M0", 8},
    {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F4", 4}, {"BOOL", 8}, {"C64", 64},
    {"I64", 64}, {"I32", 32}, {"I16", 16}, {"I8", 8}, {"U64", 64}, {"U32", 32}, {"U16", 16}, {"U8", 8},
});
// clang-format on

constexpr uint64_t length_bytes = 8;

[[noreturn]] void damaged(const fs::path& path, std::string_view problem) {
  refuse("{} is not a sound safetensors file: {}. Download or export it again.", path.string(),
         problem);
}

std::string read_header(const InputFile& file) {
  if (file.size() < length_bytes) {
    damaged(file.path(), fmt::format("it has only {} bytes", file.size()));
  }
  uint64_t length = 0;
  file.read(0, &length, length_bytes);
  if (std::string_view(reinterpret_cast<const char*>(&length), length_bytes) == "version ") {
    refuse("{} is a Git LFS pointer, not the tensors. Run `git lfs pull` in its repository.",
           file.path().string());
  }
  if (length > safetensors_header_limit) {
    damaged(file.path(), fmt::format("bytes 0 to 7 give a header of {} bytes, and the limit is {}",
                                     length, safetensors_header_limit));
  }
  if (length > file.size() - length_bytes) {
    damaged(file.path(), fmt::format("it is cut short at byte {}, inside a header of {} bytes",
                                     file.size(), length));
  }
  std::string header(length, '\0');
  file.read(length_bytes, header.data(), length);
  return header;
}

std::optional<Shape> read_sizes(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return {};
  Shape sizes;
  for (const Json& size : *list) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) return {};
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

// Bytes [begin, end) of the data that follows the header.
struct Extent {
  uint64_t begin, end;
  std::string name;
  auto operator<=>(const Extent&) const = default;
};

// Fills in the tensor's dtype and shape.
Extent read_entry(const Json& entry, StoredTensor& tensor) {
  const auto wrong = [&](std::string_view problem) {
    damaged(tensor.file->path(), fmt::format("tensor \"{}\" {}", tensor.name, problem));
  };
  const auto spelled = entry.find("dtype");
  if (spelled == entry.end() || !spelled->is_string()) wrong("has no dtype");
  tensor.dtype = spelled->get<std::string>();
  const auto* dtype = std::find_if(dtypes.begin(), dtypes.end(),
                                   [&](const Dtype& known) { return known.name == tensor.dtype; });
  if (dtype == dtypes.end()) wrong(fmt::format("has the unknown dtype \"{}\"", tensor.dtype));
  tensor.format = dtype->format;

  const std::optional<Shape> shape = read_sizes(entry, "shape");
  if (!shape) wrong("has no shape that is a list of sizes");
  tensor.shape = *shape;
  const std::optional<Shape> offsets = read_sizes(entry, "data_offsets");
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    wrong("has no data_offsets of the form [begin, end]");
  }

  uint64_t bits = dtype->bits, spanned = bits;
  for (const int64_t size : tensor.shape) {
    // The strides of a tensor with no elements must fit too.
    if (__builtin_mul_overflow(spanned, std::max<int64_t>(size, 1), &spanned)) {
      wrong("has a shape too large for any file");
    }
    bits *= size;
  }
  Extent extent{uint64_t(offsets->front()), uint64_t(offsets->back()), tensor.name};
  if (bits % 8 != 0 || bits / 8 != extent.end - extent.begin) {
    wrong(fmt::format("is {} {}, which takes {} bytes, but its data_offsets give it {}",
                      tensor.dtype, to_string(tensor.shape), bits / 8, extent.end - extent.begin));
  }
  return extent;
}

void require_exact_cover(std::vector<Extent> extents, const InputFile& file, uint64_t start) {
  std::sort(extents.begin(), extents.end());
  uint64_t covered = 0;
  for (const Extent& extent : extents) {
    if (extent.begin != covered) {
      damaged(file.path(),
              fmt::format("tensor \"{}\" starts at byte {}, but what comes before it ends at {}",
                          extent.name, start + extent.begin, start + covered));
    }
    if (extent.end > file.size() - start) {
      damaged(file.path(),
              fmt::format("it is cut short at byte {}, and tensor \"{}\" runs to byte {}",
                          file.size(), extent.name, start + extent.end));
    }
    covered = extent.end;
  }
  if (start + covered != file.size()) {
    damaged(file.path(), fmt::format("its tensors end at byte {}, but it has {} bytes",
                                     start + covered, file.size()));
  }
}

const Format& readable_format(const StoredTensor& tensor) {
  if (!tensor.format) {
    refuse(
        "{}: tensor \"{}\" is stored as {}. Use a checkpoint in F32, F16, BF16 or F64; a recipe "
        "can quantise it.",
        tensor.file->path().string(), tensor.name, tensor.dtype);
  }
  return *tensor.format;
}

Tensor read_elements(const StoredTensor& tensor, int64_t begin, int64_t end) {
  const Format& format = readable_format(tensor);
  Tensor piece = Tensor::empty({end - begin}, format);
  tensor.file->read(tensor.offset + begin * element_bytes(format), piece.data(), piece.bytes());
  return piece;
}

// Columns [first, last) of a matrix.
Tensor read_columns(const StoredTensor& tensor, int64_t first, int64_t last) {
  const int64_t rows = tensor.shape[0], columns = tensor.shape[1], width = last - first;
  if (width == columns) return tensor.read();
  Tensor strip = Tensor::empty({rows, width}, readable_format(tensor));
  const int64_t bytes = element_bytes(strip.format());
  for (int64_t row = 0; row < rows; ++row) {
    tensor.file->read(tensor.offset + (row * columns + first) * bytes,
                      (strip.array() + row * width).data, width * bytes);
  }
  return strip;
}

void require_inside(const StoredTensor& tensor, int64_t begin, int64_t end) {
  if (begin < 0 || begin > end || end > element_count(tensor.shape)) {
    refuse("{}: tensor \"{}\" is {}, and has no elements {} to {}.", tensor.file->path().string(),
           tensor.name, to_string(tensor.shape), begin, end);
  }
}

std::string_view dtype_of(const Format& format) {
  for (const Dtype& dtype : dtypes) {
    if (dtype.format && dtype.format->storage == format.storage) return dtype.name;
  }
  refuse("{} tensors cannot be saved. Choose fp64, fp32, fp16 or bf16.", format.name);
}

std::string json_string(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string header_entry(const TensorEntry& entry, std::string_view dtype, int64_t begin,
                         int64_t end) {
  return fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                     json_string(entry.name), dtype, Json(entry.shape).dump(), begin, end);
}

}  // namespace

Tensor StoredTensor::read() const {
  return read_elements(*this, 0, element_count(shape)).reshaped(shape);
}

Source StoredTensor::source() const {
  return [tensor = *this](int64_t begin, int64_t end) {
    require_inside(tensor, begin, end);
    return read_elements(tensor, begin, end);
  };
}

Source StoredTensor::transposed_source() const {
  if (shape.size() != 2) {
    refuse("{}: tensor \"{}\" is {}, not a matrix.", file->path().string(), name, to_string(shape));
  }
  return [tensor = *this](int64_t begin, int64_t end) {
    require_inside(tensor, begin, end);
    if (begin == end) return read_elements(tensor, 0, 0);
    const int64_t rows = tensor.shape[0], first = begin / rows;
    const Tensor strip = read_columns(tensor, first, ceil_div(end, rows)).transposed();
    return strip.reshaped({strip.count()}).sliced(0, begin - first * rows, end - first * rows);
  };
}

Safetensors::Safetensors(const fs::path& path) : files_{path} {
  if (path.extension() == ".json") {
    open_index(path);
  } else {
    open_file(path);
  }
}

void Safetensors::open_file(const fs::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  const std::string text = read_header(*file);
  const uint64_t start = length_bytes + text.size();
  const Json header = parse_json(text, "the header of " + path.string());
  if (!header.is_object()) damaged(path, "its header is not a JSON object");

  std::vector<Extent> extents;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") {
      StoredTensor tensor{.name = name, .file = file};
      extents.push_back(read_entry(entry, tensor));
      tensor.offset = start + extents.back().begin;
      tensors_.emplace(name, std::move(tensor));
      continue;
    }
    for (const auto& [key, value] : entry.items()) {
      if (!entry.is_object() || !value.is_string()) {
        damaged(path, "its __metadata__ does not map names to text");
      }
      metadata_[key] = value.get<std::string>();
    }
  }
  require_exact_cover(std::move(extents), *file, start);
}

void Safetensors::open_index(const fs::path& path) {
  const Json index = read_json(path);
  const auto places = index.find("weight_map");
  if (places == index.end() || !places->is_object()) {
    refuse("{} has no \"weight_map\" of tensors to files. Download or export the model again.",
           path.string());
  }
  std::map<std::string, std::vector<std::string>> contents;
  for (const auto& [name, place] : places->items()) {
    const std::string shard = place.is_string() ? place.get<std::string>() : "";
    if (!shard.ends_with(".safetensors") ||
        shard.find_first_of(std::string_view("/\\\0", 3)) != std::string::npos) {
      refuse("{} puts tensor \"{}\" in {}. It must name a .safetensors file in its own folder.",
             path.string(), name, place.dump());
    }
    contents[shard].push_back(name);
  }
  for (const auto& [file, names] : contents) {
    const Safetensors shard(path.parent_path() / file);
    files_.push_back(shard.path());
    metadata_.insert(shard.metadata().begin(), shard.metadata().end());
    for (const std::string& name : names) {
      if (shard.find(name) == nullptr) {
        refuse(
            "{} puts tensor \"{}\" in {}, which does not have it. Download or export the model "
            "again.",
            path.string(), name, file);
      }
      tensors_.emplace(name, *shard.find(name));
    }
  }
}

void Safetensors::rename(const std::function<std::string(const std::string&)>& new_name) {
  std::map<std::string, StoredTensor> renamed;
  for (const auto& [name, tensor] : tensors_) {
    const auto [place, is_new] = renamed.emplace(new_name(name), tensor);
    if (is_new) continue;
    refuse("{} has both \"{}\" and \"{}\", which are one tensor. Save it again from one model.",
           path().string(), place->second.name, name);
  }
  tensors_ = std::move(renamed);
}

const StoredTensor* Safetensors::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const StoredTensor& Safetensors::at(const std::string& name, const Shape& shape,
                                    std::string_view dtype) const {
  constexpr std::string_view fix = "Check that the file and its settings are of the same model.";
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) refuse("{} has no tensor \"{}\". {}", path().string(), name, fix);
  if (dtype.empty()) {
    readable_format(*tensor);
  } else if (tensor->dtype != dtype) {
    refuse("{}: tensor \"{}\" is stored as {}, but the model needs {}. {}",
           tensor->file->path().string(), name, tensor->dtype, dtype, fix);
  }
  if (tensor->shape != shape) {
    refuse("{}: tensor \"{}\" is {}, but the model needs {}. {}", tensor->file->path().string(),
           name, to_string(tensor->shape), to_string(shape), fix);
  }
  return *tensor;
}

void write_safetensors(const fs::path& path, const std::vector<TensorEntry>& entries,
                       const Metadata& metadata) {
  std::string header = "{\"__metadata__\":{";
  for (const auto& [key, value] : metadata) {
    header += (header.back() == '{' ? "" : ",") + json_string(key) + ":" + json_string(value);
  }
  header += "}";

  // A tensor's format may be known only once it is given, so the header is written last, into
  // room that suits the longest dtype and the widest elements.
  std::set<std::string_view> names{"__metadata__"};
  auto room = int64_t(header.size()) + 1;
  int64_t most = 0;
  for (const TensorEntry& entry : entries) {
    if (!names.insert(entry.name).second) {
      refuse("{} cannot hold two entries named \"{}\".", path.string(), entry.name);
    }
    most += element_count(entry.shape) * element_bytes(fp64);
    room +=
        int64_t(header_entry(entry, entry.dtype.empty() ? "BF16" : entry.dtype, most, most).size());
  }
  room = round_up(room, 8);

  OutputFile file(path);
  file.write({reinterpret_cast<const char*>(&room), length_bytes});
  file.write(std::string(room, ' '));
  int64_t written = 0;
  for (const TensorEntry& entry : entries) {
    Tensor tensor = entry.tensor().to(cpu());
    if (entry.dtype.empty() && tensor.count() != element_count(entry.shape)) {
      refuse("{}: tensor \"{}\" was declared as {}, but is {}.", path.string(), entry.name,
             to_string(entry.shape), to_string(tensor.shape()));
    }
    const Format format = entry.format.value_or(tensor.format());
    const std::string_view dtype = entry.dtype.empty() ? dtype_of(format) : entry.dtype;
    tensor = tensor.to(format).contiguous();
    file.write({static_cast<const char*>(tensor.data()), size_t(tensor.bytes())});
    header += header_entry(entry, dtype, written, written + tensor.bytes());
    written += tensor.bytes();
  }
  file.overwrite(length_bytes, header + "}");
  file.commit();
}

}  // namespace guardbit
