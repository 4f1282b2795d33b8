#pragma once

// Every call that only Linux has. The rest of the engine needs no more than POSIX.

#include <cstdint>
#include <string>

namespace guardbit::detail {

std::string program_path();
/// The file that holds this code: the program, or a shared library such as Python's extension.
std::string own_path();
/// Empty if the system does not say, as for most Arm CPUs.
std::string cpu_name();
/// Those that this process may run on.
int usable_cores();
int64_t l2_cache_bytes();

/// The least of the machine's memory, the container's limit and the process's.
int64_t host_memory_limit();
int64_t peak_resident_bytes();
/// Has `peak_resident_bytes` measure afresh from here. False if the system does not allow that.
bool forget_peak_resident_bytes();

/// Addresses that count as memory only once they are touched, or null. `munmap` frees them.
void* reserve_pages(int64_t bytes);
/// Gives the whole pages inside this range back to the system. They stay reserved.
void drop_pages(char* start, int64_t bytes);

/// Has the system send this process `signal` when its parent ends.
void signal_when_orphaned(int signal);
bool is_process_stopped(int pid);
/// How long a process's threads have been ready to run and had no core, all added up.
double seconds_waited_for_cores(int pid);

}  // namespace guardbit::detail
