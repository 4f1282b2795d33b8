#pragma once

#include <string>
#include <vector>

#include "engine/parallel.h"
#include "engine/tensor.h"
#include "ops/cpu/isa.h"

namespace guardbit::testing {

using Values = std::vector<double>;

inline Values values(const Tensor& x) { return x.to_vector<double>(); }

/// The bytes of the elements, in row-major order. Unlike `==` on values, it tells 0 from -0.
inline std::string bits(const Tensor& x) {
  const Tensor packed = x.contiguous();
  return {static_cast<const char*>(packed.data()), size_t(packed.bytes())};
}

inline bool same_bits(const Tensor& a, const Tensor& b) {
  return a.format() == b.format() && a.count() == b.count() && bits(a) == bits(b);
}

/// While it lives, ops run with this instruction set and this many threads.
class Machine {
 public:
  Machine(const std::string& isa, int threads) {
    set_cpu_isa(isa);
    set_thread_count(threads);
  }
  ~Machine() {
    set_cpu_isa(cpu_isas().front());
    set_thread_count(threads_);
  }
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

 private:
  int threads_ = thread_count();
};

}  // namespace guardbit::testing
