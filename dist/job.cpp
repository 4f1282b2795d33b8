#include "dist/job.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstring>
#include <fstream>
#include <map>
#include <optional>
#include <thread>

#include "engine/error.h"
#include "engine/parallel.h"
#include "engine/system.h"
#include "engine/text.h"
#include "io/files.h"
#include "ops/kernels/plugins.h"

namespace guardbit {
namespace {

using detail::Transport;
using Seconds = std::chrono::duration<double>;

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  int value = 0;
  if (text == nullptr || std::from_chars(text, text + std::strlen(text), value).ec != std::errc()) {
    return {};
  }
  return value;
}

struct Place {
  int rank = 0, size = 1, local_rank = 0, local_size = 1;
};

// `srun --pty bash` gives its first task a terminal, and a command typed there runs only once. The
// tasks of an srun typed there inherit the variable, but have no terminal.
bool is_typed_in_slurm_shell() {
  if (!number_in("SLURM_PTY_PORT") || number_in("SLURM_PROCID") != 0) return false;
  if (number_in("SLURM_TASK_PID") == getpid()) return false;
  const bool can_use_mpi = number_in("PMIX_RANK") || number_in("PMI_RANK");
  return !can_use_mpi || std::ifstream("/dev/tty").is_open();
}

Place read_place() {
  constexpr const char* launchers[][4] = {
      {"GUARDBIT_RANK", "GUARDBIT_RANKS", "GUARDBIT_RANK", "GUARDBIT_RANKS"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
       "OMPI_COMM_WORLD_LOCAL_SIZE"},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"}};
  for (const auto& names : launchers) {
    const auto rank = number_in(names[0]), size = number_in(names[1]);
    const auto local_rank = number_in(names[2]);
    if (rank && size && local_rank) {
      return {*rank, *size, *local_rank, number_in(names[3]).value_or(1)};
    }
  }
  // Slurm sets SLURM_NTASKS in a batch script too, and SLURM_STEP_NUM_TASKS only under srun.
  const auto rank = number_in("SLURM_PROCID"), size = number_in("SLURM_STEP_NUM_TASKS");
  const auto local_rank = number_in("SLURM_LOCALID");
  if (!rank || !size || !local_rank || is_typed_in_slurm_shell()) return {};
  const char* tasks = std::getenv("SLURM_STEP_TASKS_PER_NODE");
  const int node = number_in("SLURM_NODEID").value_or(0);
  return {*rank, *size, *local_rank,
          detail::slurm_tasks_on_node(tasks != nullptr ? tasks : "", node)};
}

std::optional<fs::path> job_folder() {
  const char* folder = std::getenv(detail::job_variable);
  return folder != nullptr ? std::optional<fs::path>(folder) : std::nullopt;
}

// In the order of opening. They are never destroyed, since `abandon` may come at any moment.
std::vector<std::shared_ptr<Transport>>& transports() {
  static auto& forever = *new std::vector<std::shared_ptr<Transport>>;
  return forever;
}

template <class Open>
Open* load(std::string_view name) {
  return reinterpret_cast<Open*>(detail::load_plugin(name));
}

Group open_mpi(const Place& place, double timeout) {
  // `launch` sets this for mpirun alone. A rank of Open MPI 5 cannot start without epoll.
  if (job_folder()) unsetenv("EVENT_NOEPOLL");
  const auto& mpi = transports().emplace_back(load<detail::OpenMpi>("mpi")(timeout));
  if (mpi->size() != place.size) {
    refuse(
        "{} ranks were started, but MPI joined {} of them. Use the mpirun of the MPI that this "
        "program was built with, or srun --mpi=pmix.",
        place.size, mpi->size());
  }
  return {mpi, cpu()};
}

void share_by_file(const fs::path& path, int rank, double timeout, std::span<char> bytes) {
  if (rank == 0) return write_file(path, {bytes.data(), bytes.size()});
  constexpr Seconds pause{0.005};
  for (Seconds waited{}; !fs::exists(path); waited += pause) {
    if (waited.count() > timeout) fail("rank 0 has not started after {} s.", timeout);
    std::this_thread::sleep_for(pause);
  }
  InputFile(path).read(0, bytes.data(), bytes.size());
}

void share_by_mpi(const Group& hosts, std::span<char> bytes) {
  const std::vector<double> all = hosts.gather({bytes.begin(), bytes.end()});
  std::transform(all.begin(), all.begin() + std::ssize(bytes), bytes.begin(),
                 [](double byte) { return char(byte); });
}

Worker join_gpus(const Place& place, int tp, std::string_view name, double timeout, bool exact) {
  int gpu = gpu_index(name);
  if (number_in("GUARDBIT_SHARE_GPU").value_or(0) == 0) {
    gpu += place.local_rank;
  } else {
    // NCCL refuses two ranks on one GPU, unless it takes them for two hosts on a network.
    setenv("NCCL_HOSTID", fmt::format("guardbit-{}", place.rank).c_str(), 1);
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
  }
  Device& device = open_device(fmt::format("cuda:{}", gpu), exact);
  const auto share = [&](std::span<char> id) {
    if (const auto folder = job_folder()) {
      share_by_file(*folder / "nccl-id", place.rank, timeout, id);
    } else if (place.size > 1) {
      share_by_mpi(open_mpi(place, timeout), id);
    }
  };
  std::shared_ptr<Transport> nccl(
      load<detail::OpenNccl>("nccl")({place.rank, place.size, gpu, &device, timeout, share,
                                      [](const std::string& message) { abandon(1, message); }}));
  transports().push_back(nccl);
  return {Mesh({nccl, device}, tp), &device, place.local_size};
}

// Another launcher may have bound this rank to cores of its own already.
void share_cores(const Place& place) {
  if (std::getenv("OMP_NUM_THREADS") != nullptr) return;
  const int cores = job_folder() ? thread_count() : int(std::thread::hardware_concurrency());
  set_thread_count(std::clamp(cores / place.local_size, 1, thread_count()));
}

// A link fails if its name is taken, so the first report wins, and appears whole.
void report(const fs::path& folder, int rank, int status, const std::string& message) {
  const fs::path draft = folder / fmt::format("failure-{}", rank);
  std::ofstream(draft) << status << message;
  std::error_code ignored;
  fs::create_hard_link(draft, folder / detail::failure_file, ignored);
}

}  // namespace

int detail::slurm_tasks_on_node(std::string_view list, int node) {
  for (const std::string_view entry : split(list, ',')) {
    int tasks = 1, nodes = 1;
    std::from_chars(entry.begin(), entry.end(), tasks);
    if (const size_t x = entry.find('x'); x != entry.npos)
      std::from_chars(entry.begin() + x + 1, entry.end(), nodes);
    if (node < nodes) return std::max(1, tasks);
    node -= nodes;
  }
  return 1;
}

bool is_rank() {
  // GUARDBIT_RANKS=1 sends even a lone process through its transport, to check that.
  return job_folder() || number_in("GUARDBIT_RANKS") || read_place().size > 1;
}

int rank_in_job() { return read_place().rank; }

Worker join(MeshShape shape, std::string_view device, double timeout, bool exact) {
  const Place place = read_place();
  if (const auto folder = job_folder()) {
    detail::signal_when_orphaned(SIGKILL);
    std::ofstream(*folder / fmt::format("pid-{}", place.rank)) << getpid() << '\n';
  }
  if (place.size == 1 && shape.ranks() > 1) {
    refuse(
        "--fsdp {} --tp {} takes {} ranks, and this is one process. Start it with mpirun -n {}.{}",
        shape.fsdp, shape.tp, shape.ranks(), shape.ranks(),
        has_mpi() ? "" : " `sudo apt install openmpi-bin` adds that.");
  }
  if (place.size != shape.ranks()) {
    refuse("{} ranks were started, but --fsdp {} --tp {} makes {}. Make the two agree.", place.size,
           shape.fsdp, shape.tp, shape.ranks());
  }
  if (!is_rank()) return {Mesh(), &open_device(device, exact)};
  share_cores(place);
  // NCCL's buffers are large, so a process that runs many jobs alike opens them once.
  static auto& joined = *new std::map<std::tuple<int, std::string, double, bool>, Worker>;
  const std::tuple key(shape.tp, std::string(device), timeout, exact);
  if (transports().empty()) joined.clear();
  if (const auto found = joined.find(key); found != joined.end()) return found->second;
  return joined[key] = device != "cpu" ? join_gpus(place, shape.tp, device, timeout, exact)
                                       : Worker{Mesh(open_mpi(place, timeout), shape.tp), &cpu(),
                                                place.local_size};
}

void leave() {
  for (auto& all = transports(); !all.empty(); all.pop_back()) all.back()->finish();
}

void abandon(int status, const std::string& message) {
  if (!is_rank()) return;
  const Place place = read_place();
  const auto folder = job_folder();
  // Bad input is the same on every rank, but a fault of the machine has a place.
  const bool needs_place = status == 1 && place.rank > 0 && !message.starts_with("on rank ");
  const std::string text =
      needs_place ? fmt::format("on rank {}: {}", place.rank, message) : message;
  if (folder) {
    report(*folder, place.rank, status, text);
  } else {
    // If all have failed alike, the first speaks, and the launcher ends the rest before they do.
    if (place.rank > 0) std::this_thread::sleep_for(Seconds(3 + 3.0 * place.rank / place.size));
    std::fputs(fmt::format("guardbit: {}\n", text).c_str(), stderr);
  }
  std::fflush(nullptr);
  for (auto i = transports().rbegin(); i != transports().rend(); ++i) (*i)->abort(status);
  std::_Exit(status);
}

}  // namespace guardbit
