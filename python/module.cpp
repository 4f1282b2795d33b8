// guardbit._engine: the private half of the package. guardbit/_engine.pyi describes it.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "engine/error.h"
#include "engine/parallel.h"
#include "engine/roles.h"
#include "engine/tape.h"
#include "python/dlpack.h"
#include "python/ops.h"

namespace guardbit::python {
namespace {

namespace nb = nanobind;

// The user's seed, and how many ops have drawn from it.
using Key = std::tuple<uint64_t, uint64_t>;
using Optionals = std::vector<std::optional<Tensor>>;

Optionals optionals(const Tensors& tensors) {
  Optionals all;
  for (const Tensor& x : tensors) {
    // Python has no tensor of codes and scales.
    all.push_back(x ? std::optional(is_floating(x.format()) ? x : x.to(fp32)) : std::nullopt);
  }
  return all;
}

// While it lives, other Python threads run, and Ctrl-C ends this one's op.
class Released {
 public:
  Released() : outer_(std::exchange(detail::check_interrupt, check)) {}
  ~Released() { detail::check_interrupt = outer_; }
  Released(const Released&) = delete;
  Released& operator=(const Released&) = delete;

 private:
  static void check() {
    // Taking the lock can mean waiting for another thread, so it is done seldom.
    using Clock = std::chrono::steady_clock;
    thread_local Clock::time_point next;
    if (Clock::now() < next) return;
    next = Clock::now() + std::chrono::milliseconds(100);
    const nb::gil_scoped_acquire lock;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

  void (*outer_)();
  nb::gil_scoped_release release_;
};

// One op, on a tape of its own. No context or tape is left open between calls from Python.
class Step {
 public:
  /// The op's name, what went in, and what came out.
  using Seen = std::tuple<std::string, Optionals, Optionals>;

  Step(std::string_view op, const Tensors& inputs, const std::vector<bool>& wanted, double number,
       std::vector<int64_t> integers, std::string format, const Recipe* recipe, std::string path,
       Key seed, bool observed) {
    const detail::Bare bare;
    detail::Frame frame{.path = std::move(path),
                        .seed = Seed{}.with(std::get<0>(seed)).with(std::get<1>(seed))};
    if (recipe != nullptr) frame.formats = recipe->at(frame.path, frame.reach);
    if (frame.formats.wide() == fp64) detail::check_product(fp64, fp64, frame.formats.accumulate);
    if (observed) {
      frame.observers =
          std::make_shared<std::vector<Observer>>(1, [this](const Event& e) { note(e); });
    }
    detail::ambient().recipe = recipe;
    detail::ambient().frame = std::make_shared<detail::Frame>(std::move(frame));

    Arguments arguments{{}, number, std::move(integers), std::move(format)};
    for (size_t i = 0; i < inputs.size(); ++i) {
      // A handle for each use, so that the tape sums no two terms of one gradient.
      arguments.x.push_back(inputs[i].broadcast(inputs[i].shape()));
      watched_.push_back(wanted.at(i) ? arguments.x[i] : Tensor());
      if (!watched_[i]) continue;
      if (!tape_) tape_.emplace();
      tape_->watch(watched_[i]);
    }
    result = run_op(op, arguments);
  }

  ~Step() {
    const detail::Bare bare;  // The collector may come in the middle of another op.
    tape_.reset();
  }
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  Optionals backward(const Tensor& dy) {
    tape_.value().backward(result, dy);
    Tensors gradients;
    for (const Tensor& x : watched_) gradients.push_back(x ? tape_->gradient(x) : x);
    return optionals(gradients);
  }

  std::vector<Seen> take_events() { return std::exchange(seen_, {}); }

  Tensor result;

 private:
  void note(const Event& e) {
    // What follows a result is the op's own business.
    const bool forward = e.pass == Pass::forward;
    seen_.emplace_back(e.op.name, optionals(forward ? e.call.inputs : Tensors{e.call.dy}),
                       optionals(forward ? Tensors{e.results[0]} : e.results));
  }

