// What guardbit/torch/ asks of the engine, on memory that it borrows from PyTorch: products, the
// optimizer's step, and a diagnosis.

#include <nanobind/stl/map.h>

#include <nlohmann/json.hpp>

#include "engine/formats/quantise.h"
#include "lab/diagnose/external_subject.h"
#include "lab/telemetry/records.h"
#include "lab/wording.h"
#include "ops/linear_math.h"
#include "python/hosting.h"

namespace guardbit::python {
namespace {

using detail::as_rows;
using detail::ExternalModel;

detail::Factor factor(const Tensor& x) {
  const bool is_flipped = x.strides()[0] == 1 && x.strides()[1] > 1;
  return {as_rows(is_flipped ? x.transposed() : x), x.format(), is_flipped};
}

// out = a b + addend, summed in fp32 and rounded once.
void gemm(const Tensor& a, const Tensor& b, const std::optional<Tensor>& addend,
          const Tensor& out) {
  const Tensor start = addend ? addend->contiguous().broadcast(out.shape()) : Tensor();
  detail::multiply({.main = {factor(a), factor(b)},
                    .addend = start ? detail::matrix(start) : detail::Matrix{},
                    .accumulate = fp32},
                   out);
}

// One of a linear layer's three products: "forward" of x and W, "dgrad" of dy and W, or "wgrad" of
// dy and x.
void layer_product(const Recipe& recipe, const std::string& path, std::string_view pass,
                   const Tensor& left, const Tensor& right, const std::optional<Tensor>& bias,
                   bool is_frozen, uint64_t seed, const Tensor& out) {
  using namespace detail;
  const Bare bare;
  Call call{Tensors(linear_inputs), recipe.at(path, Reach::always), out.format(), Seed{seed}};
  const Format& frozen = call.formats.frozen;
  // A stochastic `frozen` is drawn once, so its seed is the layer's alone.
  call.inputs[input_weight] = !is_frozen              ? right
                              : is_stochastic(frozen) ? rounded(right, frozen, Seed{}.with(path))
                                                      : right.to(frozen);
  if (bias) call.inputs[input_bias] = bias->to(wide_for(call.formats.accumulate));
  const LinearMath math(call, {});
  Tensors gradients(linear_inputs);
  gradients[pass == "dgrad" ? input_x : input_weight] = out;
  if (pass == "forward") {
    math.forward(as_rows(left), out);
  } else {
    math.backward(pass == "wgrad" ? as_rows(right) : Tensor(), {}, as_rows(left), gradients);
  }
}

// The format whose memory holds the values of `f`.
Format storage_of(const Format& f) {
  for (const Format& plain : {fp16, bf16, fp64}) {
    if (carrier(f).storage == plain.storage) return plain;
  }
  return fp32;
}

// Each role's formats, with the name of the one that stores the first.
std::map<std::string, std::tuple<std::vector<std::string>, std::string>> roles_at(
    const Recipe& recipe, const std::string& path, int reach) {
  const Formats formats = recipe.at(path, Reach(reach));
  std::map<std::string, std::tuple<std::vector<std::string>, std::string>> roles;
  for (const char* role : {"weights", "frozen", "compute", "residual", "scores", "logits", "matmul",
                           "accumulate", "attention", "accumulate.attention", "cache", "grads",
                           "reduce", "moments.first", "moments.second"}) {
    auto& [names, storage] = roles[role];
    for (const Format& format : formats.of(role)) names.emplace_back(format.name);
    storage = storage_of(formats.of(role).at(0)).name;
  }
  roles["update"] = {{std::array{"nearest", "stochastic", "kahan"}[size_t(formats.update)]}, ""};
  roles["softmax"] = {
      {std::array{"whole", "flash", "flash-shifted"}[size_t(formats.attention.softmax)]}, ""};
  return roles;
}

// In place, on contiguous tensors with one axis. `state` is the two moments, and Kahan's remainder.
void adamw_step(const Recipe& recipe, const std::string& path, int reach, const Tensor& weights,
                const Tensor& gradient, const Tensors& state, int64_t t, double lr, double beta1,
                double beta2, double eps, double weight_decay, uint64_t seed) {
  const auto in = [](const Tensor& x, const Format& f) {
    return x.reinterpreted(0, x.shape(), carrier(f));
  };
  // With two axes, since PyTorch decays every tensor.
  Parameter p{.shape = {weights.count(), 1}, .formats = recipe.at(path, Reach(reach))};
  p.master = in(weights, p.formats.weights);
  p.gradient = gradient;
  if (state.size() > 2) p.remainder = in(state[2], p.formats.weights);
  const OptimizerOptions options{{}, beta1, beta2, eps, weight_decay, 0, Seed{seed}};
  const auto moment = [&](const Tensor& x, const Format& f) { return Moment(p, f, in(x, f)); };
  step_alone(
      {&p,
       &adamw(),
       {moment(state[0], p.formats.first_moment), moment(state[1], p.formats.second_moment)}},
      {options, lr, t});
}

std::optional<NonFinite> nonfinite_from(const Json& json) {
  return json.is_null() ? std::nullopt : std::optional(json.get<NonFinite>());
}

detail::Node node_from(const Json& json) {
  detail::Node node{.path = json.at("path"), .parameters = json.at("parameters")};
  for (const Json& role : json.at("roles")) node.roles.emplace(role, Reach::always);
  for (const Json& child : json.at("children")) node.children.push_back(node_from(child));
  return node;
}

// `subject` is the `Subject` of guardbit/torch/_diagnose/. What is not a tensor comes from it as
// JSON.
ExternalModel external_model(nb::handle subject) {
  const auto ask = [subject](const char* method, const auto&... arguments) {
    const nb::gil_scoped_acquire lock;
    return Json::parse(nb::cast<std::string>(subject.attr(method)(arguments...)));
  };
  ExternalModel model{.items = nb::cast<int64_t>(subject.attr("items"))};
  using Trained = std::vector<std::tuple<std::string, std::string, Tensor>>;
  for (const auto& [module, name, weights] : nb::cast<Trained>(subject.attr("trained")()))
    model.trained.push_back({module, name, weights});
  model.run = [subject](const ExternalModel::Request& request) {
    const nb::gil_scoped_acquire lock;
    auto [text, tensors] = nb::cast<std::tuple<std::string, Tensors>>(subject.attr("run")(request));
    const Json json = Json::parse(text);
    return ExternalModel::Result{
        .outcome = {.first_nonfinite = nonfinite_from(json.at("first_nonfinite")),
                    .near_limit = nonfinite_from(json.at("near_limit")),
                    .loss = detail::number_at(json, "loss"),
                    .flipped = detail::optional_number(json.at("flipped"))},
        .is_loss = json.at("is_loss"),
        .tensors = std::move(tensors),
        .largest_gradient = json.at("largest_gradient"),
        .operations = json.at("operations")};
  };
  model.describe = [ask] {
    const Json json = ask("describe");
    return ExternalModel::Description{node_from(json.at("model")), json.at("sites"),
                                      json.at("blocks")};
  };
  model.bytes = [ask](const std::string& recipe) -> double { return ask("bytes", recipe); };
  model.conclude = [ask](Diagnosis& d) {
    const Json json = ask("conclude", d.fix);
    if (!json.at("code").is_null()) d.code = json.at("code");
    d.notes = json.at("notes");
    d.reference = json.value("reference", d.reference);
  };
  return model;
}

void define_diagnosis(nb::module_& m) {
  using detail::OpReports;
  using detail::Sketch;
  using Request = ExternalModel::Request;
  const nb::call_guard<Released> released;
  nb::class_<Sketch>(m, "Sketch").def(nb::init<const Tensor&, double>(), released);
  nb::class_<OpReports>(m, "OpReports")
      .def("count", &OpReports::count, released)
      .def(
          "add",
          [](OpReports& reports, std::string_view module, std::string_view op, bool is_forward,
             const std::vector<std::tuple<Tensor, Tensor, std::optional<Sketch>>>& results,
             const std::optional<Tensor>& input, std::string_view source) {
            std::vector<detail::ErrorTable::Result> all;
            all.reserve(results.size());
            for (const auto& [found, exact, truth] : results)
              all.push_back({found, exact, truth ? &*truth : nullptr});
            reports.errors.add(module, op, is_forward ? Pass::forward : Pass::backward, all,
                               input.value_or(Tensor()), source);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), released);
  nb::class_<Request>(m, "Request")
      .def_ro("recipe", &Request::recipe)
      .def_ro("first_item", &Request::first_item)
      .def_ro("items", &Request::items)
      .def_ro("loss_scale", &Request::loss_scale)
      .def_ro("rounding_seed", &Request::rounding_seed)
      .def_ro("reshuffles", &Request::reshuffles)
      .def_ro("is_reference", &Request::is_reference)
      .def_ro("is_first", &Request::is_first)
      .def_prop_ro("reports", [](const Request& r) { return r.reports; }, nb::rv_policy::reference);
  m.def("diagnose_external", [](const Words& words, nb::handle subject, const Log& log,
                                const std::function<bool()>& should_stop) {
    const ExternalModel model = external_model(subject);
    cli::Options options = parse_words(words);
    options.settings.model = nb::cast<std::string>(subject.attr("name"));
    return host_command(words, options, log, should_stop, &model);
  });
  m.def("describe", [](std::string_view json) { return detail::describe(Json::parse(json)); });
  // A scaled format's range moves with its values.
  m.def("largest_finite", [](std::string_view name) {
    const Format format = parse_format(name);
    return largest_finite(is_scaled(format) ? fp32 : format);
  });
  m.def("magnitude", [](double value) { return detail::magnitude(value); });
}

}  // namespace

void define_pytorch(nb::module_& m) {
  using nb::arg;
  const nb::call_guard<Released> released;
  m.def("gemm", gemm, arg(), arg(), arg().none(), arg(), released);
  m.def("layer_product", layer_product, arg(), arg(), arg(), arg(), arg(), arg().none(), arg(),
        arg(), arg(), released);
  m.def("roles_at", roles_at);
  m.def("adamw_step", adamw_step, released);
  nb::class_<LossScaler>(m, "LossScaler")
      .def("__init__", [](LossScaler* self,
                          const Recipe& recipe) { new (self) LossScaler(recipe.loss_scaling()); })
      .def_ro("scale", &LossScaler::scale)
      .def_ro("is_dynamic", &LossScaler::dynamic)
      .def("can_back_off", &LossScaler::can_back_off)
      .def("update", &LossScaler::update);
  define_diagnosis(m);
}

}  // namespace guardbit::python
