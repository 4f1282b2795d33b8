#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/apply.h"
#include "engine/module.h"

namespace guardbit {

class Tape;

/// One op that has just run, forward or backward.
struct Event {
  const Op& op;
  Pass pass;
  /// The path of the innermost module.
  std::string_view scope;
  const Call& call;
  /// Forward: the op's outputs. Backward: its inputs' gradients, absent where none is wanted.
  const Tensors& results;

  /// The same for an op's forward and backward, and for that op under another recipe. A cast has
  /// no counterpart under another recipe, and has 0.
  uint64_t id() const { return op.kind == OpKind::cast ? 0 : call.seed.key; }
};

/// Sees every op, and may run ops of its own, which nothing else sees.
using Observer = std::function<void(const Event&)>;

namespace detail {

// The state of one call of a module. The tape keeps it, so that backward has forward's formats and
// observers.
struct Frame {
  std::string path;
  Formats formats;
  std::shared_ptr<const std::vector<Observer>> observers;
  // Inside a recomputed module, a number for that call of it. Otherwise 0.
  uint64_t segment = 0;
  Seed seed;
  // How many ops each module has run under this context. An op's seed depends on that count, so a
  // module that is called twice draws new numbers the second time.
  using Counts = std::map<std::string, uint64_t>;
  std::shared_ptr<Counts> ops;
  // This module's entry there.
  uint64_t* own_ops = nullptr;
  Reach reach = Reach::always;
  // The module around this one whose weights FSDP gathers only while it runs, or null.
  const Module* stage = nullptr;

  void count_ops_in(std::shared_ptr<Counts> counts) {
    ops = std::move(counts);
    own_ops = &(*ops)[path];
  }
};

// Each module's last frame under one context. Decoding calls a module once for each token, and
// making its frame anew would cost more than most of its ops.
using Frames = std::unordered_map<const Module*, std::shared_ptr<Frame>>;

// The recipe, module and tape that ops now run under. Each thread has its own, so two runs can
// share a process.
struct Ambient {
  const Recipe* recipe = nullptr;
  Seed seed;
  std::shared_ptr<Frame> frame;
  Frames* frames = nullptr;
  Tape* tape = nullptr;
  // Sees the indices that `topk` has chosen, k for each row, and may put others in their place.
  std::function<void(std::vector<int32_t>& indices, int64_t k)> on_choice;
};

Ambient& ambient();

// While it lives, ops run with no recipe, tape or observer.
class Bare {
 public:
  Bare();
  ~Bare();
  Bare(const Bare&) = delete;
  Bare& operator=(const Bare&) = delete;

 private:
  Ambient hidden_;
};

// An op's forward pass. Kernels round to nearest, so a stochastic result is made wide first.
Tensors run_forward(const Op& op, const Call& call);

// Runs one pass of an op and tells the observers.
Tensors run(const Op& op, Pass pass, const Call& call, const Frame* frame);

}  // namespace detail

/// While it lives, ops on this thread follow `recipe`, which must outlive it.
class Context {
 public:
  explicit Context(const Recipe& recipe, Seed seed = {}, std::vector<Observer> observers = {});
  explicit Context(Recipe&&, Seed = {}, std::vector<Observer> = {}) = delete;
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

 private:
  detail::Ambient outer_;
  detail::Frames frames_;
};

/// While it lives, ops belong to `module`: they take its formats, and the tape marks its ends.
class Scope {
 public:
  explicit Scope(const Module& module);
  /// Calls the module's `on_exit`, unless an exception is passing.
  ~Scope() noexcept(false);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  const Module& module_;
  std::shared_ptr<detail::Frame> outer_;
  int exceptions_;
};

}  // namespace guardbit
