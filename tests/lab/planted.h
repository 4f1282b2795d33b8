#pragma once

// Very small models with a fault planted in their weights, and the runs that show it.

#include <cmath>
#include <functional>

#include "lab/diagnose/diagnose.h"
#include "tests/support/models.h"
#include "tests/support/scratch.h"

namespace guardbit::testing {

/// A Llama or a GPT-2 of three blocks, whose weights can be edited before it is saved.
class Patient {
 public:
  static constexpr int layers = 3, width = 32, mlp_width = 48;

  Patient(ModelType family, Seed seed)
      : gpt2(family == ModelType::gpt2),
        spec_(small_spec(family, gpt2 ? R"("n_layer": 3)" : R"("num_hidden_layers": 3)")),
        model_(describe(spec_, seed)),
        seed_(seed) {}

  std::string block(int layer) const {
    return fmt::format("{}.{}", gpt2 ? "transformer.h" : "model.layers", layer);
  }
  std::string attention(int layer) const { return block(layer) + (gpt2 ? ".attn" : ".self_attn"); }
  std::string mlp(int layer) const { return block(layer) + ".mlp"; }

  /// Replaces each element of a tensor, which is [out, in] or a row, by `change(row, column, it)`.
  void edit(const std::string& name,
            const std::function<double(int64_t, int64_t, double)>& change) {
    for (Parameter* p : model_->parameters()) {
      if (p->name != name) continue;
      std::vector<double> values = source_of(*p).to_vector<double>();
      for (int64_t i = 0; i < p->count(); ++i) {
        values[i] = change(i / p->shape.back(), i % p->shape.back(), values[i]);
      }
      p->source = tensor_source(Tensor::from(values, p->shape, fp32));
      return;
    }
    fail("the model has no {}", name);
  }
  void scale(const std::string& name, const std::function<double(int64_t, int64_t)>& factor) {
    edit(name, [&](int64_t row, int64_t column, double x) { return x * factor(row, column); });
  }
  void scale(const std::string& name, double factor) {
    scale(name, [=](int64_t, int64_t) { return factor; });
  }

  /// Saves the model, with a text of one batch, and returns a run on them that changes no weight.
  TrainRequest run(const std::string& recipe) const {
    if (!fs::exists(scratch / "model")) {
      save_model(*model_, spec_, Tokenizer::bytes(), scratch / "model",
                 [](const Parameter& p) { return source_of(p).to(fp32); });
      scratch.write("batch.txt", letters(33));
    }
    return {.settings = {.model = scratch / "model",
                         .data = {scratch / "batch.txt"},
                         .seq_len = 16,
                         .no_shuffle = true,
                         .batch = 2,
                         .steps = 20,
                         .lr = 0,
                         .schedule = "constant",
                         .precision = recipe,
                         .threads = 1},
            .out = scratch / "run",
            .overwrite = true};
  }

  std::string letters(int count) const {
    std::string text;
    for (int i = 0; i < count; ++i) text += char('a' + seed_.with(count).bits(i) % 26);
    return text;
  }

  const bool gpt2;
  const Scratch scratch;

 private:
  ModelSpec spec_;
  std::unique_ptr<Transformer> model_;
  Seed seed_;
};

/// The norm of the difference over the norm of the truth. A NaN passes no bound.
inline double relative_error(const std::vector<double>& x, const std::vector<double>& truth) {
  double error = 0, size = 0;
  for (size_t i = 0; i < truth.size(); ++i) {
    error += (x.at(i) - truth[i]) * (x.at(i) - truth[i]);
    size += truth[i] * truth[i];
  }
  return std::sqrt(error / size);
}

/// The unscaled gradient of each tensor on the first step that `train` does not skip.
inline std::vector<std::vector<double>> gradients_in_training(const TrainRequest& request) {
  struct Done {};
  std::vector<std::vector<double>> all;
  const auto probe = [&](const StepView& step) {
    const auto copy = [&all, step] {
      all.clear();
      for (const Parameter* p : step.model.parameters()) {
        if (!p->trainable) continue;
        all.push_back(p->gradient.to_vector<double>());
        for (double& value : all.back()) value /= step.loss_scale;
      }
    };
    const auto stop = [](const StepRecord& record) {
      if (!record.update.skipped) throw Done{};
    };
    return StepProbe{.before_update = copy, .after_update = stop};
  };
  try {
    train(request, {.probe = probe});
  } catch (const Done&) {
    return all;
  }
  fail("every step was skipped");
}

inline std::vector<double> end_to_end(const std::vector<std::vector<double>>& parts) {
  std::vector<double> all;
  for (const std::vector<double>& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

}  // namespace guardbit::testing
