// What the commands that train share: their ranks, their folder, and stopping.

#include <unistd.h>

#include "cli/console.h"
#include "cli/options.h"
#include "dist/threads.h"
#include "engine/text.h"

namespace guardbit::cli {
namespace {

// Where the ranks are threads, this one's mesh.
thread_local const Mesh* own_mesh = nullptr;

// Each thread starts from the command line, as a process would.
void run_on_threads(const std::vector<std::string>& arguments, MeshShape shape) {
  const Command& command = find_command(arguments[0]);
  std::vector<const char*> words(arguments.size());
  std::ranges::transform(arguments, words.begin(), &std::string::c_str);
  const std::optional<Options> options = parse_flags(command, int(words.size()), words.data());
  say("The ranks are threads of one process, since MPI is not installed.");
  on_ranks(shape, [&](const Mesh& mesh) {
    own_mesh = &mesh;
    if (!mesh.leads()) keep_quiet();
    Options own = *options;
    run(command, own);
  });
}

}  // namespace

std::optional<Worker> join_or_launch(const Options& options, const Settings& s) {
  if (own_mesh != nullptr) return Worker{*own_mesh, &cpu(), s.mesh().ranks()};
  if (s.mesh().ranks() > 1 && !is_rank() && host() == nullptr) {
    // So that a download happens once, and keeps no rank waiting.
    if (is_hub_id(s.model) && !fs::exists(s.model) && s.model_commit.empty() && s.adapter.empty()) {
      find_model(s.model);
    }
    require_room_for_ranks(s.mesh().ranks());
    if (s.device == "cpu" && !has_mpi()) {
      run_on_threads(options.arguments, s.mesh());
    } else {
      launch(options.arguments, s.mesh().ranks(), s.device);
    }
    return {};
  }
  Worker worker = join(s.mesh(), s.device, s.timeout, s.exact);
  if (!worker.mesh.leads()) keep_quiet();
  return worker;
}

bool gives_result(const Worker& worker) { return worker.mesh.leads() || host() != nullptr; }

std::string how_to_resume(const Options& options, std::string_view command) {
  if (host() != nullptr)
    return fmt::format("the same call, with resume=True and out=\"{}\"", options.out.string());
  return fmt::format("guardbit {} --resume --out {}", command, shell_word(options.out));
}

DefaultFolder::DefaultFolder(fs::path& out, const Worker& worker) {
  if (!out.empty()) return;
  worker.mesh.world.together([&] {
    if (worker.mesh.leads()) made_ = new_run_folder();
  });
  if (worker.mesh.leads() && host() == nullptr) litter_.emplace(std::vector{made_});
  out = worker.mesh.world.gather_text(made_)[0];
}

DefaultFolder::~DefaultFolder() { rmdir(made_.c_str()); }

// A rank may hear one request from both its launcher and a scheduler. The launcher ends the job at
// a second one.
void Stopping::listen() {
  using enum StopRequests::Repeat;
  // A process has one handler for each signal. The ranks agree after each step on whether to stop.
  if (own_mesh != nullptr && !own_mesh->leads()) return;
  if (!requests_ && host() == nullptr) requests_.emplace(is_rank() ? is_counted : ends_the_process);
}

bool Stopping::is_asked() const {
  return host() != nullptr ? host()->should_stop() : requests_ && requests_->count() > 0;
}

}  // namespace guardbit::cli
