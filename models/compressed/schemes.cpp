#include "models/compressed/schemes.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "engine/formats/packing.h"
#include "engine/text.h"
#include "models/pattern.h"
#include "models/transformer.h"

namespace guardbit::detail {
namespace {

constexpr std::string_view use_original = "Use the unquantised model, and a recipe.";
constexpr int64_t longest_block = 16384;

bool is_among(std::string_view word, std::string_view words) {
  return std::ranges::count(split(words, ' '), word) > 0;
}

std::string read_elements(const JsonObject& args) {
  const std::string type = lower_case(args.text("type", "int"));
  const int64_t bits = args.integer("num_bits", 2, 8, 8);
  if (type == "int") return fmt::format("int{}", bits);
  if (type != "float") args.reject("type", "The supported types are \"int\" and \"float\".");
  if (bits != 4 && bits != 8) args.reject("num_bits", "Only floats of 4 and 8 bits are supported.");
  if (!args.flag("symmetric", true)) args.reject("symmetric", "Only integers take a zero point.");
  return bits == 8 ? "e4m3" : "e2m1";
}

// Which elements share a scale, and the scale's type if it is no plain floating one.
std::string read_scaling(const JsonObject& args) {
  const int64_t group = args.integer("group_size", -1, longest_block, 0);
  const char* implied = group > 0 ? "group" : (group < 0 ? "channel" : "tensor");
  const std::string strategy = lower_case(args.text("strategy", implied));
  if (strategy == "tensor") return "tensor";
  if (strategy == "channel" || strategy == "token") return "row";
  if (strategy == "block") {
    const std::vector<int64_t> sides = args.integers("block_structure");
    if (sides.size() != 2 || sides[0] != sides[1] || sides[0] < 2 || sides[0] > longest_block) {
      args.reject("block_structure", "Only square blocks are supported, such as [128, 128].");
    }
    return fmt::format("block{0}x{0}", sides[0]);
  }
  if (strategy != "group" && strategy != "tensor_group") {
    args.reject("strategy",
                "The supported ones are tensor, channel, token, group, tensor_group and block.");
  }
  const bool has_powers = args.text("scale_dtype", "").ends_with("uint8");
  return fmt::format("block{}{}", args.integer("group_size", 2, longest_block),
                     strategy == "tensor_group" ? "/e4m3" : (has_powers ? "/e8m0" : ""));
}

// One of the library's QuantizationArgs, as a recipe would spell it.
std::string read_format(const JsonObject& owner, const std::string& key) {
  const JsonObject args = owner.object(key);
  for (const auto& [name, value] : owner.find(key)->items()) {
    if (JsonObject::is_on(value) &&
        !is_among(name,
                  "num_bits type symmetric group_size strategy block_structure dynamic actorder "
                  "scale_dtype zp_dtype observer observer_kwargs")) {
      args.reject(name, fmt::format("That is not supported. {}", use_original));
    }
  }
  // The other orders leave the columns of a group scattered over the row.
  if (const Json* order = args.find("actorder");
      args.is_set("actorder") && *order != "weight" && *order != "static") {
    args.reject("actorder",
                "Groups that follow a g_idx are not supported. Use a checkpoint that was made with "
                "actorder \"weight\", or with none.");
  }
  std::string text = fmt::format("{}/{}{}", read_elements(args), read_scaling(args),
                                 args.flag("symmetric", true) ? "" : "/zeropoint");
  for (const auto& [parts, name] : {std::pair{"e2m1/block16/e4m3", "nvfp4"},
                                    {"e2m1/block32/e8m0", "mxfp4"},
                                    {"e4m3/block32/e8m0", "mxfp8"}}) {
    if (text == parts) return name;
  }
  if (text.find("/e") != std::string::npos || text.starts_with("e2m1")) {
    owner.reject(key,
                 "4-bit floats and 8-bit scales are supported in NVFP4, MXFP4 and MXFP8 only.");
  }
  return text;
}

Compression::Activation read_activation(const JsonObject& owner, const std::string& key,
                                        const char* role) {
  Compression::Activation found{.role = role, .format = read_format(owner, key), .field = key};
  const Format format = parse_format(found.format);
  const Json* dynamic = owner.object(key).find("dynamic");
  if (dynamic == nullptr || *dynamic != true) {
    found.difference = "a scale that was fixed by calibration";
  } else if (!has_floating_scales(format)) {
    found.difference = "another rule for choosing a block's scale";
  } else if (is_integer(format) && !format.scaling.zero_point) {
    found.difference = fmt::format("a scale that maps the largest magnitude to {0}.5, not {0}",
                                   largest_finite(format));
  }
  return found;
}

void require_known_layout(const JsonObject& owner) {
  if (is_among(owner.text("format", "mixed-precision"),
               "int-quantized float-quantized naive-quantized pack-quantized nvfp4-pack-quantized "
               "mxfp4-pack-quantized mxfp8-quantized mixed-precision")) {
    return;
  }
  owner.reject("format", fmt::format("That layout is not supported. {}", use_original));
}

struct Scheme {
  Format weights;
  std::optional<Compression::Activation> input;
};

Scheme read_scheme(const JsonObject& group) {
  require_known_layout(group);
  if (group.is_set("output_activations")) {
    group.reject("output_activations",
                 fmt::format("No role rounds a layer's output with a scale. {}", use_original));
  }
  if (group.find("weights") == nullptr) {
    group.reject("weights", fmt::format("Only groups with weights are read. {}", use_original));
  }
  if (const JsonObject weights = group.object("weights"); weights.is_set("dynamic")) {
    weights.reject("dynamic", "Only weights with stored scales are read.");
  }
  Scheme scheme{packed(parse_format(read_format(group, "weights")))};
  if (group.find("input_activations") != nullptr) {
    scheme.input = read_activation(group, "input_activations", "matmul.forward.input");
  }
  return scheme;
}

// An entry of "targets" or "ignore": a path, a regular expression, or the name of a class.
struct Target {
  Target(const std::string& text, const JsonObject& owner, const std::string& key) : text(text) {
    // The library anchors an expression at the start alone.
    if (text.starts_with("re:")) pattern = matching("(?:" + text.substr(3) + ").*", owner, key);
  }

