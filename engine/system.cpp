#include "engine/system.h"

#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "engine/parallel.h"
#include "engine/text.h"

namespace guardbit::detail {
namespace {

// From a file with a "key: value" on each line.
std::string value_in(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return std::string(trim(line.substr(line.find(':') + 1)));
  }
  return {};
}

}  // namespace

std::string program_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::string own_path() {
  Dl_info info;
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_path), &info, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  // The program itself has no name there.
  return object != nullptr && *object->l_name != '\0' ? object->l_name : program_path();
}

std::string cpu_name() { return value_in("/proc/cpuinfo", "model name"); }

int usable_cores() {
  cpu_set_t allowed;
  const bool fits = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return fits ? CPU_COUNT(&allowed) : int(std::thread::hardware_concurrency());
}

int64_t l2_cache_bytes() {
  static const int64_t bytes = std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 256 << 10);
  return bytes;
}

int64_t host_memory_limit() {
  int64_t limit = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t bytes = 0; std::ifstream(path) >> bytes) limit = std::min(limit, bytes);
  }
  rlimit address_space{};
  getrlimit(RLIMIT_AS, &address_space);
  return int64_t(std::min<rlim_t>(limit, address_space.rlim_cur));
}

// getrusage would report the peak of the process that started this one, if that was larger.
int64_t peak_resident_bytes() {
  return 1024 * std::strtoll(value_in("/proc/self/status", "VmHWM").c_str(), nullptr, 10);
}

bool forget_peak_resident_bytes() {
  malloc_trim(0);
  return bool(std::ofstream("/proc/self/clear_refs") << "5" << std::flush);
}

void* reserve_pages(int64_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

void drop_pages(char* start, int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t skipped = round_up(intptr_t(start), page) - intptr_t(start);
  if (bytes > skipped) madvise(start + skipped, (bytes - skipped) / page * page, MADV_DONTNEED);
}

void signal_when_orphaned(int signal) { prctl(PR_SET_PDEATHSIG, signal); }

bool is_process_stopped(int pid) {
  return value_in("/proc/" + std::to_string(pid) + "/status", "State").starts_with('T');
}

double seconds_waited_for_cores(int pid) {
  double nanoseconds = 0;
  std::error_code ended;
  for (const auto& thread :
       std::filesystem::directory_iterator("/proc/" + std::to_string(pid) + "/task", ended)) {
    if (double ran = 0, waited = 0; std::ifstream(thread.path() / "schedstat") >> ran >> waited)
      nanoseconds += waited;
  }
  return nanoseconds / 1e9;
}

}  // namespace guardbit::detail
