#include "engine/tape.h"

#include <utility>

#include "engine/error.h"
#include "engine/formats/quantise.h"
#include "engine/profile.h"

namespace guardbit {

// A tensor that a gradient flows back to.
struct Tape::Variable {
  Shape shape;
  Format format;  // Of its gradient.
  Device* device = nullptr;
  Node* producer = nullptr;
  Parameter* parameter = nullptr;
  int uses = 0;
  // The gradient from each use so far. They are kept apart so that their sum is rounded only once.
  Tensors terms;

  void add(const Tensor& term) {
    if (terms.size() == Device::max_terms) terms = {total(wide_for(format))};
    terms.push_back(term);
  }

  Tensor total(const Format& as) {
    if (terms.size() == 1) return terms[0].to(as);
    const detail::Section section("sums of gradients");
    std::vector<Array> arrays;
    for (Tensor& term : terms) {
      term = term.contiguous();
      arrays.push_back(term.array());
    }
    Tensor sum = Tensor::empty(shape, as, *device);
    if (sum.count() > 0) device->add(arrays, sum.array(), sum.count());
    return sum;
  }

  Tensor take(Seed seed = {}, const Split& split = {}) {
    const bool draws = terms.size() > 1 && is_stochastic(format);
    Tensor sum = terms.empty() ? Tensor() : total(draws ? wide_for(format) : format);
    if (draws) sum = detail::rounded_features(sum, format, seed.with("sum of gradients"), split);
    terms.clear();
    return sum;
  }
};

// An input that backward may need: the tensor itself, or the op that can make it again.
struct Tape::Saved {
  Tensor held;
  Node* producer = nullptr;
  bool gradient_reads_it = false;

  Tensor get() const;
};

// An entry of the tape: an op, or a hook that backward calls as it enters or leaves a module.
struct Tape::Node {
  const std::function<void(Pass)>* hook = nullptr;
  Op op;
  Call call;  // The inputs are in `saved`. The result is here only if it is needed.
  std::shared_ptr<const detail::Frame> frame;
  std::vector<Saved> saved;
  std::vector<Variable*> sources;
  Variable* variable = nullptr;

  uint64_t segment() const { return frame ? frame->segment : 0; }
  const Module* stage() const { return frame ? frame->stage : nullptr; }
  bool can_rebuild() const { return op.cheap || segment() != 0; }
  // The input of a recomputed module is kept, since computing again starts there. So is that of a
  // sharded module, since the weights that made it are gone when backward needs it.
  bool can_rebuild_for(const Node& reader) const {
    return can_rebuild() && segment() == reader.segment() && stage() == reader.stage();
  }

  // Runs the op again if its result was not kept. The result then stays until backward reaches this
  // op, since several later ops may read it.
  const Tensor& result() {
    if (!call.outputs[0]) {
      Call again = call;
      again.outputs.clear();
      for (const Saved& input : saved) again.inputs.push_back(input.get());
      const detail::Bare bare;
      const detail::Section section(op.name, "again");
      call.outputs[0] = detail::run_forward(op, again)[0];
    }
    return call.outputs[0];
  }
};

Tensor Tape::Saved::get() const { return producer != nullptr ? producer->result() : held; }

Tape::Tape()
    : Tape([](Parameter& p, const Tensor& wide) { p.accumulate(wide, detail::ambient().seed); }) {}

Tape::Tape(Deliver deliver)
    : deliver_(std::move(deliver)), outer_(std::exchange(detail::ambient().tape, this)) {}

Tape::~Tape() { detail::ambient().tape = outer_; }

bool Tape::tracks(const Tensor& x) const {
  return !replayed_ &&
         ((x.owner() != nullptr && x.owner()->trainable) || variables_.contains(x.id()));
}

Tape::Variable& Tape::variable(const Tensor& x) {
  std::unique_ptr<Variable>& found = variables_[x.id()];
  if (!found) {
    Parameter* const owner = x.owner();
    found = std::make_unique<Variable>(
        Variable{.shape = x.shape(),
                 .format = owner != nullptr ? wide_for(x.format()) : x.format(),
                 .device = &x.device(),
                 .parameter = owner});
  }
  return *found;
}

void Tape::watch(const Tensor& x) {
  if (!is_floating(x.format()) || x.owner() != nullptr) {
    refuse(
        "watch: it takes a floating tensor that is no parameter. A trainable parameter gets its "
        "gradient unasked.");
  }
  variable(x);
}

void Tape::record(Op op, Call call, const std::vector<Input>& inputs, const Tensors& outputs,
                  std::shared_ptr<const detail::Frame> frame) {
  auto node = std::make_unique<Node>(
      Node{.op = std::move(op), .call = std::move(call), .frame = std::move(frame)});
  node->op.cheap &= &outputs[0].device() == &cpu();
  node->call.inputs.clear();
  node->call.outputs = outputs;
  if (!node->op.keeps_result || node->segment() != 0) node->call.outputs[0] = {};

  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& x = inputs[i].tensor;
    Variable* const source = node->call.wanted[i] ? &variable(x) : nullptr;
    node->sources.push_back(source);
    if (source != nullptr) ++source->uses;

    Saved& saved = node->saved.emplace_back(Saved{.gradient_reads_it = inputs[i].keep});
    if (!inputs[i].keep && !node->can_rebuild()) continue;
    // An input that can be computed again is not kept.
    Node* const producer = source != nullptr ? source->producer : nullptr;
    if (producer != nullptr && producer->can_rebuild_for(*node)) {
      saved.producer = producer;
    } else {
      saved.held = x;
    }
  }
  node->variable = &variable(outputs[0]);
  node->variable->producer = node.get();
  nodes_.push_back(std::move(node));
}

