#pragma once

// The "quantization_config" of compressed-tensors, in Guardbit's formats.

#include <map>

#include "models/config.h"

namespace guardbit::detail {

struct Compression {
  // The format of each quantised matrix, by its module's path. Only the tensors can tell whether
  // floating scales are fp32, fp16 or bf16, so these all say fp32.
  std::map<std::string, Format> weights;

  // A rounding that the checkpoint asks for as the model runs.
  struct Activation {
    std::string path, role, format;
    // The field that asks for it, and how `format` departs from it, if it does.
    std::string field, difference;
  };
  std::vector<Activation> activations;
};

// Nothing for a model that is not quantised. Other vendors' layouts, and fields that would be
// computed wrongly, are refused by name.
std::optional<Compression> read_compression(const ModelConfig& config, const std::string& where);

// Whether the format's scales are plain floating-point numbers, unlike those of NVFP4 and MX.
constexpr bool has_floating_scales(const Format& f) { return f.scaling.rule == ScaleRule::nearest; }

// The packed format, with its floating scales in `type`.
Format with_scales_in(const Format& format, const Format& type);

// The format that a model's blocks are written in if the user asks for `text`, and the other
// tensors are in `dtype`. Refuses one that the layout cannot hold.
Format format_to_write(const std::string& text, const Format& dtype);

// The text of a config.json, saying that all linear layers but the head are in `format`.
std::string with_compression(const std::string& json, const Family& family, const Format& format);

}  // namespace guardbit::detail