  // 0 for no match. A path is closer than an expression, and that than a class.
  int closeness(std::span<const std::string> paths, std::string_view type) const {
    if (std::ranges::count(paths, text) > 0) return 3;
    if (pattern && std::ranges::any_of(paths, pattern)) return 2;
    return text == type ? 1 : 0;
  }

  std::string text;
  Selector pattern;
  Scheme scheme;
};

// The name of the module's class in transformers, if the library can quantise it.
std::string_view class_of(const Module& module, const Transformer& model) {
  if (dynamic_cast<const Embedding*>(&module) != nullptr) return "Embedding";
  const auto* layer = dynamic_cast<const Linear*>(&module);
  return layer != nullptr && !model.is_stored_transposed(*layer->weight) ? "Linear" : "";
}

std::string stored_head(const Family& family) {
  return std::string(split(family.stored_head, '.')[0]);
}

void require_plain_weights(const JsonObject& file, const Json& keys) {
  require_known_layout(file);
  for (const auto& [key, value] : keys.items()) {
    if (!key.ends_with("_config") || !JsonObject::is_on(value)) continue;
    // Zeros that are stored like any other weight change nothing.
    if (key == "sparsity_config" && file.object(key).text("format", "") == "dense") continue;
    file.reject(key, fmt::format("That is not supported. {}", use_original));
  }
  if (!file.is_set("config_groups")) {
    file.reject("config_groups", "It must say which layers are quantised, and how.");
  }
}

Json arguments_of(const Format& f) {
  const Scaling& s = f.scaling;
  Json args{{"num_bits", code_bits(f)},
            {"type", is_integer(f) ? "int" : "float"},
            {"symmetric", !s.zero_point},
            {"dynamic", false},
            {"strategy", s.extent == Scaling::row ? "channel" : "tensor"}};
  if (s.extent == Scaling::tile) {
    args.update({{"strategy", "block"}, {"block_structure", {s.length, s.length}}});
  } else if (s.extent == Scaling::block) {
    const bool is_nested = s.rule == ScaleRule::nested;
    args.update({{"strategy", is_nested ? "tensor_group" : "group"}, {"group_size", s.length}});
    if (!has_floating_scales(f))
      args["scale_dtype"] = is_nested ? "torch.float8_e4m3fn" : "torch.uint8";
  }
  return args;
}

const char* layout_of(const Format& f) {
  if (is_integer(f)) return "pack-quantized";
  if (has_floating_scales(f)) return "float-quantized";
  if (f.scaling.rule == ScaleRule::nested) return "nvfp4-pack-quantized";
  return code_bits(f) == 4 ? "mxfp4-pack-quantized" : "mxfp8-quantized";
}

// How the codes and scales were chosen is no part of a file.
bool can_be_written(const Format& f) {
  if (!is_scaled(f) || f.transform != Transform{} || f.scaling.history > 0) return false;
  const Grid scale = scale_format(f).grid;
  if (has_floating_scales(f)) {
    const bool is_signed_integer =
        is_integer(f) && f.grid.specials != Specials::positive && code_bits(f) <= 8;
    return (is_signed_integer || f.grid == e4m3.grid) &&
           (scale == fp32.grid || scale == fp16.grid || scale == bf16.grid);
  }
  return std::ranges::any_of(std::array{"nvfp4", "mxfp4", "mxfp8"}, [&](const char* name) {
    const Format known = parse_format(name);
    return f.grid == known.grid && scale == scale_format(known).grid &&
           f.scaling.extent == Scaling::block && f.scaling.length == known.scaling.length;
  });
}

}  // namespace

std::optional<Compression> read_compression(const ModelConfig& config, const std::string& where) {
  const Json parsed = parse_json(config.json, where);
  const JsonObject top(parsed, where);
  if (!top.is_set("quantization_config")) return {};
  const JsonObject file = top.object("quantization_config"), groups = file.object("config_groups");
  require_plain_weights(file, *top.find("quantization_config"));

  // As in the library, a later group takes over a target, and of two expressions that match, the
  // first in the alphabet wins.
  std::map<std::string, Target> targets;
  for (const auto& [name, value] : file.find("config_groups")->items()) {
    const JsonObject group = groups.object(name);
    const Scheme scheme = read_scheme(group);
    for (const std::string& text : group.texts("targets")) {
      targets.try_emplace(text, text, group, "targets").first->second.scheme = scheme;
    }
  }
  std::vector<Target> ignored;
  for (const std::string& text : file.texts("ignore")) ignored.emplace_back(text, file, "ignore");

  Compression found;
  Transformer model(config, {});
  for (const Module* module : model.modules()) {
    const std::string_view type = class_of(*module, model);
    std::vector<std::string> paths{module->path()};
    if (module == &model.head()) paths.push_back(stored_head(*config.family));
    const auto closeness = [&](const Target& target) { return target.closeness(paths, type); };
    if (type.empty() || std::ranges::any_of(ignored, closeness)) continue;
    const auto best =
        std::ranges::max_element(targets, {}, [&](const auto& t) { return closeness(t.second); });
    if (best == targets.end() || closeness(best->second) == 0) continue;

    const Scheme& scheme = best->second.scheme;
    found.weights[module->path()] = scheme.weights;
    if (scheme.input && type == "Linear") {
      found.activations.emplace_back(*scheme.input).path = module->path();
    }
  }
  if (file.find("kv_cache_scheme") != nullptr) {
    Compression::Activation cache = read_activation(file, "kv_cache_scheme", "cache");
    // A cache's scales cannot span tokens here.
    const std::string elements(split(cache.format, '/')[0]);
    if (cache.format.find("/tensor") != std::string::npos) cache.format = elements + "/row";
    if (cache.difference.empty()) cache.difference = "scales of its own";
    found.activations.push_back(cache);
  }
  return found;
}

Format with_scales_in(const Format& format, const Format& type) {
  if (!has_floating_scales(format) || (type != fp16 && type != bf16)) return packed(format);
  return packed(parse_format(fmt::format("{}/{}", format.name, type.name)));
}

Format format_to_write(const std::string& text, const Format& dtype) {
  const Format format = parse_format(text);
  if (!can_be_written(format)) {
    refuse(
        "compressed-tensors cannot hold {}. Choose nvfp4, mxfp4 or mxfp8; or e4m3 or int2 to int8 "
        "with /tensor, /row, /block128 or /block128x128, and with fp32, fp16 or bf16 scales.",
        format.name);
  }
  const Format scale = scale_format(format);
  if (scale.grid == fp32.grid && lower_case(text).find("/fp32") == std::string::npos) {
    return with_scales_in(format, dtype);
  }
  if (has_floating_scales(format) && !holds(dtype, scale)) {
    refuse(
        "transformers would round the scales of {} to {}, as it loads all tensors in one type. "
        "Leave their type out, or give --dtype fp32.",
        text, dtype.name);
  }
  return packed(format);
}

std::string with_compression(const std::string& json, const Family& family, const Format& format) {
  const Json group{{"targets", Json::array({"Linear"})},
                   {"format", layout_of(format)},
                   {"weights", arguments_of(format)}};
  Json ignored = Json::array({"lm_head"});
  if (stored_head(family) != "lm_head") ignored.push_back(stored_head(family));
  Json file = parse_json(json, "the model's config");
  file["quantization_config"] = {{"quant_method", "compressed-tensors"},
                                 {"quantization_status", "compressed"},
                                 {"format", layout_of(format)},
                                 {"config_groups", {{"group_0", group}}},
                                 {"ignore", ignored}};
  return file.dump(2) + "\n";
}

}  // namespace guardbit::detail
