#include "models/compressed/matrices.h"

#include <cstring>

#include "engine/error.h"
#include "engine/formats/packed_row.h"
#include "engine/formats/packing.h"
#include "engine/parallel.h"
#include "models/compressed/schemes.h"
#include "models/stored_tensors.h"

namespace guardbit::detail {
namespace {

using Bytes = std::vector<uint8_t>;

// How a matrix of codes lies in a tensor. Each row is a run of bits, the lowest first, that is
// padded to whole elements of `dtype`.
class Coding {
 public:
  Coding(const Format& format, std::string_view dtype, int64_t rows, int64_t columns)
      : dtype(dtype),
        rows(rows),
        columns(columns),
        bits_(dtype == "I8" ? 8 : code_bits(format)),
        word_(dtype == "I32" ? 32 : 8),
        codec_(format, bits_),
        least_(is_integer(format) ? float(element::least_code(format))
                                  : -float(largest_finite(format))),
        largest_(float(largest_finite(format))) {}

  Shape shape() const { return {rows, ceil_div(columns * bits_, word_)}; }
  int64_t row_bytes() const { return shape()[1] * word_ / 8; }

  // Whole rows, as fp32. A code that is no number of the format gives NaN.
  Tensor decode(const Bytes& bytes) const {
    std::array<float, 256> values{};
    for (uint32_t code = 0; code < 1U << bits_; ++code) {
      const float value = dtype == "I8" ? float(int8_t(code)) : codec_.value(code);
      values[code] = value >= least_ && value <= largest_ ? value : NAN;
    }
    const int64_t length = row_bytes();
    Tensor out = Tensor::empty({std::ssize(bytes) / length, columns}, fp32);
    float* const to = floats(out);
    parallel_for(out.size(0), 64, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const uint8_t* row = bytes.data() + i * length;
        for (int64_t j = 0, bit = 0; j < columns; ++j, bit += bits_) {
          const uint32_t pair = row[bit / 8] | row[(bit + bits_ - 1) / 8] << 8;
          to[i * columns + j] = values[pair >> bit % 8 & ((1U << bits_) - 1)];
        }
      }
    });
    return out;
  }

  // The bytes of a contiguous fp32 matrix of finite codes.
  Bytes encode(const Tensor& codes) const {
    const int64_t length = row_bytes();
    Bytes bytes(rows * length);
    const float* const from = floats(codes);
    for (int64_t i = 0; i < rows; ++i) {
      uint8_t* row = bytes.data() + i * length;
      for (int64_t j = 0, bit = 0; j < columns; ++j, bit += bits_) {
        const float value = from[i * columns + j];
        const uint32_t pair = (dtype == "I8" ? uint8_t(int8_t(value)) : codec_.code(value))
                              << bit % 8;
        row[bit / 8] |= uint8_t(pair);
        row[(bit + bits_ - 1) / 8] |= uint8_t(pair >> 8);
      }
    }
    return bytes;
  }

  std::string_view dtype;
  int64_t rows, columns;

 private:
  int bits_, word_;
  element::Codec codec_;
  float least_, largest_;
};

// The names, shapes and types of one matrix's tensors. Integers are either `in_words` of 32 bits,
// or take a byte each.
struct Layout {
  Layout(const Parameter& parameter, const Format& format, bool in_words)
      : prefix(parameter.module + ".weight"),
        format(format),
        codes(format,
              is_integer(format) ? (in_words ? "I32" : "I8")
                                 : (code_bits(format) == 4 ? "U8" : "F8_E4M3"),
              parameter.shape[0], parameter.shape[1]),
        height(extent() == Scaling::tensor ? codes.rows
                                           : (extent() == Scaling::tile ? length() : 1)),
        width(length() > 0 ? length() : codes.columns),
        blocks{ceil_div(codes.rows, height), ceil_div(codes.columns, width)},
        // Words of zero points run down the columns.
        zero_points(in_words && (extent() == Scaling::row || extent() == Scaling::block)
                        ? Coding(format, "I32", blocks[1], blocks[0])
                        : Coding(format, "I8", blocks[0], blocks[1])) {}

