#pragma once

// These tests run on four real processes at once. One program joins them over MPI, and another over
// the NCCL plugin with a simulated GPU each.

#include "dist/group.h"

namespace guardbit::testing {

inline constexpr int world_size = 4;

const Group& world();
Device& rank_device();

/// The four ranks over MPI, on the CPU.
const Group& hosts();

/// A mesh of at most four ranks. Those left over make more of the same shape, or a smaller one.
const Mesh& mesh(int fsdp, int tp);

}  // namespace guardbit::testing
