#include "engine/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>

#include "engine/error.h"
#include "engine/formats/packing.h"
#include "engine/parallel.h"

namespace guardbit {
namespace {

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

void check_shape(const Shape& shape) {
  if (shape.size() > max_rank) {
    refuse("the shape {} has more than {} axes. Merge some.", to_string(shape), max_rank);
  }
  double count = 1;
  for (const int64_t size : shape) {
    if (size < 0) refuse("the shape {} has a negative size.", to_string(shape));
    count *= double(size);
  }
  if (count > 0x1p56) refuse("the shape {} has too many elements.", to_string(shape));
}

bool is_quantised(const Tensor& x) { return x.scales() || x.format().storage == Storage::packed; }

uint64_t new_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

// Drawing is most of the start of a run from random weights. Wider vectors change no bit of it.
#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void draw_normal(double* to, int64_t count, double deviation, Seed seed, int64_t first) {
  for (int64_t i = 0; i < count; ++i) to[i] = seed.uniform(first + i);
#pragma omp simd
  for (int64_t i = 0; i < count / 2; ++i) Seed::to_normal(to[2 * i], to[2 * i + 1], deviation);
}

// Views of two tensors of one shape, with each run of axes that is contiguous in both made one.
std::pair<View, View> merged_views(const Tensor& a, const Tensor& b) {
  View x{a.array()};
  View y{b.array()};
  for (int axis = 0; axis < a.rank(); ++axis) {
    const int64_t size = a.shape()[axis];
    if (size == 1) continue;
    const bool joins = x.rank > 0 && x.strides[x.rank - 1] == size * a.strides()[axis] &&
                       y.strides[x.rank - 1] == size * b.strides()[axis];
    const int at = joins ? x.rank - 1 : x.rank++;
    x.shape[at] = joins ? x.shape[at] * size : size;
    x.strides[at] = a.strides()[axis];
    y.strides[at] = b.strides()[axis];
  }
  if (x.rank == 0) x.shape[0] = x.strides[0] = y.strides[0] = x.rank = 1;
  y.rank = x.rank;
  y.shape = x.shape;
  return {x, y};
}

}  // namespace

struct Tensor::State {
  std::shared_ptr<char> first;  // Points at element 0, and owns the whole allocation.
  Shape shape, strides;
  Format format;
  Device* device = nullptr;
  Tensor scales;
  uint64_t id = new_id();
  Parameter* owner = nullptr;
  Split split;
};

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Tensor::State& Tensor::state() const {
  if (!state_) refuse("an absent tensor was used where one is required.");
  return *state_;
}

Tensor Tensor::empty(const Shape& shape, const Format& format, Device& device) {
  check_shape(shape);
  const bool in_rows = is_scaled(format) || format.storage == Storage::packed;
  if (in_rows && shape.size() != 2) {
    refuse("{} has a scale for each row, so it needs a matrix, not the shape {}.", format.name,
           to_string(shape));
  }
  if (format.function != nullptr)
    refuse("{} is a function, and has no codes to store. Round to it instead.", format.name);
  if (in_rows && code_bits(format) > 8) refuse("{} is too wide to be packed.", format.name);
  if (!in_rows && is_table(format) && &device != &cpu()) {
    refuse("on a GPU, a table needs a scale: add /tensor or /block32 to {}, or use the CPU.",
           format.name);
  }
  const int64_t bytes = std::max<int64_t>(1, detail::tensor_bytes(shape, format));
  std::shared_ptr<char> memory(static_cast<char*>(device.allocate(bytes)),
                               [&device, bytes](char* data) { device.release(data, bytes); });
  Tensor tensor;
  tensor.state_ = std::make_shared<State>(
      State{std::move(memory), shape, row_major_strides(shape), format, &device});
  if (format == int8) tensor.state_->scales = zeros({shape[0]}, fp32, device);
  return tensor;
}

Tensor Tensor::zeros(const Shape& shape, const Format& format, Device& device) {
  Tensor tensor = empty(shape, format, device);
  if (tensor.count() > 0) device.zero(tensor.data(), tensor.bytes());
  return tensor;
}

Tensor Tensor::from(const std::vector<double>& values, const Shape& shape, const Format& format,
                    Device& device) {
  const Tensor wide = empty(shape, fp64);
  if (wide.count() != std::ssize(values)) {
    refuse("{} values cannot fill the shape {}.", values.size(), to_string(shape));
  }
  std::copy(values.begin(), values.end(), static_cast<double*>(wide.data()));
  return wide.to(format).to(device);
}

Tensor Tensor::scalar(double value, const Format& format, Device& device) {
  return from({value}, {}, format, device);
}

Tensor Tensor::indices(std::span<const int32_t> values, Device& device) {
  Tensor tensor = empty({std::ssize(values)}, int32, device);
  if (!values.empty()) device.upload(tensor.data(), values.data(), tensor.bytes());
  return tensor;
}

