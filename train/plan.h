#pragma once

#include <string>
#include <vector>

#include "train/workload.h"

namespace guardbit {

/// The bytes that one rank holds at its peak.
struct MemoryPlan {
  double frozen = 0, weights = 0, working_copies = 0, gradients = 0, moments = 0;
  /// What backward needs of forward, and what the largest op needs while it runs.
  double activations = 0, temporaries = 0;
  /// Under FSDP: the weights in use and those prefetched, and gradients on their way to an owner.
  double collectives = 0;
  /// The program itself, the tokenizer and the libraries' workspaces.
  double overhead = 0;

  double total() const {
    return frozen + weights + working_copies + gradients + moments + activations + temporaries +
           collectives + overhead;
  }
};

/// Parameters that are stored alike.
struct ParameterGroup {
  /// "frozen, int8" or "trained, fp32 with a bf16 working copy".
  std::string description;
  int64_t tensors = 0, count = 0;
};

struct Plan {
  std::vector<ParameterGroup> groups;
  MemoryPlan memory;
  /// The bytes that one rank receives in a step, along each axis of the mesh.
  double fsdp_traffic = 0, tp_traffic = 0;
  /// What is risky about the recipe, and what is merely worth knowing.
  std::vector<std::string> warnings;
};

/// What a run will hold and risk, from shapes alone. `batch` and `micro_batch` are set.
/// Refuses a recipe that cannot apply to the model.
Plan make_plan(const Workload& workload, const Recipe& recipe, const Settings& settings,
               Purpose purpose = Purpose::training);

/// After `make_plan`: the mesh with the fewest ranks on which each needs at most `limit` bytes, and
/// among those the smallest `tp`. Nothing if there is none.
std::optional<MeshShape> smallest_mesh(const Workload& workload, const Recipe& recipe,
                                       Settings settings, double limit);

/// Refuses a run that the device cannot hold, and names the flags that would shrink it most. The
/// `local_ranks` of a host share its memory.
void require_fit(const Plan& plan, const Settings& settings, const Device& device,
                 int local_ranks = 1);

}  // namespace guardbit
