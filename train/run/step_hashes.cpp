#include "train/run/step_hashes.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "engine/text.h"
#include "io/hash.h"
#include "io/json_object.h"

namespace guardbit {

StepHashes StepHashes::of(const StepRecord& record, const Settings& s, int64_t rows) {
  StepHashes found{record.step, *s.steps, rows, *s.micro_batch, s.has_cpu_bits() ? 0 : s.tp};
  if (std::isfinite(record.loss)) found.loss = record.loss;
  Hash all;
  all.add(fmt::format("{} {}", found.loss.value_or(INFINITY), record.update.loss_scale));
  for (const auto& [weights, gradient] : record.update.hashes) {
    all.add(fmt::format(" {} {}", weights, gradient));
    found.weights += fmt::format("{:08x}", weights).substr(8 - digits);
    found.gradients += fmt::format("{:08x}", gradient).substr(8 - digits);
  }
  found.hash = all.hex().substr(0, 16);
  return found;
}

std::string StepHashes::line() const {
  const Json json{{"step", step},          {"last_step", last_step},
                  {"rows", rows},          {"micro_batch", micro_batch},
                  {"gpu_tp", gpu_tp},      {"loss", loss.value_or(NAN)},
                  {"hash", hash},          {"weights", weights},
                  {"gradients", gradients}};
  return json.dump() + '\n';
}

void for_each_step_hash(const fs::path& run, const std::function<bool(const StepHashes&)>& visit) {
  std::ifstream file(run / hashes_file);
  int64_t number = 0;
  for (std::string line; std::getline(file, line);) {
    const std::string where = fmt::format("{}, line {}", (run / hashes_file).string(), ++number);
    const Json json = Json::parse(line, nullptr, false);
    // A killed run may have left half a line.
    if (json.is_discarded() && (file.eof() || trim(line).empty())) continue;
    if (!json.is_object())
      refuse("{} is damaged. Remove it, at the cost of replaying that step.", where);
    const detail::JsonObject fields(json, where);
    const auto count = [&](const char* key, int64_t least) {
      return fields.integer(key, least, int64_t{1} << 40);
    };
    StepHashes step{
        count("step", 1),        count("last_step", 1),      count("rows", 1),
        count("micro_batch", 1), count("gpu_tp", 0),         {},
        fields.text("hash", ""), fields.text("weights", ""), fields.text("gradients", "")};
    if (fields.find("loss") != nullptr) step.loss = fields.number("loss", -INFINITY, INFINITY);
    if (!visit(step)) return;
  }
}

}  // namespace guardbit
