#pragma once

// A stand-in for a GPU: its threads are fibers, its stream is a queue that runs only when the host
// waits, and its memory is unreadable the rest of the time.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace guardbit::simulator {

struct Options {
  /// Runs blocks, warps and lanes from the last to the first. Each warp runs as far as it can
  /// before the next one starts, so a missing barrier shows in one order or the other.
  bool reversed = false;
  /// GPU 0 has compute capability 9.0, and GPU 1 has 7.5.
  int gpus = 2;
  /// As cublasLtGetVersion gives it. The stand-in has that release's known faults.
  size_t cublas_version = 130100;
  /// Nothing is run, and memory has addresses but no bytes. What comes back from it is zero.
  bool only_counts = false;
};
Options& options();

/// Whether GUARDBIT_PLANT names this fault, with which the tests must then fail.
bool planted(std::string_view fault);

/// How often the host has waited for unfinished work, and the bytes that are allocated.
int64_t waits();
int64_t live_bytes();

struct Tally {
  int64_t launches = 0, bytes = 0;
};
/// For every kernel that is compiled, and for copies and cuBLASLt's products. A kernel's bytes are
/// those of the arrays that it is given, each once, and are found only under `only_counts`.
std::map<std::string, Tally>& tallies();
Tally& tally_for(const std::string& signature);
void count_arrays(Tally&, const void* argument, size_t size);
/// For a tensor that shares its allocation with others.
void count_as_array(const void* data, int64_t bytes);
void note_upload(const void* to, const void* from, size_t bytes);
/// To the end of the live allocation that has this address, or 0.
int64_t bytes_from(const void* data);

/// The current GPU's.
int capability();
void enqueue(std::function<void()> work);
/// Whether the bytes lie in one live allocation.
bool on_device(const void* data, int64_t bytes);
/// Reports a broken rule, and ends the process.
[[noreturn]] void violation(const std::string& rule);

void run_grid(int64_t blocks, int threads, size_t shared_bytes,
              const std::function<void()>& kernel);

/// As tensor cores round their sums.
inline float toward_zero(double x) {
  const auto nearest = float(x);
  return std::fabs(nearest) > std::fabs(x) ? std::nextafter(nearest, 0.0F) : nearest;
}

// The rest is for the thread that is running.

struct Index {
  unsigned x = 0;
};
inline Index thread_index, block_index, block_extent;

/// Exactly as large as the launch asked, and full of NaNs when a block starts.
void* shared_memory(size_t bytes);
void block_barrier();

struct alignas(16) Deposit {
  unsigned char bytes[48];
};
/// Waits for the whole warp, and returns what its 32 lanes brought.
const Deposit* meet_warp(const void* value, size_t bytes);

/// The destination holds NaNs until `finish_copies`. A null source gives zeros.
void start_copy(void* to, const void* from, size_t bytes);
void finish_copies();

}  // namespace guardbit::simulator
