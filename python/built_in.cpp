// A built-in model as code that runs on Python's tensors.

#include <mutex>

#include "cli/options.h"
#include "models/compressed/schemes.h"
#include "python/binding.h"
#include "python/tree.h"

namespace guardbit::python {
namespace {

// The flags are those of `train`.
Assembly assembled(const std::vector<std::string>& flags) {
  std::vector<const char*> words{"train"};
  for (const std::string& flag : flags) words.push_back(flag.c_str());
  std::optional<cli::Options> options =
      cli::parse_flags(cli::find_command("train"), int(words.size()), words.data());
  if (!options) refuse("help is no keyword.");
  check(options->settings);
  Assembly assembly = assemble(options->settings, Fetch::all, Purpose::training);
  if (const auto& stored = assembly.spec.compression; stored && !stored->activations.empty()) {
    refuse(
        "the checkpoint's \"{}\" rounds activations, and a module holds only weights. Load what "
        "guardbit.merge writes from it with dtype=\"fp32\", and name `{}` in your recipe.",
        stored->activations[0].field, stored->activations[0].role);
  }
  return assembly;
}

class BuiltIn {
 public:
  explicit BuiltIn(const std::vector<std::string>& flags) : assembly(assembled(flags)) {}

  // Call it before the model has run, while its paths are its own.
  std::vector<Tree::Part> parts() const {
    std::vector<Tree::Part> all;
    describe(*assembly.model, "", all);
    return all;
  }

  // The code takes the parameters in the order of `parts`. `paths` has the scope of each module,
  // which is in `tree` if there is one.
  Code code(const std::vector<int32_t>& ids, int32_t length, bool has_head,
            const std::vector<bool>& trained, const std::vector<std::string>& paths,
            const Tree* tree) {
    return {[=, this](const Tensors& weights) {
      const std::lock_guard lock(mutex_);
      Transformer& model = *assembly.model;
      const auto unload = [](Transformer* loaded) {
        for (Parameter* p : loaded->parameters()) p->value = {};
      };
      const std::unique_ptr<Transformer, decltype(unload)> loaded(&model, unload);
      size_t place = 0, weight = 0;
      for (Module* module : model.modules()) {
        const std::string& path = paths.at(place++);
        Module root;
        const Module named(root, path);
        module->stand_in_for(tree != nullptr ? tree->at(path) : named);
        for (Parameter* p : module->own_parameters()) {
          p->value = as_loaded(weights.at(weight), trained.at(weight), path, int64_t(p->reach));
          ++weight;
        }
      }
      const Rows rows(std::vector<int32_t>(ids.size() / length, length), model.device());
      const Tensor hidden = model.hidden(ids, rows);
      return has_head ? model.logits(hidden) : hidden;
    }};
  }

  Assembly assembly;

 private:
  static void describe(const Module& module, const std::string& parent,
                       std::vector<Tree::Part>& all) {
    std::vector<Tree::Weight> weights;
    for (const Parameter* p : module.own_parameters()) {
      weights.emplace_back(p->name_in_module(),
                           p->read(0, p->count(), fp32, cpu()).reshaped(p->shape), p->trainable,
                           int(p->reach));
    }
    all.emplace_back(module.path(), parent, int(module.reach), std::move(weights));
    for (const Module* child : module.children()) describe(*child, module.path(), all);
  }

  std::mutex mutex_;
};

}  // namespace

void define_built_in_models(nb::module_& m) {
  using nb::arg;
  const nb::call_guard<Released> released;
  nb::class_<BuiltIn>(m, "BuiltIn")
      .def(nb::init<const std::vector<std::string>&>(), released)
      .def("parts", &BuiltIn::parts, released)
      .def_prop_ro("head_weight", [](BuiltIn& b) { return b.assembly.model->head().weight->name; })
      .def("code", &BuiltIn::code, arg(), arg(), arg(), arg(), arg(), arg().none(),
           nb::keep_alive<0, 1>())
      .def("encode", [](const BuiltIn& b,
                        std::string_view text) { return b.assembly.tokenizer.encode(text); })
      .def("decode", [](const BuiltIn& b, const std::vector<int32_t>& ids) {
        const std::string text = b.assembly.tokenizer.decode(ids);
        return nb::bytes(text.data(), text.size());
      });
}

}  // namespace guardbit::python
