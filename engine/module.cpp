#include "engine/module.h"

#include "engine/error.h"
#include "engine/formats/history.h"
#include "engine/formats/packing.h"
#include "engine/formats/quantise.h"

namespace guardbit {
namespace {

std::string join_path(const std::string& parent, std::string_view name) {
  return parent.empty() ? std::string(name) : fmt::format("{}.{}", parent, name);
}

// Loading needs no more memory than the tensors themselves and one piece.
constexpr int64_t piece_size = 1 << 22;

Tensor read_matrix(const Parameter& parameter, const Format& format, Device& device) {
  Tensor out = Tensor::empty(parameter.shape, format, device);
  const int64_t width = out.size(1);
  const int64_t rows = std::max<int64_t>(1, piece_size / width);
  for (int64_t row = 0; row < out.size(0); row += rows) {
    const int64_t end = std::min(out.size(0), row + rows);
    const Tensor piece = parameter.source(row * width, end * width);
    out.sliced(0, row, end).assign(piece.reshaped({end - row, width}));
  }
  return out;
}

}  // namespace

Source constant_source(double value) {
  return [value](int64_t begin, int64_t end) {
    return Tensor::scalar(value, fp64).broadcast({end - begin});
  };
}

Source uniform_source(double bound, Seed seed) {
  return [=](int64_t begin, int64_t end) {
    return uniform({end - begin}, -bound, bound, seed, begin);
  };
}

Source normal_source(double deviation, Seed seed) {
  return [=](int64_t begin, int64_t end) { return normal({end - begin}, deviation, seed, begin); };
}

Source tensor_source(const Tensor& tensor) {
  const Tensor flat = tensor.to(cpu()).reshaped({tensor.count()});
  return [flat](int64_t begin, int64_t end) { return flat.sliced(0, begin, end); };
}

Tensor Parameter::read(int64_t begin, int64_t end, const Format& format, Device& device) const {
  Tensor out = Tensor::empty({end - begin}, format, device);
  for (int64_t at = begin; at < end; at += piece_size) {
    const int64_t stop = std::min(end, at + piece_size);
    out.sliced(0, at - begin, stop - begin).assign(source(at, stop));
  }
  return out;
}

Source Parameter::frozen_source() const {
  if (!is_stochastic(formats.frozen) || !is_floating(formats.frozen)) return source;
  return [read = source, format = formats.frozen, seed = seed_for("frozen")](
             int64_t begin, int64_t end) { return rounded(read(begin, end), format, seed, begin); };
}

detail::Quantised Parameter::frozen_codes() const {
  if (read_codes && formats.frozen == codes_format) return read_codes();
  return detail::quantised(source(0, count()).reshaped(shape), formats.frozen, seed_for("frozen"));
}

Tensor Parameter::read_frozen(Device& device) const {
  const Format& format = formats.frozen;
  if (format.storage == Storage::packed) return detail::pack(frozen_codes(), format).to(device);
  if (format == int8) return read_matrix(*this, format, device);
  return Parameter{.source = frozen_source()}.read(0, count(), format, device).reshaped(shape);
}

void Parameter::accumulate(const Tensor& contribution, Seed seed) {
  const Tensor term = detail::rounded_sum({}, contribution.reshaped({contribution.count()}),
                                          formats.reduce, seed_for("reduce", seed), 0, split);
  gradient = detail::rounded_sum(gradient, term, formats.grads, seed_for("grads", seed), 0, split);
}

Module::Module(Module& parent, std::string_view name) : path_(join_path(parent.path_, name)) {
  parent.children_.push_back(this);
}

std::vector<Module*> Module::modules() {
  std::vector<Module*> all{this};
  for (Module* child : children_) {
    const std::vector<Module*> inside = child->modules();
    all.insert(all.end(), inside.begin(), inside.end());
  }
  return all;
}

Parameter* Module::add_parameter(std::string_view name, Shape shape, Source source, Reach reach) {
  parameters_.push_back(std::make_unique<Parameter>(Parameter{.name = join_path(path_, name),
                                                              .module = path_,
                                                              .shape = std::move(shape),
                                                              .source = std::move(source),
                                                              .reach = reach}));
  return parameters_.back().get();
}

std::vector<Parameter*> Module::own_parameters() const {
  std::vector<Parameter*> own;
  own.reserve(parameters_.size());
  for (const auto& parameter : parameters_) own.push_back(parameter.get());
  return own;
}

std::vector<Parameter*> Module::parameters() {
  std::vector<Parameter*> all;
  for (const Module* module : modules()) {
    for (const auto& parameter : module->parameters_) all.push_back(parameter.get());
  }
  return all;
}

void Module::stand_in_for(const Module& other) {
  path_ = other.path_;
  recompute = other.recompute;
  on_enter = other.on_enter;
  on_exit = other.on_exit;
}

bool is_within(std::string_view path, std::string_view module) {
  return module.empty() ||
         (path.starts_with(module) && (path.size() == module.size() || path[module.size()] == '.'));
}

void resolve(Module& model, const Recipe& recipe) {
  std::vector<std::string> paths;
  for (const Module* module : model.modules()) {
    paths.push_back(module->path());
    for (Parameter* parameter : module->own_parameters()) {
      parameter->formats = recipe.at(module->path(), parameter->reach);
      parameter->formats.matmul = recipe.at(module->path(), module->reach).matmul;
      // A narrow format with no scale applies to every frozen tensor. Only linear layers can read
      // packed codes, so only their weights are packed.
      Format& frozen = parameter->formats.frozen;
      if (parameter->reach == Reach::always && !is_scaled(frozen) && detail::can_pack(frozen)) {
        frozen = detail::packed(frozen);
      }
      // A product rounds codes times scales as it reads them, which then does for `frozen` too.
      const MatmulFormats& operands = parameter->formats.matmul;
      if (parameter->read_codes && !parameter->trainable && parameter->reach == Reach::always &&
          !rounds_apart(frozen) && frozen == operands.forward_weight &&
          frozen == operands.dgrad_weight) {
        frozen = parameter->codes_format;
      }
      const bool has_history = parameter->shape.size() == 2 && recipe.has_history();
      parameter->histories = has_history ? std::make_shared<LayerHistories>() : nullptr;
    }
  }
  recipe.check_globs(paths);
  for (const Module* module : model.modules()) {
    recipe.check_products(module->path(), module->reach, module->has_adapter());
  }
}

void fill(Module& model, const Recipe& recipe, Device& device) {
  resolve(model, recipe);
  for (Parameter* p : model.parameters()) {
    const Format& format = p->value_format();
    if (p->trainable) {
      p->master = p->read(0, p->count(), carrier(p->formats.weights), device);
      if (is_scaled(p->formats.weights)) p->master = rounded(p->master, p->formats.weights);
      p->value = p->master.to(format).reshaped(p->shape);
      p->value_shard = format == p->formats.weights ? Tensor() : p->value.reshaped({p->count()});
    } else {
      p->value = p->read_frozen(device);
    }
    p->value.set_owner(p);
  }
}

}  // namespace guardbit