void Tape::mark(const std::function<void(Pass)>& hook) {
  if (hook && !replayed_) nodes_.push_back(std::make_unique<Node>(Node{.hook = &hook}));
}

void Tape::step_back(Node& node) {
  Tensors gradients(node.sources.size());
  if (const Tensor dy = node.variable->take(node.call.seed, node.call.split)) {
    node.call.outputs[0] = node.op.keeps_result ? node.result() : Tensor();
    Call call = node.call;
    call.dy = dy;
    for (const Saved& input : node.saved) {
      call.inputs.push_back(input.gradient_reads_it ? input.get() : Tensor());
    }
    gradients = detail::run(node.op, Pass::backward, call, node.frame.get());
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    Variable* const source = node.sources[i];
    if (source == nullptr) continue;
    if (gradients[i]) {
      if (gradients[i].shape() != source->shape) {
        refuse("{}: input {} has the shape {}, but its gradient has {}.", node.op.name, i,
               to_string(source->shape), to_string(gradients[i].shape()));
      }
      // A whole input that met split features has only this rank's term of its gradient.
      const bool is_whole =
          !node.call.split_of(i) && (source->parameter == nullptr || !source->parameter->split);
      if (node.call.split && !node.op.split && is_whole) {
        const Format format = gradients[i].format();
        gradients[i] = node.call.split.peers->sum(gradients[i].to(wide_for(format)), format);
      }
      source->add(std::exchange(gradients[i], {}));
    }
    if (--source->uses == 0 && source->parameter != nullptr && !source->terms.empty()) {
      deliver_(*source->parameter, source->take());
    }
  }
}

void Tape::backward(const Tensor& y, const Tensor& dy) {
  if (replayed_) refuse("backward: this tape has been replayed. Open a new one for each pass.");
  if (!variables_.contains(y.id())) {
    refuse("backward: the result depends on no trainable parameter and no watched tensor.");
  }
  if (dy ? dy.shape() != y.shape() : y.count() != 1) {
    refuse("backward: the result has the shape {}, and needs a gradient of that shape.",
           to_string(y.shape()));
  }
  replayed_ = true;
  const Seed seed = detail::ambient().seed.with("dy");
  variable(y).add(dy ? rounded(dy, y.format(), seed).to(y.device())
                     : Tensor::from({1}, y.shape(), y.format(), y.device()));
  for (; !nodes_.empty(); nodes_.pop_back()) {
    Node& node = *nodes_.back();
    node.hook != nullptr ? (*node.hook)(Pass::backward) : step_back(node);
  }
}

Tensor Tape::gradient(const Tensor& x) const {
  const auto found = variables_.find(x.id());
  if (!replayed_ || found == variables_.end() || found->second->producer != nullptr ||
      found->second->parameter != nullptr) {
    refuse("gradient: it is known after backward, and only for a tensor given to watch.");
  }
  Variable& variable = *found->second;
  if (variable.terms.empty()) return Tensor::zeros(x.shape(), x.format(), x.device());
  return variable.total(variable.format);
}

}  // namespace guardbit
