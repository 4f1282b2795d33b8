#pragma once

// Ranks as threads of one process, for the lessons and for a host that has no MPI.

#include <functional>

#include "dist/group.h"

namespace guardbit {

/// Runs `work` once for each rank of a mesh on the CPU, all at the same time. The ranks share out
/// the caller's thread count. The first failure of any rank is thrown here, once all have ended.
void on_ranks(MeshShape shape, const std::function<void(const Mesh&)>& work);

}  // namespace guardbit
