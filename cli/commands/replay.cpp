// The command replay.

#include "train/replay.h"

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"

namespace guardbit::cli {

int replay_command(Options& o) {
  if (o.out.empty()) refuse("replay needs the folder of a run, as in: guardbit replay runs/1");
  ReplayRequest request{o, o.step};
  const std::optional<Worker> worker = join_or_launch(o, settings_of(request));
  if (!worker) return 0;
  Stopping stopping;
  bool was_stopped = false;
  request.on_step = [&](int64_t step) {
    show_status(fmt::format("step {} matches the record", step));
    was_stopped = stopping.is_asked();
    return !was_stopped;
  };
  stopping.listen();
  const Replay found = replay(request, *worker);
  clear_status();
  if (!gives_result(*worker)) return 0;
  if (o.json || !found.difference) print_result(o.json ? found.json() : found.text() + "\n");
  flush_results();
  if (found.difference) fail("{}", found.text());
  if (was_stopped) fail("stopped after step {}.", found.last_step);
  return 0;
}

}  // namespace guardbit::cli