  std::optional<Tape> tape_;
  Tensors watched_;
  std::vector<Seen> seen_;
};

// Summed wide, in order, and rounded once to the first one's format.
Tensor total(const Tensors& terms) {
  if (terms.size() == 1) return terms[0];
  const Format& format = terms.at(0).format();
  const Tensor sum = terms[0].to(wide_for(format)).clone();
  for (size_t i = 1; i < terms.size() && sum.count() > 0; ++i) {
    if (terms[i].shape() != sum.shape()) {
      refuse("a gradient has the shape {}, and its tensor {}.", to_string(terms[i].shape()),
             to_string(sum.shape()));
    }
    const Tensor term = terms[i].contiguous();
    cpu().add(std::array{sum.array(), term.array()}, sum.array(), sum.count());
  }
  return sum.to(format);
}

void copy_in(Tensor* self, const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& array) {
  const bool wide = array.dtype() == nb::dtype<double>();
  if (!wide && array.dtype() != nb::dtype<float>()) refuse("an array is not float32 or float64.");
  Tensor x =
      Tensor::empty({array.shape_ptr(), array.shape_ptr() + array.ndim()}, wide ? fp64 : fp32);
  if (x.count() > 0) cpu().upload(x.data(), array.data(), x.bytes());
  new (self) Tensor(std::move(x));
}

// Offers DLPack and the buffer protocol. As a copy, since recorded ops may hold the tensor.
nb::ndarray<nb::array_api, nb::device::cpu> copy_out(const Tensor& x) {
  const bool half = x.format() == fp16 || x.format() == bf16;
  auto* copy = new Tensor(Tensor::empty(x.shape(), half ? x.format() : wide_for(x.format())));
  const nb::capsule owner(copy, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  {
    const Released released;
    copy->assign(x);
  }
  using Code = nb::dlpack::dtype_code;
  const nb::dlpack::dtype type{uint8_t(x.format() == bf16 ? Code::Bfloat : Code::Float),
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
      .def("__init__", copy_in)
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("format", [](const Tensor& x) { return x.format().name; })
      .def(
          "to", [](const Tensor& x, std::string_view name) { return x.to(dtype_named(name)); },
          released)
      .def("export", copy_out);

  nb::class_<Recipe>(m, "Recipe")
      .def(nb::init<std::string_view>())
      .def("check", [](const Recipe& r, const std::vector<std::string>& paths) { r.check(paths); })
      .def("transformer_formats", [](const Recipe& r, std::string_view path) {
        const Formats formats = r.at(path);
        return std::tuple(formats.scores.name, formats.residual.name);
      });

  using nb::arg;
  nb::class_<Step>(m, "Step")
      .def(nb::init<std::string_view, const Tensors&, const std::vector<bool>&, double,
                    std::vector<int64_t>, std::string, const Recipe*, std::string, Key, bool>(),
           arg(), arg(), arg(), arg(), arg(), arg(), arg().none(), arg(), arg(), arg(), released)
      .def_prop_ro("result", [](const Step& step) { return step.result; })
      .def("backward", &Step::backward, released)
      .def("take_events", &Step::take_events);

  m.def("holds", [](std::string_view wide, std::string_view narrow) {
    return holds(dtype_named(wide), dtype_named(narrow));
  });
  m.def("is_double", [](std::string_view name) {
    return parse_format(name).grid.fraction_bits == fp64.grid.fraction_bits;
  });
  m.def("from_narrow_dlpack", copy_in_narrow);
  m.def("mark_as_copy", mark_as_copy);
  m.def("total", total, released);
  m.def("set_thread_count", set_thread_count);
}

}  // namespace
}  // namespace guardbit::python

NB_MODULE(_engine, m) {
  // Tensors that a notebook still holds at exit are no leak.
  nanobind::set_leak_warnings(false);
  guardbit::python::define(m);
}
