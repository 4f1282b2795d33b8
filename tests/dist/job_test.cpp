// Sharded runs from the command line: the same results, and how they end.

#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "dist/job.h"
#include "io/json.h"
#include "tests/support/models.h"
#include "tests/support/scratch.h"

using namespace guardbit;
using namespace guardbit::testing;
using namespace std::chrono_literals;
using Catch::Contains;

namespace {

struct Result {
  int status;
  std::string out, err;

  Json json() const {
    INFO(err);
    REQUIRE(status == 0);
    return Json::parse(out);
  }

  int messages() const {
    int count = 0;
    for (size_t at = 0; (at = err.find("guardbit: ", at)) != std::string::npos; ++at) ++count;
    return count;
  }
};

class Job {
 public:
  // Twelve rows of eight tokens, and a small model.
  Job() {
    std::string text;
    for (int i = 0; i < 97; ++i) text += char('a' + Seed{1}.bits(i) % 26);
    scratch_.write("text.txt", text);
    scratch_.write("config.json", small_config(ModelType::gpt2));
  }

  fs::path operator/(std::string_view name) const { return scratch_ / name; }

  // `launcher` goes in front of the program.
  void start(const std::string& arguments, const std::string& launcher = {}) {
    const fs::path program = fs::read_symlink("/proc/self/exe").parent_path() / "../../guardbit";
    const std::string line =
        fmt::format("cd '{}' && export TMPDIR=$PWD && exec {} '{}' {} --json >out 2>err",
                    scratch_.path().string(), launcher, program.string(), arguments);
    pid_ = fork();
    if (pid_ != 0) return;
    std::signal(SIGINT, SIG_DFL);
    execl("/bin/sh", "sh", "-c", line.c_str(), nullptr);
    _exit(127);
  }

  Result finish() const {
    int status = 0;
    waitpid(pid_, &status, 0);
    for (int i = 0; i < 500 && !ranks().empty(); ++i) std::this_thread::sleep_for(10ms);
    CHECK(ranks().empty());
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(*this / "out"),
            read_file(*this / "err")};
  }

  Result run(const std::string& arguments, const std::string& launcher = {}) {
    start(arguments, launcher);
    return finish();
  }

  void wait_for(std::string_view name) const {
    for (int i = 0; i < 6000 && !fs::exists(*this / name); ++i) std::this_thread::sleep_for(10ms);
  }

  pid_t pid() const { return pid_; }

  // The other copies of the program that work in this job's folder.
  std::vector<pid_t> ranks() const {
    std::vector<pid_t> found;
    for (const fs::path& process : fs::directory_iterator("/proc")) {
      std::error_code gone;
      const auto pid = pid_t(std::strtol(process.filename().c_str(), nullptr, 10));
      if (pid != pid_ && fs::equivalent(process / "cwd", scratch_.path(), gone) &&
          fs::read_symlink(process / "exe", gone).filename() == "guardbit") {
        found.push_back(pid);
      }
    }
    return found;
  }

  // A run's metrics without their times.
  std::vector<Json> metrics(const std::string& run) const {
    std::vector<Json> lines;
    std::ifstream file(*this / run / "metrics.jsonl");
    for (std::string line; std::getline(file, line);) {
      lines.emplace_back(Json::parse(line)).erase("seconds");
    }
    return lines;
  }

 private:
  Scratch scratch_;
  pid_t pid_ = 0;
};

const std::string model = " --model config.json --data text.txt --seq-len 8 ";
const std::string train = "train" + model + "--batch 4 --schedule constant --no-shuffle ";
const std::string endless = train + "--micro-batch 1 --steps 1000000 --out a --fsdp 2 ";

}  // namespace

TEST_CASE("with default flags, three ranks give one rank's metrics and export") {
  Job job;
  const std::string flags = train + "--steps 3 --eval-data text.txt ";
  const Json one = job.run(flags + "--out a").json();
  const Result three = job.run(flags + "--out b --fsdp 3");
  CHECK(three.json()["fingerprint"] == one["fingerprint"]);
  CHECK(job.metrics("a") == job.metrics("b"));
  CHECK(hash_file(job / "a/model/model.safetensors") ==
        hash_file(job / "b/model/model.safetensors"));
  CHECK_THAT(three.err, Contains("some ranks will idle. --batch 6 --micro-batch 1 fills them."));
}

TEST_CASE("eval gives the same numbers on any mesh") {
  Job job;
  const std::string flags = "eval" + model + "--micro-batch 5 --precision int8 --reference fp32 ";
  const Json one = job.run(flags + "--logprobs a").json();
  const Json four = job.run(flags + "--logprobs b --fsdp 2 --tp 2").json();
  for (const char* key : {"loss", "perplexity", "tokens", "kl"}) CHECK(one.at(key) == four.at(key));
  CHECK(read_file(job / "a") == read_file(job / "b"));
}

TEST_CASE("Muon's packed momentum goes on with the same bits on another mesh") {
  Job job;
  const std::string flags =
      train + "--micro-batch 1 --optimizer muon --precision fp32,moments=int8/block8/stochastic ";
  job.run(flags + "--steps 1 --out b --fsdp 3").json();
  CHECK(job.run("train --resume --steps 3 --out b --fsdp 1 --tp 2").json()["fingerprint"] ==
        job.run(flags + "--steps 3 --out a").json()["fingerprint"]);
}

