#pragma once

#include <map>
#include <string>
#include <vector>

#include "ops/cuda/stream.h"

namespace guardbit::detail::cuda {

/// The GPU's time in each kind of call, from a pair of events around each.
class Profile {
 public:
  explicit Profile(Stream& stream) : stream_(stream) {}

  void begin(std::string label);
  void end();
  /// Waits for the GPU, and adds up the calls so far.
  void collect();
  /// A line a label, the longest first.
  std::string table();

 private:
  struct Call {
    std::string label;
    cudaEvent_t begin, end;
  };
  cudaEvent_t mark();

  Stream& stream_;
  std::vector<Call> pending_;
  std::vector<cudaEvent_t> spare_;
  std::map<std::string, std::vector<float>> milliseconds_;
};

}  // namespace guardbit::detail::cuda
