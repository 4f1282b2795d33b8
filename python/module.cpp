// guardbit._engine: the private half of the package. This file has its errors and its tensors.

#include <nanobind/ndarray.h>

#include <bit>

#include "engine/error.h"
#include "engine/formats/defined.h"
#include "engine/recipe.h"
#include "python/binding.h"
#include "python/dlpack.h"

namespace guardbit::python {
namespace {

template <class Array>
Tensor borrowed(const Array& array, const std::shared_ptr<void>& owner, Device& device) {
  using Code = nb::dlpack::dtype_code;
  const auto [type, bits, lanes] = array.dtype();
  if (type != uint8_t(Code::Float) && type != uint8_t(Code::Bfloat))
    refuse("only floats can be borrowed.");
  const Format format = type == uint8_t(Code::Bfloat) ? bf16
                        : bits == 16                  ? fp16
                        : bits == 32                  ? fp32
                                                      : fp64;
  return Tensor::borrow({owner, const_cast<void*>(array.data())},
                        {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                        {array.stride_ptr(), array.stride_ptr() + array.ndim()}, format, device);
}

// The array lives as long as the tensor or a view of it does.
Tensor borrow(const nb::ndarray<nb::ro, nb::device::cpu>& array) {
  return borrowed(array, std::make_shared<std::decay_t<decltype(array)>>(array), cpu());
}

// The array's own stream and ours take turns: ours waits for what was queued on the other before
// the loan, and the other for what we have queued when the loan ends. The host waits for neither.
Tensor borrow_on_gpu(const nb::ndarray<nb::ro>& array, std::string_view name, bool exact,
                     uintptr_t stream) {
  Device& device = open_device(name, exact);
  auto* const theirs = std::bit_cast<void*>(stream);
  device.order(theirs, device.queue());
  const auto give_back = [array, theirs](Device* gpu) {
    try {
      gpu->order(gpu->queue(), theirs);
    } catch (const std::exception& error) {
      // Only a fault of the GPU does this, and the owner's next call will meet that too.
      std::fprintf(stderr, "guardbit: %s\n", error.what());
    }
  };
  return borrowed(array, std::shared_ptr<Device>(&device, give_back), device);
}

// Offers DLPack and the buffer protocol. As a copy, since recorded ops may hold the tensor.
nb::ndarray<nb::array_api, nb::device::cpu> copy_out(const Tensor& x, bool keeps_half) {
  const bool half = keeps_half && (x.format() == fp16 || x.format() == bf16);
  const Format wide = !is_floating(x.format()) || holds(fp32, x.format()) ? fp32 : fp64;
  auto* copy = new Tensor(Tensor::empty(x.shape(), half ? x.format() : wide));
  const nb::capsule owner(copy, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  {
    const Released released;
    copy->assign(x);
  }
  using Code = nb::dlpack::dtype_code;
  const nb::dlpack::dtype type{uint8_t(copy->format() == bf16 ? Code::Bfloat : Code::Float),
                               uint8_t(8 * element_bytes(copy->format())), 1};
  const std::vector<size_t> shape(x.shape().begin(), x.shape().end());
  return {copy->data(), shape.size(), shape.data(), owner, nullptr, type};
}

void define(nb::module_& m) {
  const nb::call_guard<Released> released;
  m.attr("version") = GUARDBIT_VERSION;
  nb::exception<InputError>(m, "InputError", PyExc_ValueError).attr("__doc__") =
      "Something that was given cannot be used. The command line exits 2.";
  nb::exception<Diverged>(m, "Diverged", PyExc_ArithmeticError).attr("__doc__") =
      "A run reached a value that is not finite. The command line exits 3.";

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const OutOfMemory& error) {
      // The rest is advice on the commands' flags.
      const std::string message = error.what();
      PyErr_SetString(PyExc_MemoryError, message.substr(0, message.find(". ") + 1).c_str());
    }
  });

  nb::class_<Tensor>(m, "Values")
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("format", [](const Tensor& x) { return x.format().name; })
      .def_prop_ro("device", [](const Tensor& x) { return name_of(x.device()); })
      .def_prop_ro("has_codes", [](const Tensor& x) { return !is_floating(x.format()); })
      .def_prop_ro("is_parameter", [](const Tensor& x) { return x.owner() != nullptr; })
      .def_prop_ro(
          "bytes",
          [](const Tensor& x) { return x.bytes() + (x.scales() ? x.scales().bytes() : 0); })
      .def(
          "to", [](const Tensor& x, std::string_view name) { return x.to(dtype_named(name)); },
          released)
      .def(
          "copy",
          [](const Tensor& x, std::string_view name) {
            const Tensor copy = Tensor::empty(x.shape(), dtype_named(name), x.device());
            copy.assign(x);
            return copy;
          },
          released)
      .def(
          "on", [](const Tensor& x, std::string_view name) { return x.to(device_named(name, x)); },
          released)
      .def("assign", &Tensor::assign, released)
      // A run updates its parameters in place. No tensor changes any other's memory.
      .def(
          "detached",
          [](const Tensor& x) {
            return x.owner() != nullptr      ? x.clone()
                   : is_floating(x.format()) ? x.broadcast(x.shape())
                                             : x;
          },
          released)
      .def("export", copy_out, nb::arg("keeps_half") = true);

  nb::class_<Recipe>(m, "Recipe")
      .def(nb::init<std::string_view>())
      .def_prop_ro("has_history", &Recipe::has_history)
      .def("check", [](const Recipe& r, const std::vector<std::string>& paths) { r.check(paths); })
      .def("check_globs",
           [](const Recipe& r, const std::vector<std::string>& paths) { r.check_globs(paths); });

  m.def("holds", [](std::string_view wide, std::string_view narrow) {
    const auto of_values = [](const Format& f) { return is_floating(f) ? f : fp32; };
    return holds(of_values(dtype_named(wide)), of_values(dtype_named(narrow)));
  });
  m.def("is_double", [](std::string_view name) {
    return parse_format(name).grid.fraction_bits == fp64.grid.fraction_bits;
  });
  m.def("define_table",
        nb::overload_cast<std::string_view, const std::vector<double>&>(define_format));
  m.def("define_function",
        nb::overload_cast<std::string_view, std::function<Tensor(const Tensor&)>>(define_format));
  m.def("with_tables_spelt_out", with_tables_spelt_out);
  m.def("from_narrow_dlpack", copy_in_narrow);
  m.def("mark_as_copy", mark_as_copy);
  m.def("borrow", borrow);
  m.def("borrow_on_gpu", borrow_on_gpu);
  m.def("open_device", [](std::string_view name) { return name_of(open_device(name)); }, released);
  m.def(
      "draw",
      [](const Shape& shape, double deviation, double bound, const Key& key) {
        const Seed seed = seed_of(key);
        return (deviation > 0 ? normal(shape, deviation, seed)
                              : uniform(shape, -bound, bound, seed))
            .to(fp32);
      },
      released);
  m.def("set_thread_count", set_thread_count);
}

}  // namespace
}  // namespace guardbit::python

NB_MODULE(_engine, m) {
  // Tensors that a notebook still holds at exit are no leak.
  nanobind::set_leak_warnings(false);
  guardbit::python::define(m);
  guardbit::python::define_steps(m);
  guardbit::python::define_rules(m);
  guardbit::python::define_own_models(m);
  guardbit::python::define_built_in_models(m);
  guardbit::python::define_pytorch(m);
}
