#include "tests/dist/ranks.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "dist/job.h"
#include "engine/parallel.h"

namespace guardbit::testing {

const Group& hosts() {
  static const Group group = [] {
    const Worker worker = join({world_size, 1}, "cpu", 300);
    set_thread_count(1);
    std::atexit(leave);
    return worker.mesh.world;
  }();
  return group;
}

const Mesh& mesh(int fsdp, int tp) {
  static std::map<std::pair<int, int>, Mesh> made;
  const auto [found, fresh] = made.try_emplace({fsdp, tp});
  if (const int ranks = fsdp * tp; fresh && ranks > 1) {
    const int first = world().rank() / ranks * ranks;
    const int count = std::min(ranks, world_size - first);
    found->second = Mesh(world().subgroup(first, 1, count), std::min(tp, count));
  }
  return found->second;
}

}  // namespace guardbit::testing
