#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/device.h"
#include "engine/random.h"

namespace guardbit {

struct Parameter;

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);
/// "[2, 3]"
std::string to_string(const Shape& shape);

/// A cheap handle to an array of up to six axes on a device. Copies of it are the same tensor.
///
/// Its methods are plain data movement, which no recipe, tape or observer sees. Their
/// differentiable twins are the free functions of ops/ops.h.
class Tensor {
 public:
  /// No tensor, for an optional argument.
  Tensor() = default;
  explicit operator bool() const { return state_ != nullptr; }

  static Tensor empty(const Shape& shape, const Format& format, Device& device = cpu());
  static Tensor zeros(const Shape& shape, const Format& format, Device& device = cpu());
  /// Row-major values, each rounded once to `format`.
  static Tensor from(const std::vector<double>& values, const Shape& shape, const Format& format,
                     Device& device = cpu());
  static Tensor scalar(double value, const Format& format, Device& device = cpu());
  /// One axis of int32.
  static Tensor indices(std::span<const int32_t> values, Device& device = cpu());
  /// Floating values that stay in the caller's memory. `first` points at element 0, and is held as
  /// long as any view of the tensor is. Strides count elements, and none is negative.
  static Tensor borrow(std::shared_ptr<void> first, const Shape& shape, const Shape& strides,
                       const Format& format, Device& device = cpu());

  const Shape& shape() const;
  const Shape& strides() const;
  int rank() const { return int(shape().size()); }
  /// A negative axis counts from the end, here and in every op.
  int64_t size(int axis) const { return shape()[resolve_axis(axis)]; }
  int resolve_axis(int axis) const;
  int64_t count() const { return element_count(shape()); }
  int64_t bytes() const;
  const Format& format() const;
  Device& device() const;
  bool is_contiguous() const;

  /// The first element, in the device's memory. No tensor gives a null Array.
  void* data() const;
  Array array() const { return *this ? Array{data(), format()} : Array{}; }
  /// The fp32 scale of each row of an int8 matrix; otherwise no tensor.
  const Tensor& scales() const;

  /// Rounded once; the tensor itself if it has that format. A scaled format takes a matrix, and
  /// keeps codes and scales. Rounding stochastically takes a seed: see `rounded`.
  Tensor to(const Format& format) const;
  Tensor to(Device& device) const;
  Tensor contiguous() const;
  Tensor clone() const;
  /// Row-major. T is float, double or int32_t.
  template <class T>
  std::vector<T> to_vector() const;
  template <class T>
  T item() const {
    require_one_element();
    return to_vector<T>()[0];
  }

  /// Views of the same memory. `reshaped` copies only what is not contiguous.
  Tensor reshaped(const Shape& shape) const;
  Tensor transposed(int first = -2, int second = -1) const;
  Tensor sliced(int axis, int64_t begin, int64_t end) const;
  Tensor broadcast(const Shape& shape) const;
  /// The memory of a contiguous tensor, from `offset` bytes on, read as another tensor.
  Tensor reinterpreted(int64_t offset, const Shape& shape, const Format& format,
                       const Tensor& scales = {}) const;

  /// Overwrites this tensor's elements with `from`'s, which has its shape, on any device.
  void assign(const Tensor& from) const;

  /// Points this tensor, and every copy of the handle, at `other`'s memory, or at none. A sharded
  /// weight comes and goes this way while the tape holds its handle.
  void rebind(const Tensor& other) const;

  /// Unique in the process. A view has its own.
  uint64_t id() const;
  /// The parameter whose `value` this tensor is, or null.
  Parameter* owner() const;
  void set_owner(Parameter* owner) const;
  /// For an op's result under tensor parallelism: which of the features this rank has.
  const Split& split() const;
  void set_split(const Split& split) const;

 private:
  struct State;
  State& state() const;
  Tensor view(Shape shape, Shape strides, int64_t offset) const;
  void require_one_element() const;
  void require_elements() const;

  std::shared_ptr<State> state_;
};

using Tensors = std::vector<Tensor>;

/// A tensor that goes to another rank, or one that is overwritten with what comes from there.
struct Message {
  int peer = 0;
  Tensor x;
};

/// Seeded fp64 tensors on the CPU. `first` is the index of the first element, so that a slice of a
/// larger tensor can be drawn alone.
Tensor uniform(const Shape& shape, double low, double high, Seed seed, int64_t first = 0);
Tensor normal(const Shape& shape, double deviation, Seed seed, int64_t first = 0);

}  // namespace guardbit
