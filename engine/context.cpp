#include "engine/context.h"

#include <atomic>
#include <exception>
#include <utility>

#include "engine/formats/quantise.h"
#include "engine/profile.h"
#include "engine/tape.h"

namespace guardbit {
namespace detail {

Ambient& ambient() {
  thread_local Ambient current;
  return current;
}

Bare::Bare() : hidden_(std::exchange(ambient(), {})) {}
Bare::~Bare() { ambient() = std::move(hidden_); }

namespace {

Tensors run_backward(const Op& op, const Call& call) {
  const auto stochastic = [](const std::optional<Format>& f) { return f && is_stochastic(*f); };
  std::optional<Call> wide;
  for (size_t i = 0; i < call.wanted.size(); ++i) {
    if (!stochastic(call.wanted[i])) continue;
    if (!wide) wide = call;
    wide->wanted[i] = wide_for(*call.wanted[i]);
  }
  Tensors results = op.gradient(wide ? *wide : call);
  results.resize(call.wanted.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const Seed seed = stochastic(call.wanted[i]) ? call.seed.with(op.name).with(i) : Seed{};
    results[i] = call.wanted[i] && results[i]
                     ? rounded_features(results[i], *call.wanted[i], seed, call.split_of(i))
                     : Tensor();
  }
  return results;
}

}  // namespace

Tensors run_forward(const Op& op, const Call& call) {
  if (!is_stochastic(call.output) || !is_floating(call.output)) return op.forward(call);
  Call wide = call;
  wide.output = wide_for(call.output);
  Tensors results = op.forward(wide);
  if (is_floating(results[0].format())) {
    results[0] = rounded_features(results[0], call.output, call.seed.with(op.name), call.split);
  }
  return results;
}

Tensors run(const Op& op, Pass pass, const Call& call, const Frame* frame) {
  const Bare bare;
  const Section section(op.name, pass == Pass::forward ? "forward" : "backward");
  Tensors results = pass == Pass::forward ? run_forward(op, call) : run_backward(op, call);
  if (frame != nullptr && frame->observers) {
    for (const Observer& observer : *frame->observers) {
      const Section observing("observers");
      observer({op, pass, frame->path, call, results});
    }
  }
  return results;
}

}  // namespace detail

using detail::ambient;
using detail::Frame;

Context::Context(const Recipe& recipe, Seed seed, std::vector<Observer> observers)
    : outer_(ambient()) {
  ambient().recipe = &recipe;
  ambient().seed = seed;
  Frame root = outer_.frame ? *outer_.frame : Frame{};
  root.formats = recipe.at(root.path, root.reach);
  root.observers = std::make_shared<const std::vector<Observer>>(std::move(observers));
  root.seed = seed.with(root.path);
  const uint64_t ops_so_far = root.ops ? *root.own_ops : 0;
  root.count_ops_in(std::make_shared<Frame::Counts>(Frame::Counts{{root.path, ops_so_far}}));
  ambient().frames = &frames_;
  ambient().frame = std::make_shared<Frame>(std::move(root));
}

Context::~Context() {
  outer_.tape = ambient().tape;
  ambient() = std::move(outer_);
}

Scope::Scope(const Module& module)
    : module_(module), outer_(ambient().frame), exceptions_(std::uncaught_exceptions()) {
  static std::atomic<uint64_t> segments = 0;
  detail::Ambient& now = ambient();
  if (module.on_enter) module.on_enter(Pass::forward);
  // Backward reads the tape in reverse, so the place where forward enters a module is where
  // backward leaves it.
  if (now.tape != nullptr) now.tape->mark(module.on_exit);

  const uint64_t segment = module.recompute ? ++segments : (outer_ ? outer_->segment : 0);
  const Module* const stage = module.on_enter ? &module : (outer_ ? outer_->stage : nullptr);
  std::shared_ptr<Frame> none;
  std::shared_ptr<Frame>& last = now.frames != nullptr ? (*now.frames)[&module] : none;  // NOLINT
  if (!last || last->segment != segment || last->stage != stage || last->ops != outer_->ops ||
      last->reach != module.reach || last->path != module.path()) {
    last = std::make_shared<Frame>(Frame{
        .path = module.path(),
        .formats = now.recipe != nullptr ? now.recipe->at(module.path(), module.reach) : Formats{},
        .observers = outer_ ? outer_->observers : nullptr,
        .segment = segment,
        .seed = now.seed.with(module.path()),
        .reach = module.reach,
        .stage = stage});
    last->count_ops_in(outer_ ? outer_->ops : std::make_shared<Frame::Counts>());
  }
  now.frame = last;
}

Scope::~Scope() noexcept(false) {
  ambient().frame = std::move(outer_);
  if (std::uncaught_exceptions() > exceptions_) return;
  if (ambient().tape != nullptr) ambient().tape->mark(module_.on_enter);
  if (module_.on_exit) module_.on_exit(Pass::forward);
}

}  // namespace guardbit