Tensor Tensor::borrow(std::shared_ptr<void> first, const Shape& shape, const Shape& strides,
                      const Format& format, Device& device) {
  check_shape(shape);
  if (element_count(shape) == 0) return empty(shape, format, device);
  if (!first || !is_floating(format) || strides.size() != shape.size() ||
      std::ranges::any_of(strides, [](int64_t stride) { return stride < 0; }) ||
      reinterpret_cast<uintptr_t>(first.get()) % element_bytes(format) != 0) {
    refuse(
        "borrow: {} {} with the strides {} cannot be read in place. It takes aligned floating "
        "values, and a stride of 0 or more for each axis.",
        format.name, to_string(shape), to_string(strides));
  }
  Tensor tensor;
  tensor.state_ = std::make_shared<State>(
      State{std::static_pointer_cast<char>(std::move(first)), shape, strides, format, &device});
  return tensor;
}

const Shape& Tensor::shape() const { return state().shape; }
const Shape& Tensor::strides() const { return state().strides; }
const Format& Tensor::format() const { return state().format; }
int64_t Tensor::bytes() const { return detail::tensor_bytes(shape(), format()); }
Device& Tensor::device() const { return *state().device; }
const Tensor& Tensor::scales() const { return state().scales; }
uint64_t Tensor::id() const { return state().id; }
Parameter* Tensor::owner() const { return state().owner; }
void Tensor::set_owner(Parameter* owner) const { state().owner = owner; }
const Split& Tensor::split() const { return state().split; }
void Tensor::set_split(const Split& split) const { state().split = split; }

void* Tensor::data() const {
  if (!state().first) fail("a sharded tensor was read outside the module that gathers it.");
  return state_->first.get();
}

int Tensor::resolve_axis(int axis) const {
  if (axis < -rank() || axis >= rank()) {
    refuse("the shape {} has no axis {}.", to_string(shape()), axis);
  }
  return axis < 0 ? axis + rank() : axis;
}

void Tensor::require_one_element() const {
  if (count() != 1) refuse("item: the shape {} is not one element.", to_string(shape()));
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape()[axis] != 1 && strides()[axis] != expected) return false;
    expected *= shape()[axis];
  }
  return true;
}

void Tensor::assign(const Tensor& from) const {
  if (from.shape() != shape()) {
    refuse("assign: the shapes {} and {} differ.", to_string(from.shape()), to_string(shape()));
  }
  if (count() == 0) return;
  if (from.format() != format()) {
    if (from.format() == int32 || format() == int32) {
      refuse("indices cannot be converted from {} to {}.", from.format().name, format().name);
    }
    if (is_quantised(from)) return assign(from.to(is_quantised(*this) ? fp64 : format()));
    if (is_quantised(*this)) return assign(detail::quantise(from.to(cpu()), format()));
  }
  if (format().storage == Storage::packed) {
    return reinterpreted(0, {bytes()}, detail::byte)
        .assign(from.reinterpreted(0, {bytes()}, detail::byte));
  }
  if (&from.device() == &device()) {
    const auto [source, target] = merged_views(from, *this);
    device().convert(source, target);
  } else if (from.format() != format() || !from.is_contiguous()) {
    return assign(from.to(format()).contiguous());
  } else if (!is_contiguous()) {
    return assign(from.to(device()));
  } else if (&device() == &cpu()) {
    from.device().download(data(), from.data(), bytes());
  } else {
    device().upload(data(), from.to(cpu()).data(), bytes());
  }
  if (scales()) scales().assign(from.scales());
}

Tensor Tensor::to(const Format& target) const {
  if (target == format()) return *this;
  if (is_quantised(*this) && is_floating(target) && count() > 0) {
    return detail::dequantise(*this, target);
  }
  Tensor out = empty(shape(), target, device());
  out.assign(*this);
  return out;
}

Tensor Tensor::to(Device& target) const {
  if (&target == &device()) return *this;
  Tensor out = empty(shape(), format(), target);
  out.assign(*this);
  return out;
}

Tensor Tensor::clone() const {
  Tensor out = empty(shape(), format(), device());
  out.assign(*this);
  return out;
}

Tensor Tensor::contiguous() const { return is_contiguous() ? *this : clone(); }

template <class T>
std::vector<T> Tensor::to_vector() const {
  const Format target = std::is_same_v<T, int32_t> ? int32 : (sizeof(T) == 8 ? fp64 : fp32);
  const Tensor host = to(cpu()).to(target).contiguous();
  const auto* values = static_cast<const T*>(host.data());
  return {values, values + count()};
}
template std::vector<float> Tensor::to_vector() const;
template std::vector<double> Tensor::to_vector() const;
template std::vector<int32_t> Tensor::to_vector() const;

