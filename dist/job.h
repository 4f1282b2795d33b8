#pragma once

// A job is one command run by several processes, its ranks: starting them, joining them to a mesh,
// and ending them all when one fails.

#include <string>
#include <string_view>
#include <vector>

#include "dist/group.h"

namespace guardbit {

inline constexpr int max_ranks = 1 << 16;

/// Whether `launch`, mpirun or srun started this process as one of several.
bool is_rank();
/// Which of them it is, or 0.
int rank_in_job();

/// Refuses more ranks than are started on one host.
void require_room_for_ranks(int ranks);
/// Whether `launch` can start ranks on the CPU.
bool has_mpi();

/// Runs this program with `arguments` as `ranks` processes on this host, and waits until all are
/// gone. CPU ranks are started by mpirun, and CUDA ranks directly. The first failure of any rank is
/// thrown here, as the kind of exception that it was there. The first request to stop is passed on
/// to the ranks, and a second one ends them.
void launch(const std::vector<std::string>& arguments, int ranks, std::string_view device);

/// This process's place in its job.
struct Worker {
  Mesh mesh;
  Device* device = &cpu();
  /// How many ranks share this host.
  int local_ranks = 1;
};

/// Opens the device and, in a rank, meets the others. With `cuda` or `cuda:N`, a
/// host's ranks take consecutive GPUs. A rank that keeps another waiting for `timeout` seconds
/// ends the job. A lone process loads neither MPI nor NCCL. `exact` is `open_device`'s.
Worker join(MeshShape shape, std::string_view device, double timeout, bool exact = false);

/// After a success: waits for the other ranks, and closes what `join` opened.
void leave();

/// After a failure, in a rank: ends every rank, so that the job prints one message and exits with
/// `status`. Outside a job, it returns at once.
void abandon(int status, const std::string& message);

namespace detail {

// `launch` passes its ranks a folder in this variable. Each writes its process id to `pid-RANK`,
// and the first to fail leaves its status and message in `failure_file`.
inline constexpr const char* job_variable = "GUARDBIT_JOB";
inline constexpr const char* failure_file = "failure";

/// Reads a list such as "2(x3),1": three nodes with two tasks each, then one with one.
int slurm_tasks_on_node(std::string_view list, int node);

}  // namespace detail
}  // namespace guardbit
