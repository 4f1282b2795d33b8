#include "lab/bench/bench.h"

#include <cmath>
#include <cstring>
#include <list>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "engine/parallel.h"
#include "engine/system.h"
#include "lab/bench/process.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

using detail::NoAnswer;
using detail::Process;

class TemporaryFolder {
 public:
  TemporaryFolder() : path(fs::temp_directory_path() / "guardbit-bench-XXXXXX") {
    if (std::string name = path; mkdtemp(name.data()) != nullptr) {
      path = name;
      return;
    }
    fail("cannot make {}: {}. Set TMPDIR to a folder that can be written.", path.string(),
         std::strerror(errno));
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  fs::path path;
};

// The mean over the rows of KL(reference || own), from their logits.
double divergence(const Tensor& reference, const Tensor& own) {
  const Tensor logs = log_softmax(reference);
  return sum(exp(logs) * (logs - log_softmax(own))).item<double>() / double(reference.size(0));
}

void measure_error(const fs::path& result, const fs::path& reference, BenchRow& row) {
  const Safetensors own(result), exact(reference);
  double difference = 0, size = 0;
  for (const auto& [name, stored] : exact.tensors()) {
    const Tensor y = stored.read().to(fp64), x = own.at(name, stored.shape).read().to(fp64);
    const Tensor apart = x - y;
    difference += sum(apart * apart).item<double>();
    size += sum(y * y).item<double>();
    if (name == "logits") row.kl = divergence(y, x);
  }
  row.error = std::sqrt(difference / size);
  if (!std::isfinite(*row.error)) row.note = "its result is not finite";
}

// The preset that a recipe spells, or nothing. A peer knows no more than those.
std::string preset_of(const Recipe& recipe) {
  for (const std::string& name : Recipe::presets()) {
    if (Recipe(name).spelled_out() == recipe.spelled_out()) return name;
  }
  return {};
}

// One engine's process for one row.
class Contender {
 public:
  Contender(const BenchRequest& request, const Engine& engine, const fs::path& log,
            const std::string& status)
      : patience_(&engine == request.engines.data() ? INFINITY : request.patience),
        process_(engine.command, log, [&request, status] { request.on_progress(status); }) {}

  Json load(const Json& job) { return ask(job, INFINITY); }
  void write_result(const fs::path& file) { ask({{"result", file}}, patience_); }

  std::optional<TimedTurn> take_turn(int64_t steps) {
    try {
      const double before = process_.seconds_waited();
      const Json answer = ask({{"steps", steps}}, patience_);
      const double seconds = answer.at("seconds"), threads = thread_count();
      memory_bytes = answer.at("memory_bytes");
      // Threads that outnumber the cores wait for each other.
      const double unavoidable = std::max(0.0, 1 - detail::usable_cores() / threads);
      return TimedTurn{seconds,
                       (process_.seconds_waited() - before) / threads / seconds - unavoidable};
    } catch (const NoAnswer& error) {
      failure = error.what();
      return {};
    }
  }

  // What Guardbit's step needs of the machine.
  double flops = 0, bytes = 0;
  int64_t memory_bytes = 0;
  size_t row = 0;
  std::string failure;

 private:
  Json ask(const Json& question, double seconds) {
    const std::string line = question.dump(-1, ' ', false, Json::error_handler_t::replace);
    return parse_json(process_.ask(line, seconds), "an engine's answer");
  }

  double patience_;
  Process process_;
};

class Bench {
 public:
  explicit Bench(const BenchRequest& request)
      : request_(request), device_(open_device(request.settings.device, request.settings.exact)) {
    result_.device = device_.description();
    result_.model = request.settings.model;
  }

  Benchmark run() {
    for (const Work& work : request_.works) {
      work.check(Recipe("fp64"), device_);
      for (const Recipe& recipe : request_.recipes) work.check(recipe, device_);
    }
    for (const Engine& peer : std::span(request_.engines).subspan(1)) ask_versions(peer);
    for (const char* kind : {"peak", "bandwidth"}) {
      Contender& yardstick = start(yardsticks_, own(), "starting");
      const Json answer = yardstick.load({{"work", kind}});
      yardstick.flops = answer.at("flops"), yardstick.bytes = answer.at("bytes");
    }
    for (size_t i = 0; i < request_.works.size(); ++i) measure(i);
    return result_;
  }

 private:
  const Engine& own() const { return request_.engines[0]; }

  Contender& start(std::list<Contender>& list, const Engine& engine, const std::string& status) {
    return list.emplace_back(request_, engine, scratch_.path / fmt::format("{}.log", ++started_),
                             status);
  }