  Scaling::Extent extent() const { return format.scaling.extent; }
  int64_t length() const { return format.scaling.length; }
  bool is_nested() const { return format.scaling.rule == ScaleRule::nested; }

  std::string codes_name() const {
    return codes.dtype == "I32" || codes.dtype == "U8" ? prefix + "_packed" : prefix;
  }
  Shape scales_shape() const { return extent() == Scaling::tensor ? Shape{1} : blocks; }
  // Empty for floating scales.
  std::string_view scales_dtype() const {
    return has_floating_scales(format) ? "" : (is_nested() ? "F8_E4M3" : "U8");
  }
  Shape zero_points_shape() const {
    return zero_points.dtype == "I8" ? scales_shape() : Shape{zero_points.shape()[1], blocks[1]};
  }

  // Calls `work(code, index of its block)` on rows of codes, of which the first is row `first`.
  void for_each(const Tensor& rows, int64_t first, const auto& work) const {
    const int64_t columns = codes.columns;
    float* const all = floats(rows);
    parallel_for(rows.size(0), 64, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        int64_t block = (first + i) / height * blocks[1];
        for (int64_t start = 0; start < columns; start += width, ++block) {
          for (int64_t j = start; j < std::min(columns, start + width); ++j)
            work(all[i * columns + j], block);
        }
      }
    });
  }

  std::string prefix;
  Format format;
  Coding codes;
  // Of a block, and how many blocks there are down and across.
  int64_t height, width;
  Shape blocks;
  Coding zero_points;
};

std::span<float> elements(const Tensor& x) { return {floats(x), size_t(x.count())}; }

Bytes read_bytes(const StoredTensor& tensor, int64_t first, int64_t count) {
  Bytes bytes(count);
  tensor.file->read(tensor.offset + first, bytes.data(), count);
  return bytes;
}

Bytes transposed_words(const Bytes& words, int64_t rows) {
  Bytes out(words.size());
  const int64_t columns = std::ssize(words) / 4 / rows;
  for (int64_t i = 0; i < rows * columns; ++i) {
    std::memcpy(&out[4 * (i % columns * rows + i / columns)], &words[4 * i], 4);
  }
  return out;
}

[[noreturn]] void damaged(const StoredTensor& tensor, std::string_view problem) {
  refuse("{}: tensor \"{}\" has {}. Download or export the model again.",
         tensor.file->path().string(), tensor.name, problem);
}

struct StoredMatrix {
  Tensor decoded(const StoredTensor& tensor, const Coding& coding, const Bytes& bytes) const {
    Tensor out = coding.decode(bytes);
    if (std::ranges::any_of(elements(out), [](float x) { return x != x; })) {
      damaged(tensor, fmt::format("a code that is no number of {}", layout.format.name));
    }
    return out;
  }

  Scales read_scales() const {
    Scales found;
    const int64_t count = element_count(layout.blocks);
    if (has_floating_scales(layout.format)) {
      found.of_blocks = scales.read().to(fp32).reshaped(layout.blocks);
    } else if (layout.is_nested()) {
      // The file has the number that scales are divided by.
      const float outer = 1 / divisor.read().to(fp32).item<float>();
      if (!(outer > 0) || !math::is_finite(outer))
        damaged(divisor, "a scale that is not positive and finite");
      found.outer = Tensor::from({outer}, {1}, fp32);
      found.of_blocks = Coding(e4m3, "F8_E4M3", layout.blocks[0], layout.blocks[1])
                            .decode(read_bytes(scales, 0, count));
      for (float& scale : elements(found.of_blocks)) scale *= outer;
    } else {
      found.of_blocks = Tensor::empty(layout.blocks, fp32);
      std::ranges::transform(read_bytes(scales, 0, count), floats(found.of_blocks),
                             element::decode_e8m0);
    }
    for (const float scale : elements(found.of_blocks)) {
      if (scale < 0 || !math::is_finite(scale))
        damaged(scales, fmt::format("the scale {}, which is negative or not finite", scale));
    }

    if (!layout.format.scaling.zero_point) return found;
    const Coding& coding = layout.zero_points;
    const Bytes bytes = read_bytes(zero_points, 0, coding.rows * coding.row_bytes());
    found.zero_points =
        coding.dtype == "I8"
            ? decoded(zero_points, coding, bytes)
            : decoded(zero_points, coding, transposed_words(bytes, zero_points.shape[0]))
                  .transposed()
                  .contiguous();
    return found;
  }

