#include "models/compressed/activations.h"

#include <algorithm>

#include "engine/error.h"
#include "engine/text.h"

namespace guardbit::detail {
namespace {

using Activation = Compression::Activation;

// Those whose role no entry of the recipe sets. Such a role follows `compute`, so it is found by
// giving `compute` a format that nobody would name.
std::vector<Activation> left_open(const std::string& recipe, const Compression& checkpoint) {
  const Recipe probe(recipe + ",compute=e7m13/bias61");
  std::vector<Activation> open;
  for (const Activation& wanted : checkpoint.activations) {
    const Formats f =
        probe.at(wanted.path, wanted.path == "lm_head" ? Reach::named : Reach::always);
    if (std::ranges::count(f.of(wanted.role), f.compute) > 0) open.push_back(wanted);
  }
  return open;
}

// One entry serves for all layers, or for all of one name, if they ask for the same.
std::string entries_for(const std::vector<Activation>& wanted, Module& model) {
  std::map<std::string, std::string> formats;
  for (const Activation& activation : wanted) formats[activation.path] = activation.format;
  // By the end of their paths: the format that the blocks' layers agree on, or nothing.
  std::map<std::string, std::string> shared;
  const auto end_of = [](const std::string& path) { return path.substr(path.rfind('.')); };
  for (const Parameter* parameter : model.parameters()) {
    if (parameter->reach != Reach::always) continue;
    const std::string& format = formats[parameter->module];
    for (const std::string& end : {std::string(), end_of(parameter->module)}) {
      if (shared.try_emplace(end, format).first->second != format) shared[end].clear();
    }
  }

  std::string entries;
  for (const auto& [path, role, format, field, difference] : wanted) {
    std::string glob = path.empty() ? "" : path + ":";
    if (path.find('.') != std::string::npos && shared[end_of(path)] == format) {
      glob = shared[""] == format ? "" : "*" + end_of(path) + ":";
    }
    const std::string entry = fmt::format(",{}{}={}", glob, role, format);
    if ((entries + ",").find(entry + ",") == std::string::npos) entries += entry;
  }
  return entries;
}

}  // namespace

std::string with_activations(const std::string& recipe, const Compression& checkpoint,
                             Module& model) {
  // A mistake is reported in the user's own words, and not in the probe's.
  std::vector<Activation> open = left_open(Recipe(recipe).text(), checkpoint);
  std::erase_if(open, [](const Activation& wanted) { return !wanted.difference.empty(); });
  return recipe + entries_for(open, model);
}

void require_activations(const std::string& recipe, const Compression& checkpoint, Module& model) {
  const std::vector<Activation> open = left_open(recipe, checkpoint);
  if (open.empty()) return;
  const Activation& first = open.front();
  refuse(
      "the checkpoint's \"{}\" asks for {}, which no recipe can express. Say what {} is to be "
      "instead: "
      "the nearest is --precision {}, and {}={} leaves it unquantised.",
      first.field, first.difference, first.role, shell_word(recipe + entries_for(open, model)),
      first.role, Recipe(recipe).at("").compute.name);
}

}  // namespace guardbit::detail
