#pragma once

// What the files of the extension share. guardbit/_engine.pyi describes what they define.

#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "engine/parallel.h"
#include "engine/random.h"
#include "python/ops.h"

namespace guardbit::python {

namespace nb = nanobind;

using Optionals = std::vector<std::optional<Tensor>>;

/// The user's seed, and how many ops have drawn from it.
using Key = std::tuple<uint64_t, uint64_t>;

inline Seed seed_of(const Key& key) { return Seed{}.with(std::get<0>(key)).with(std::get<1>(key)); }

/// While it lives, other Python threads run, and Ctrl-C ends this one's op.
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

void define_steps(nb::module_& m);
void define_rules(nb::module_& m);
void define_own_models(nb::module_& m);
void define_built_in_models(nb::module_& m);
void define_pytorch(nb::module_& m);

}  // namespace guardbit::python
