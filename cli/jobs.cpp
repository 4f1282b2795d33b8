// What the commands that train share: their ranks, their folder, and stopping.

#include <unistd.h>

#include "cli/console.h"
#include "cli/options.h"

namespace guardbit::cli {

std::optional<Worker> join_or_launch(const Options& options, const Settings& s) {
  if (s.mesh().ranks() > 1 && !is_rank()) {
    // So that a download happens once, and keeps no rank waiting.
    if (is_hub_id(s.model) && !fs::exists(s.model) && s.model_commit.empty() && s.adapter.empty()) {
      find_model(s.model);
    }
    launch(options.arguments, s.mesh().ranks(), s.device);
    return {};
  }
  Worker worker = join(s.mesh(), s.device, s.timeout);
  if (!worker.mesh.leads()) keep_quiet();
  return worker;
}

DefaultFolder::DefaultFolder(fs::path& out, const Worker& worker) {
  if (!out.empty()) return;
  if (worker.mesh.leads()) litter_.emplace(std::vector{made_ = new_run_folder()});
  out = worker.mesh.world.gather_text(made_)[0];
}

DefaultFolder::~DefaultFolder() { rmdir(made_.c_str()); }

// A rank may hear one request from both its launcher and a scheduler. The launcher ends the job at
// a second one.
void Stopping::listen() {
  using enum StopRequests::Repeat;
  if (!requests_) requests_.emplace(is_rank() ? is_counted : ends_the_process);
}

}  // namespace guardbit::cli