  // The codes of rows [first, last), with the scales of all rows.
  Quantised read(int64_t first, int64_t last) const {
    const int64_t length = layout.codes.row_bytes();
    Quantised found{
        decoded(codes, layout.codes, read_bytes(codes, first * length, (last - first) * length)),
        read_scales()};
    if (const float* zero = floats(found.scales.zero_points)) {
      layout.for_each(found.codes, first, [=](float& code, int64_t block) { code -= zero[block]; });
    }
    return found;
  }

  Tensor values(int64_t begin, int64_t end) const {
    const int64_t columns = layout.codes.columns, first = begin / columns;
    const Quantised rows = read(first, ceil_div(end, columns));
    const float* scale = floats(rows.scales.of_blocks);
    layout.for_each(rows.codes, first, [=](float& code, int64_t block) { code *= scale[block]; });
    return rows.codes.reshaped({rows.codes.count()})
        .sliced(0, begin - first * columns, end - first * columns);
  }

  Layout layout;
  StoredTensor codes, scales, zero_points, divisor;
};

// Words are padded, so their number alone does not give the matrix's width.
void require_shape(const StoredTensor& stored, const Shape& shape) {
  Shape claimed(2);
  stored.file->read(stored.offset, claimed.data(), 2 * sizeof(int64_t));
  if (claimed == shape) return;
  damaged(stored, fmt::format("the shape {}, but the model needs {}", to_string(claimed),
                              to_string(shape)));
}

template <class T>
Tensor as_tensor(const std::vector<T>& values) {
  Tensor out = Tensor::empty({int64_t(values.size() * sizeof(T))}, byte);
  std::memcpy(out.data(), values.data(), out.bytes());
  return out;
}

// The library divides NVFP4's scales by this, and a packed row multiplies them by its inverse. A
// last bit between the two can decide a tie in bf16, so this is the first number from 1 / outer up
// for which they agree on all eight significands of e4m3.
float divisor_for(float outer) {
  // A matrix of zeros has no scale to invert.
  for (float divisor = outer > 0 ? 1 / outer : 1;; divisor = std::nextafter(divisor, INFINITY)) {
    bool agree = true;
    for (int scale = 8; scale < 16; ++scale)
      agree &= float(scale) / divisor == float(scale) * (1 / divisor);
    if (agree) return divisor;
  }
}

// The scales as the file has them.
Tensor stored_scales(const Layout& layout, const Scales& scales) {
  if (has_floating_scales(layout.format)) {
    const Grid grid = scale_format(layout.format).grid;
    return scales.of_blocks.to(grid == fp16.grid ? fp16 : (grid == bf16.grid ? bf16 : fp32));
  }
  const Tensor inner = scales.of_blocks.clone();
  const auto outer = scales.outer.item<float>();
  for (float& scale : elements(inner)) scale = outer > 0 ? scale / outer : 0;
  if (layout.is_nested()) {
    const Coding coding(e4m3, "F8_E4M3", layout.blocks[0], layout.blocks[1]);
    return as_tensor(coding.encode(inner.to(e4m3)));
  }
  Bytes exponents;
  for (const float scale : elements(inner)) exponents.push_back(math::to_bits(scale) >> 23);
  return as_tensor(exponents);
}

}  // namespace