TEST_CASE("a checkpoint goes on with the next rows and the same state on another mesh") {
  Job job;
  const std::string flags = train + "--micro-batch 1 --precision fp16-mixed ";
  const Json unbroken = job.run(flags + "--steps 3 --out a").json();
  job.run(flags + "--steps 1 --out b --fsdp 2").json();
  fs::copy(job / "b", job / "c", fs::copy_options::recursive);
  CHECK(job.run("train --resume --steps 3 --out b --fsdp 1").json()["fingerprint"] ==
        unbroken["fingerprint"]);
  CHECK(job.run("train --resume --steps 3 --out c --fsdp 4").json()["fingerprint"] ==
        unbroken["fingerprint"]);
  CHECK(job.metrics("b") == job.metrics("a"));
  CHECK(job.metrics("c") == job.metrics("a"));
}

TEST_CASE("tensor-parallel shards are read back on any mesh, and a damaged one is refused") {
  Job job;
  const std::string flags = train + "--micro-batch 2 --lora-rank 2 --modules-to-save mlp ";
  const Json unbroken = job.run(flags + "--steps 2 --out a").json();
  const Json saved = job.run(flags + "--steps 1 --out b --fsdp 2 --tp 2").json();
  const std::string adapter = hash_file(job / "b/adapter/adapter_model.safetensors");
  CHECK(job.run("train --resume --out b --fsdp 1 --tp 1").json()["fingerprint"] ==
        saved["fingerprint"]);
  CHECK(hash_file(job / "b/adapter/adapter_model.safetensors") == adapter);
  CHECK(job.run("train --resume --steps 2 --out b --tp 2").json()["fingerprint"] ==
        unbroken["fingerprint"]);

  CHECK(job.run("replay a --fsdp 2 --tp 2").json()["same"] == true);

  std::ofstream(job / "b/checkpoints/step-2/rank-1.safetensors", std::ios::app) << ' ';
  const Result damaged = job.run("train --resume --steps 3 --out b");
  CHECK(damaged.status == 2);
  CHECK_THAT(damaged.err, Contains("is not as it was saved"));
}

TEST_CASE("bad input and divergence give one message and their own status") {
  Job job;
  const auto [flags, launcher, status, words] =
      GENERATE(table<std::string, std::string, int, std::string>(
          {{"--tp 3", "", 2, "the sizes that work are 1, 2, 4"},
           {"--fsdp 60000", "", 2, "Use mpirun or srun"},
           {"--fsdp 2 --data absent.txt", "env PATH=/nowhere", 2, "absent.txt"},
           {"--fsdp 2 --precision fp16-mixed,scale=1e15", "env PATH=/nowhere", 3, "is not finite"},
           {"--fsdp 2 --data absent.txt", "", 2, "absent.txt"},
           {"--fsdp 3", "mpirun -n 2", 2, "2 ranks were started, but --fsdp 3 --tp 1 makes 3"},
           {"--fsdp 2 --precision fp16-mixed,scale=1e15", "", 3, "is not finite"}}));
  const Result result = job.run(train + flags, launcher);
  CHECK(result.status == status);
  CHECK(result.messages() == 1);
  CHECK_THAT(result.err, Contains(words));
}

TEST_CASE("Slurm's list of tasks gives each node its own count") {
  const std::vector<int> expected{1, 3, 3, 3, 12, 2, 2};
  for (int node = 0; node < std::ssize(expected); ++node) {
    CHECK(detail::slurm_tasks_on_node("1,3(x3),12,2(x2)", node) == expected[node]);
  }
  CHECK(detail::slurm_tasks_on_node("", 0) == 1);
}

TEST_CASE("a rank that dies or hangs ends the job with one message") {
  const auto [signal, flags, words] = GENERATE(
      table<int, std::string, std::string>({{SIGKILL, "", "died of signal 9"},
                                            {SIGSTOP, "", "has been stopped for 5 s"},
                                            {SIGSTOP, "--timeout 2", "has not answered for 2 s"}}));
  Job job;
  job.start(endless + flags);
  job.wait_for("a/metrics.jsonl");
  const std::vector<pid_t> ranks = job.ranks();
  REQUIRE(ranks.size() == 2);
  kill(ranks[1], signal);
  const Result result = job.finish();
  CHECK(result.status == 1);
  CHECK(result.messages() == 1);
  CHECK_THAT(result.err, Contains(words));
}

TEST_CASE("ranks save at an interrupt, and never outlive the command") {
  const int signal = GENERATE(SIGINT, SIGKILL);
  Job job;
  job.start(endless);
  job.wait_for("a/metrics.jsonl");
  kill(job.pid(), signal);
  const Result result = job.finish();
  if (signal == SIGKILL) return;
  CHECK_THAT(result.err, Contains("with a checkpoint"));
  CHECK(fs::exists(job / fmt::format("a/checkpoints/step-{}", job.metrics("a").size())));
}
