// What `bench` writes: the answers of a row's process, and the JSON and CSV of them all.

#include <chrono>
#include <nlohmann/json.hpp>

#include "io/json.h"
#include "lab/bench/bench.h"
#include "lab/bench/process.h"
#include "ops/cpu/memory.h"
#include "train/run/machine.h"

namespace guardbit {
namespace {

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json json_of(const BenchRow& row) {
  const std::optional<Timing>& t = row.timing;
  const bool has_memory = row.memory_bytes && row.floor_bytes;
  return {{"work", row.work},
          {"recipe", row.recipe},
          {"engine", row.engine},
          {"seconds", t ? Json(t->seconds) : Json()},
          {"spread", t ? Json(t->spread) : Json()},
          {"turns", t ? t->turns : 0},
          {"tokens_per_second", t && row.tokens > 0 ? Json(row.tokens / t->seconds) : Json()},
          {"flops_per_second", t ? Json(row.flops / t->seconds) : Json()},
          {"share_of_limit", or_null(row.share)},
          {"limit", row.share ? Json(row.limit) : Json()},
          {"memory_bytes", or_null(row.memory_bytes)},
          {"floor_bytes", or_null(row.floor_bytes)},
          {"growth_bytes", has_memory ? Json(*row.memory_bytes - *row.floor_bytes) : Json()},
          {"error", or_null(row.error)},
          {"kl", or_null(row.kl)},
          {"note", row.note}};
}

}  // namespace

std::string Benchmark::json() const {
  Json all{{"model", model.empty() ? Json() : Json(model)}};
  add_version_and_machine(all, device);
  all["machine"].update({{"peak_flops", or_null(peak)}, {"bytes_per_second", or_null(bandwidth)}});
  all["peers"] = versions;
  for (const BenchRow& row : rows) all["rows"].push_back(json_of(row));
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string Benchmark::csv() const {
  // Read back from its text, it has null for each NaN, and nothing but UTF-8.
  Json all = Json::parse(json());
  std::string peers;
  for (const auto& [name, version] : versions)
    peers += fmt::format("{}{} {}", peers.empty() ? "" : ", ", name, version);
  // A row that is pasted elsewhere still says where it was measured.
  for (Json& row : all["rows"]) {
    row.update({{"model", all["model"]},
                {"cpu", all["machine"]["cpu"]},
                {"device", device},
                {"version", all["version"]},
                {"peers", peers}});
  }
  return as_csv(all["rows"]);
}

void serve_bench(const BenchRequest& request) {
  using Clock = std::chrono::steady_clock;
  Device& device = open_device(request.settings.device, request.settings.exact);
  const int64_t floor = device.peak_memory();
  Recipe recipe;
  Timed timed;
  const auto answer = [&](const Json& question) -> Json {
    if (question.contains("work")) {
      recipe = Recipe(question.value("recipe", "fp32"));
      timed = question["work"] == "peak" ? peak_work(device)
              : question["work"] == "bandwidth"
                  ? bandwidth_work(device)
                  : request.works.at(question["index"]).load(recipe, device);
      return {{"floor_bytes", floor}, {"flops", timed.flops}, {"bytes", timed.bytes}};
    }
    if (question.contains("result")) {
      write_safetensors(question["result"].get<std::string>(), timed.result());
      detail::restart_peak_resident_bytes();
      return Json::object();
    }
    const Clock::time_point start = Clock::now();
    for (int64_t steps = question["steps"]; steps > 0; --steps) timed.step();
    device.synchronize();
    const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
    return {{"seconds", seconds}, {"memory_bytes", device.peak_memory()}};
  };
  detail::answer_lines([&](const std::string& line) { return answer(Json::parse(line)).dump(); });
}

}  // namespace guardbit