Tensor Tensor::view(Shape shape, Shape strides, int64_t offset) const {
  Tensor tensor;
  std::shared_ptr<char> first(state().first, static_cast<char*>(data()) + offset);
  tensor.state_ = std::make_shared<State>(
      State{std::move(first), std::move(shape), std::move(strides), format(), &device(), scales()});
  if (scales() && (tensor.rank() != 2 || tensor.strides() != this->strides())) {
    refuse(
        "an {} matrix can be sliced, but has no other views, since each row has a scale. "
        "Convert it to a floating format first.",
        format().name);
  }
  return tensor;
}

void Tensor::require_elements() const {
  if (format().storage != Storage::packed) return;
  refuse("a packed {} matrix has no views but its rows. Convert it to a floating format first.",
         format().name);
}

Tensor Tensor::reshaped(const Shape& target) const {
  require_elements();
  check_shape(target);
  if (element_count(target) != count()) {
    refuse("reshape: {} and {} differ in size.", to_string(shape()), to_string(target));
  }
  return contiguous().view(target, row_major_strides(target), 0);
}

Tensor Tensor::transposed(int first, int second) const {
  require_elements();
  Shape sizes = shape();
  Shape steps = strides();
  std::swap(sizes[resolve_axis(first)], sizes[resolve_axis(second)]);
  std::swap(steps[resolve_axis(first)], steps[resolve_axis(second)]);
  return view(std::move(sizes), std::move(steps), 0);
}

Tensor Tensor::sliced(int axis, int64_t begin, int64_t end) const {
  axis = resolve_axis(axis);
  if (axis > 0) require_elements();
  if (begin < 0 || begin > end || end > shape()[axis]) {
    refuse("slice: [{}, {}) is outside axis {} of {}.", begin, end, axis, to_string(shape()));
  }
  Shape sizes = shape();
  sizes[axis] = end - begin;
  const int64_t step = format().storage == Storage::packed
                           ? detail::tensor_bytes({1, size(1)}, format())
                           : strides()[axis] * element_bytes(format());
  Tensor out = view(std::move(sizes), strides(), begin * step);
  if (scales() && axis == 0) out.state_->scales = scales().sliced(0, begin, end);
  return out;
}

Tensor Tensor::broadcast(const Shape& target) const {
  require_elements();
  check_shape(target);
  const int added = int(target.size()) - rank();
  Shape steps(target.size(), 0);
  for (int axis = 0; axis < rank(); ++axis) {
    if (added >= 0 && shape()[axis] == target[added + axis]) {
      steps[added + axis] = strides()[axis];
    } else if (added < 0 || shape()[axis] != 1) {
      refuse("the shape {} cannot be broadcast to {}.", to_string(shape()), to_string(target));
    }
  }
  return view(target, std::move(steps), 0);
}

Tensor Tensor::reinterpreted(int64_t offset, const Shape& target, const Format& target_format,
                             const Tensor& target_scales) const {
  check_shape(target);
  const int64_t width = element_bytes(target_format);
  if (!is_contiguous() || offset < 0 || offset % width != 0 ||
      offset + detail::tensor_bytes(target, target_format) > bytes() ||
      bool(target_scales) != (target_format == int8)) {
    refuse("{} {} does not fit at byte {} of {} {}.", target_format.name, to_string(target), offset,
           format().name, to_string(shape()));
  }
  Tensor out = view(shape(), strides(), offset);
  *out.state_ = {out.state_->first, target,    row_major_strides(target),
                 target_format,     &device(), target_scales};
  return out;
}

void Tensor::rebind(const Tensor& other) const {
  if (other && (other.shape() != shape() || other.format() != format() || !other.is_contiguous() ||
                &other.device() != &device())) {
    refuse("rebind: {} {} cannot stand for {} {}.", other.format().name, to_string(other.shape()),
           format().name, to_string(shape()));
  }
  state().first = other ? other.state().first : nullptr;
  state().scales = other ? other.scales() : Tensor();
  state().strides = row_major_strides(shape());
}

Tensor uniform(const Shape& shape, double low, double high, Seed seed, int64_t first) {
  Tensor out = Tensor::empty(shape, fp64);
  auto* values = static_cast<double*>(out.data());
  parallel_for(out.count(), 16384, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) values[i] = low + (high - low) * seed.uniform(first + i);
  });
  return out;
}

// Seed::normal for each index, with both numbers of a pair from one transform.
Tensor normal(const Shape& shape, double deviation, Seed seed, int64_t first) {
  check_shape(shape);
  const int64_t skipped = first % 2;
  const int64_t count = element_count(shape);
  const Tensor pairs = Tensor::empty({round_up(skipped + count, 2)}, fp64);
  auto* values = static_cast<double*>(pairs.data());
  parallel_for(pairs.count(), 2048, [=](int64_t begin, int64_t end) {
    draw_normal(values + begin, end - begin, deviation, seed, first - skipped + begin);
  });
  return pairs.sliced(0, skipped, skipped + count).reshaped(shape);
}

}  // namespace guardbit