void attach_compressed(Parameter& parameter, const Format& format, const Safetensors& file,
                       std::set<std::string>& used) {
  StoredMatrix matrix{
      {parameter, format, file.find(parameter.module + ".weight_packed") != nullptr}};
  const Layout& layout = matrix.layout;
  const auto take = [&](const std::string& name, const Shape& shape, std::string_view dtype) {
    used.insert(name);
    // Some writers give a single scale no axis.
    const StoredTensor* found = file.find(name);
    const bool is_scalar = found != nullptr && found->shape.empty() && shape == Shape{1};
    return file.at(name, is_scalar ? Shape{} : shape, dtype);
  };
  matrix.codes = take(layout.codes_name(), layout.codes.shape(), layout.codes.dtype);
  matrix.scales = take(layout.prefix + "_scale", layout.scales_shape(), layout.scales_dtype());
  if (matrix.scales.format == fp64) damaged(matrix.scales, "scales in F64, which are not read");
  if (layout.is_nested()) matrix.divisor = take(layout.prefix + "_global_scale", {1}, "F32");
  if (format.scaling.zero_point) {
    matrix.zero_points =
        take(layout.prefix + "_zero_point", layout.zero_points_shape(), layout.zero_points.dtype);
  }
  if (layout.codes.dtype == "I32") {
    require_shape(take(layout.prefix + "_shape", {2}, "I64"), parameter.shape);
  }

  parameter.source = [matrix](int64_t begin, int64_t end) { return matrix.values(begin, end); };
  // An adapter may replace an embedding or a head, and those are never kept packed anyway.
  if (parameter.reach != Reach::always) return;
  parameter.codes_format = with_scales_in(format, matrix.scales.format.value_or(fp32));
  parameter.read_codes = [matrix] { return matrix.read(0, matrix.layout.codes.rows); };
}

std::vector<TensorEntry> compressed_entries(const Parameter& parameter, const Format& format,
                                            std::function<Tensor(const Parameter&)> whole) {
  const Layout layout(parameter, format, true);
  if (const int64_t columns = parameter.shape[1];
      layout.extent() == Scaling::block && columns % layout.width != 0) {
    refuse(
        "\"{}\" has {} columns, and compressed-tensors needs whole blocks, of {} in {}. Choose "
        "blocks that divide them, or a scale for each row.",
        parameter.name, columns, layout.width, format.name);
  }

  // The first entry quantises the matrix, and leaves the scales for those that follow.
  const auto scales = std::make_shared<Scales>();
  const auto codes = [=, &parameter, whole = std::move(whole)] {
    const Tensor matrix = whole(parameter).reshaped(parameter.shape);
    require_finite(matrix, parameter.name);
    const Quantised found = quantised(matrix, format, parameter.seed_for("export"));
    *scales = found.scales;
    require_finite(scales->of_blocks, layout.prefix + "_scale");
    if (const float* zero = floats(scales->zero_points)) {
      layout.for_each(found.codes, 0, [=](float& code, int64_t block) { code += zero[block]; });
    }
    return as_tensor(layout.codes.encode(found.codes));
  };
  const auto zero_points = [=] {
    const Coding& coding = layout.zero_points;
    const Tensor all = std::exchange(scales->zero_points, {});
    if (coding.dtype == "I8") return as_tensor(coding.encode(all));
    return as_tensor(transposed_words(coding.encode(all.transposed().contiguous()), coding.rows));
  };
  const auto divisor = [=] {
    Tensor inverse = Tensor::from({divisor_for(scales->outer.item<float>())}, {1}, fp32);
    require_finite(inverse, layout.prefix + "_global_scale");
    return inverse;
  };

  std::vector<TensorEntry> entries{
      {layout.codes_name(), layout.codes.shape(), {}, codes, layout.codes.dtype},
      {layout.prefix + "_scale",
       layout.scales_shape(),
       {},
       [=] {
         return stored_scales(layout, {std::exchange(scales->of_blocks, {}), {}, scales->outer});
       },
       layout.scales_dtype()}};
  if (format.scaling.zero_point) {
    entries.push_back({layout.prefix + "_zero_point",
                       layout.zero_points_shape(),
                       {},
                       zero_points,
                       layout.zero_points.dtype});
  }
  if (layout.is_nested()) entries.push_back({layout.prefix + "_global_scale", {1}, {}, divisor});
  if (is_integer(format)) {
    entries.push_back(
        {layout.prefix + "_shape", {2}, {}, [&] { return as_tensor(parameter.shape); }, "I64"});
  }
  return entries;
}

}  // namespace guardbit::detail