  void ask_versions(const Engine& peer) {
    Json kinds;
    for (const Work& work : request_.works) kinds.push_back(work.kind);
    try {
      std::list<Contender> alone;
      const Json answer = start(alone, peer, "starting").load({{"versions", kinds}});
      for (const auto& [name, version] : answer.items()) result_.versions[name] = version;
    } catch (const NoAnswer& error) {
      refuse("--peer {}: {}", peer.name, error.what());
    }
  }

  Json job_for(size_t index, const Recipe& recipe, const fs::path& values) const {
    const Work& work = request_.works[index];
    return {{"work", work.kind},         {"index", index},
            {"sizes", work.sizes},       {"values", values},
            {"recipe", recipe.text()},   {"preset", preset_of(recipe)},
            {"threads", thread_count()}, {"device", request_.settings.device}};
  }

  void measure(size_t index) {
    const Work& work = request_.works[index];
    const TemporaryFolder folder;
    const fs::path values =
        request_.values.empty() ? folder.path : request_.values / std::to_string(index + 1);
    if (request_.engines.size() > 1 || !request_.values.empty()) {
      fs::create_directories(values);
      work.save_values(values);
    }
    const fs::path reference = folder.path / "fp64.safetensors";
    Contender& exact = start(waiting_, own(), work.name + ", in fp64");
    exact.load(job_for(index, Recipe("fp64"), values));
    exact.write_result(reference);
    waiting_.clear();

    // As many recipes take turns together as memory holds. A recipe's engines always do.
    int64_t held = 0, largest = 0;
    for (const Recipe& recipe : request_.recipes) {
      if (held + 2 * largest > device_.memory_limit() * 3 / 4) time_those_waiting(), held = 0;
      const int64_t added = enter(work, job_for(index, recipe, values), reference);
      held += added, largest = std::max(largest, added);
    }
    time_those_waiting();
  }

  // Starts each engine on a recipe, measures its error, and returns the memory that they all hold.
  int64_t enter(const Work& work, const Json& job, const fs::path& reference) {
    const fs::path file = reference.parent_path() / "result.safetensors";
    double flops = 0, bytes = 0;
    int64_t held = 0;
    for (const Engine& engine : request_.engines) {
      BenchRow& row = result_.rows.emplace_back(BenchRow{work.name, job["recipe"], engine.name});
      Contender& contender =
          start(waiting_, engine, fmt::format("{}, {}, {}", row.work, row.recipe, row.engine));
      try {
        const Json answer = contender.load(job);
        if (answer.contains("refusal")) throw NoAnswer(answer["refusal"].get<std::string>());
        row.note = answer.value("note", "");
        contender.flops = row.flops = flops = answer.value("flops", flops);
        contender.bytes = bytes = answer.value("bytes", bytes);
        contender.row = result_.rows.size() - 1;
        contender.write_result(file);
        measure_error(file, reference, row);
        row.tokens = work.tokens;
        row.floor_bytes = answer.at("floor_bytes");
        // The first step pays for page faults, and tells how much memory the row needs.
        contender.take_turn(1);
        held += contender.memory_bytes;
      } catch (const NoAnswer& error) {
        row.note = error.what();
        result_.has_failed |= &engine == &own();
        waiting_.pop_back();
      }
    }
    return held;
  }

  void time_those_waiting() {
    std::vector<Runner> runners;
    for (std::list<Contender>* list : {&waiting_, &yardsticks_}) {
      for (Contender& c : *list) runners.emplace_back(std::bind_front(&Contender::take_turn, &c));
    }
    const std::vector<std::optional<Timing>> timings = take_turns(runners, request_.seconds, 2);
    const auto rate = [](double amount, const std::optional<Timing>& timing) {
      return timing ? std::optional(amount / timing->seconds) : std::nullopt;
    };
    const auto peak = result_.peak = rate(yardsticks_.front().flops, timings.end()[-2]);
    const auto bandwidth = result_.bandwidth = rate(yardsticks_.back().bytes, timings.back());

    for (size_t i = 0; const Contender& c : waiting_) {
      BenchRow& row = result_.rows[c.row];
      row.timing = timings[i++];
      if (c.failure.empty()) row.memory_bytes = c.memory_bytes;
      if (!row.timing) {
        row.note = c.failure.empty() ? "the machine was too busy to time it" : c.failure;
        result_.has_failed |= !c.failure.empty() && row.engine == own().name;
      } else if (peak && bandwidth) {
        const double computing = c.flops / *peak, reading = c.bytes / *bandwidth;
        row.share = std::max(computing, reading) / row.timing->seconds;
        row.limit = reading > computing ? "bandwidth" : "peak";
      }
    }
    waiting_.clear();
  }

  const BenchRequest& request_;
  Device& device_;
  TemporaryFolder scratch_;
  std::list<Contender> yardsticks_, waiting_;
  int started_ = 0;
  Benchmark result_;
};

}  // namespace

Benchmark bench(const BenchRequest& request) { return Bench(request).run(); }

}  // namespace guardbit
