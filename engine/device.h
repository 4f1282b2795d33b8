#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "engine/formats/format.h"
#include "engine/peers.h"
#include "engine/random.h"

namespace guardbit {

inline constexpr int max_rank = 6;

/// Consecutive elements in a device's memory, aligned only to their own size. Null means absent.
struct Array {
  void* data = nullptr;
  Format format;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr Array operator+(int64_t elements) const {
    return {static_cast<char*>(data) + elements * element_bytes(format), format};
  }
};

/// Elements at any strides, counted in elements. A stride of zero repeats them.
struct View {
  Array array;
  int rank = 0;
  std::array<int64_t, max_rank> shape{}, strides{};
};

/// A row-major matrix, perhaps with gaps, cut into blocks that start at its corner. What is known
/// of each block lies in a dense, row-major matrix of its own.
struct Blocks {
  Array array;
  int64_t rows = 0, columns = 0, row_stride = 0;
  int64_t height = 1, width = 1;

  constexpr int64_t down() const { return (rows + height - 1) / height; }
  constexpr int64_t across() const { return (columns + width - 1) / width; }
};

/// Which of a block's values count toward its largest magnitude.
struct Counted {
  /// Magnitudes from this up do not. A NaN leaves out none.
  double below = math::not_a_number<double>;
  /// 1 for the positive values alone, and -1 for the negative ones.
  int sign = 0;
};

/// element::BlockScale of each block, and then the format's element::Trials.
struct ScaleBlocks {
  Blocks in;
  Format format;
  /// Each block's largest magnitude. With a zero point, that of its positive values, and `depths`
  /// has that of its negative ones.
  Array maxima, depths;
  /// For nested scales: the largest magnitude of all, or with `by_rows`, of each row of blocks.
  Array overall;
  bool by_rows = false;
  /// Unless zero, it stands in for each finite maximum.
  double remembered = 0;
  /// The results: one of the first two for each block, and one outer scale, or one for each row.
  float *scales = nullptr, *zero_points = nullptr, *outers = nullptr;
};

/// element::quantise on each element. The one at (i, j) draws
/// noise(split.whole(first + i * columns + j)).
struct RoundBlocks {
  Blocks in;
  Format format;
  /// Null for a format that has none.
  const float *scales = nullptr, *zero_points = nullptr;
  Seed seed;
  int64_t first = 0;
  /// Dense, and wide enough for the results. It may be `in` itself, or with `codes`, hold i8.
  Array out;
  /// Leave out the last multiplication by the scale.
  bool codes = false;
  /// Optional, one for each column: where it is not zero, the column's results are.
  const int32_t* dropped_columns = nullptr;
  Split split;
  /// Optional, and only on a device with tensor cores: a factor of all the scales, to leave out.
  const float* outer = nullptr;
};

/// Writes element::PackedRow's bytes, from what ScaleBlocks and RoundBlocks have made.
struct PackRows {
  /// fp32.
  Blocks codes;
  const float *scales = nullptr, *zero_points = nullptr, *outers = nullptr;
  bool by_rows = false;
  Array out;
};

/// element::PackedRow's values, wide, rounded to the dense `out`.
struct Unpack {
  Array packed;
  int64_t rows = 0, columns = 0;
  Array out;
  /// Optional: row i of `out` comes from row indices[i].
  const int32_t* indices = nullptr;
  /// Optional, for integers in blocks: it gets the scales, and `out` gets the codes, as i8.
  float* scales = nullptr;
};

/// Memory, and the kernels that tensors, rounding and the tape need. The rest are in
/// ops/kernels/kernels.h.
///
/// Work runs in the order of the calls. Only `download` and `synchronize` wait for it. Every kernel
/// widens what it reads to float, or to double if any of its arrays is fp64, and rounds once when
/// it writes.
class Device {
 public:
  virtual ~Device() = default;

  /// "cpu" or "cuda".
  virtual std::string_view name() const = 0;
  /// The processor and instruction set, for people.
  virtual std::string description() const = 0;
  /// The same hardware, with kernels that add in the CPU's order and so give its bits. A device
  /// that has them already returns itself.
  virtual Device& exact() { return *this; }
  /// N for "cuda:N", and -1 for the CPU.
  virtual int gpu() const { return -1; }
  /// Whether products of fp16, bf16 or tf32 run on tensor cores.
  virtual bool has_tensor_cores_for(const Format& /*type*/) const { return false; }

  /// Aligned to 256 bytes. Out of memory is an exception that says how to use less.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* data, int64_t bytes) noexcept = 0;
  /// The bytes that a run may use in all, and the most that this process has held.
  virtual int64_t memory_limit() const = 0;
  virtual int64_t peak_memory() const = 0;

  /// The host's bytes may be reused as soon as this returns.
  virtual void upload(void* to, const void* from, int64_t bytes) = 0;
  virtual void download(void* to, const void* from, int64_t bytes) = 0;
  virtual void zero(void* data, int64_t bytes) = 0;
  virtual void synchronize() = 0;
  /// The cudaStream_t that a GPU's work is queued on, for libraries that work beside it.
  virtual void* queue() const { return nullptr; }
  /// Makes what is queued on `later` from now on wait for all that is on `earlier`. Each is
  /// `queue()`, or another library's stream on this GPU.
  virtual void order(void* /*earlier*/, void* /*later*/) {}

  /// Copies between views of one shape. Equal formats, integers included, are copied bit for bit;
  /// otherwise both are floating. Axes that could be merged already are.
  virtual void convert(const View& from, const View& to) = 0;

  static constexpr size_t max_terms = 4;
  /// out = ((terms[0] + terms[1]) + ...), for up to `max_terms`. `out` may be one of the terms.
  virtual void add(std::span<const Array> terms, Array out, int64_t count) = 0;

  // The element math of the rest is in engine/formats/scale_math.h and packed_row.h.

  /// Each block's largest magnitude, or NaN if it holds one, into fp32 or fp64.
  virtual void block_maxima(const Blocks& in, Counted counted, Array maxima) = 0;
  virtual void block_scales(const ScaleBlocks&) = 0;
  virtual void round_blocks(const RoundBlocks&) = 0;
  /// Rotates each block, which is part of one row or of one column. `out` is wide and dense, and
  /// has whole blocks: the input is taken to end in zeros.
  virtual void hadamard(const Blocks& in, Array out) = 0;
  virtual void pack_rows(const PackRows&) = 0;
  virtual void unpack(const Unpack&) = 0;
};

Device& cpu();

/// N for "cuda:N", 0 for "cuda", and -1 for "cpu". Any other name is refused.
int gpu_index(std::string_view name);

/// "cpu", "cuda" or "cuda:N". Refuses a device that this machine lacks, and says what is missing.
/// With `exact`, it gives the CPU's bits.
Device& open_device(std::string_view name, bool exact = false);

}  // namespace guardbit
