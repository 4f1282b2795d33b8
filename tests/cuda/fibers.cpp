// Runs the threads of a block as fibers, which switch only at barriers and warp instructions.

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "tests/cuda/simulator.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace guardbit::simulator {
namespace {

constexpr size_t stack_bytes = 256 << 10;
constexpr int lanes = 32;

enum class State { ready, at_warp, at_block, done };

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Fiber {
  void* registers[5] = {};
  const void* stack = nullptr;
  size_t stack_size = 0;
  State state = State::done;
  std::vector<Copy> copies;
};

std::array<Fiber, 1024> fibers;
Fiber scheduler;
const std::function<void()>* body = nullptr;
std::vector<Deposit> shared;
size_t shared_size = 0;
// Two sets, since a lane may bring its next value before another has read the last.
std::array<std::array<Deposit, lanes>, 2> deposits;
int filling = 0;

Fiber& current() { return fibers[thread_index.x]; }

#ifdef __SANITIZE_ADDRESS__
void leaving(void** saved, const Fiber& to) {
  __sanitizer_start_switch_fiber(saved, to.stack, to.stack_size);
}
void arrived(void* saved, Fiber* from) {
  __sanitizer_finish_switch_fiber(saved, from ? &from->stack : nullptr,
                                  from ? &from->stack_size : nullptr);
}
#else
void leaving(void**, const Fiber&) {}
void arrived(void*, Fiber*) {}
#endif

[[gnu::noinline, gnu::no_sanitize_address]] void jump(Fiber& to) {
  __builtin_longjmp(to.registers, 1);
}

// swapcontext makes a system call each time, and a test switches millions of times.
[[gnu::noinline, gnu::no_sanitize_address]] void transfer(Fiber& from, Fiber& to,
                                                          ucontext_t* first = nullptr) {
  void* saved = nullptr;
  leaving(&saved, to);
  if (__builtin_setjmp(from.registers) == 0) {
    if (first != nullptr) setcontext(first);
    jump(to);
  }
  arrived(saved, nullptr);
}

void pause(State state) {
  current().state = state;
  transfer(current(), scheduler);
}

void fiber_main() {
  arrived(nullptr, &scheduler);
  while (true) {
    (*body)();
    pause(State::done);
  }
}

void resume(unsigned thread) {
  thread_index.x = thread;
  Fiber& fiber = current();
  if (fiber.stack != nullptr) return transfer(scheduler, fiber);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  context.uc_stack.ss_size = fiber.stack_size = stack_bytes;
  fiber.stack = context.uc_stack.ss_sp;
  makecontext(&context, fiber_main, 0);
  transfer(scheduler, fiber, &context);
}

int64_t in_order(int64_t i, int64_t count) { return options().reversed ? count - 1 - i : i; }

// Until each lane has finished or reached a block barrier.
void run_warp(int64_t warp) {
  const std::span members(&fibers[warp * lanes], lanes);
  while (true) {
    for (int i = 0; i < lanes; ++i) {
      const int64_t lane = in_order(i, lanes);
      if (members[lane].state == State::ready) resume(warp * lanes + lane);
    }
    const auto meeting = std::count_if(members.begin(), members.end(),
                                       [](const Fiber& f) { return f.state == State::at_warp; });
    if (meeting == 0) return;
    if (meeting != lanes) violation("only some lanes of a warp reached a warp instruction");
    filling ^= 1;
    for (Fiber& fiber : members) fiber.state = State::ready;
  }
}

void run_block(int threads) {
  const std::span members(fibers.data(), threads);
  for (bool running = true; running;) {
    for (Fiber& fiber : members) fiber.state = State::ready;
    for (int i = 0; i < threads / lanes; ++i) run_warp(in_order(i, threads / lanes));
    const auto waiting = std::count_if(members.begin(), members.end(),
                                       [](const Fiber& f) { return f.state == State::at_block; });
    if (waiting != 0 && waiting != threads) violation("only some threads reached a barrier");
    running = waiting != 0;
  }
  for (const Fiber& fiber : members) {
    if (!fiber.copies.empty()) violation("a thread ended with a copy under way");
  }
}

}  // namespace

void run_grid(int64_t blocks, int threads, size_t shared_bytes,
              const std::function<void()>& kernel) {
  body = &kernel;
  block_extent.x = threads;
  shared_size = shared_bytes;
  Deposit nans;
  std::memset(&nans, 0xff, sizeof nans);
  for (int64_t i = 0; i < blocks; ++i) {
    shared = std::vector((shared_bytes + sizeof nans - 1) / sizeof nans, nans);
    block_index.x = in_order(i, blocks);
    run_block(threads);
  }
}

void* shared_memory(size_t bytes) {
  if (bytes != shared_size) violation("a kernel's shared memory is not what its launch reserved");
  return shared.data();
}

void block_barrier() {
  static const bool dropped = planted("barrier");
  if (!dropped) pause(State::at_block);
}

const Deposit* meet_warp(const void* value, size_t bytes) {
  std::memcpy(&deposits[filling][thread_index.x % lanes], value, bytes);
  pause(State::at_warp);
  return deposits[filling ^ 1].data();
}

void start_copy(void* to, const void* from, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes != 0) {
    violation("an asynchronous copy is not aligned to its size");
  }
  std::memset(to, 0xff, bytes);
  current().copies.push_back({to, from, bytes});
}

void finish_copies() {
  for (const Copy& copy : current().copies) {
    copy.from ? std::memcpy(copy.to, copy.from, copy.bytes) : std::memset(copy.to, 0, copy.bytes);
  }
  current().copies.clear();
}

}  // namespace guardbit::simulator
