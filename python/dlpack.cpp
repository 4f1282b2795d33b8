#include "python/dlpack.h"

#include <cmath>
#include <cstring>
#include <map>

#include "engine/error.h"

namespace guardbit::python {
namespace {

namespace nb = nanobind;

double value_of(int code, const Format& f) {
  const int sign_bit = 1 << (f.grid.exponent_bits + f.grid.fraction_bits),
            one = 1 << f.grid.fraction_bits;
  const int exponent = code % sign_bit / one, fraction = code % one;
  const bool is_subnormal = exponent == 0 && f.grid.specials != Specials::positive;
  double size = std::ldexp(is_subnormal ? 2 * fraction : one + fraction,
                           exponent - exponent_bias(f) - f.grid.fraction_bits);
  if (size > largest_finite(f))
    size = f.grid.specials == Specials::ieee && fraction == 0 ? INFINITY : NAN;
  if (code == sign_bit && f.grid.specials == Specials::unsigned_zero) return NAN;
  return code >= sign_bit ? -size : size;
}

}  // namespace

Tensor copy_in_narrow(const nb::ndarray<nb::ro, nb::device::cpu>& array) {
  // By their type codes in dlpack.h, and their bits.
  static const std::map<std::pair<int, int>, std::string_view> formats{
      {{4, 16}, "bf16"},     {{7, 8}, "e3m4/ieee"},
      {{8, 8}, "e4m3/ieee"}, {{9, 8}, "e4m3/fnuz/bias11"},
      {{10, 8}, "e4m3"},     {{11, 8}, "e4m3/fnuz"},
      {{12, 8}, "e5m2"},     {{13, 8}, "e5m2/fnuz"},
      {{14, 8}, "e8m0"}};
  const auto [type, bits, lanes] = array.dtype();
  const auto found = formats.find({type, bits});
  if (found == formats.end() || lanes != 1) {
    refuse("an array of DLPack's type {} with {} bits cannot be used. Give floats.", type, bits);
  }
  const Format format = parse_format(found->second);
  Tensor x = Tensor::empty({array.shape_ptr(), array.shape_ptr() + array.ndim()}, fp32);
  const int64_t size = bits / 8;
  for (int64_t i = 0; i < x.count(); ++i) {
    int64_t offset = 0, rest = i;
    for (int axis = x.rank() - 1; axis >= 0; rest /= x.size(axis--)) {
      offset += rest % x.size(axis) * array.stride(axis);
    }
    uint16_t code = 0;
    std::memcpy(&code, static_cast<const char*>(array.data()) + offset * size, size);
    static_cast<float*>(x.data())[i] = float(value_of(code, format));
  }
  return x;
}

void mark_as_copy(nb::handle capsule) {
  struct Header {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
  };
  constexpr const char* versioned = "dltensor_versioned";
  constexpr uint64_t is_copied = 2;
  if (PyCapsule_IsValid(capsule.ptr(), versioned) == 0) return;
  static_cast<Header*>(PyCapsule_GetPointer(capsule.ptr(), versioned))->flags |= is_copied;
}

}  // namespace guardbit::python
