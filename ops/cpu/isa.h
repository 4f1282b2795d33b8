#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace guardbit {

/// The instruction sets that this build can use on this CPU, best first; the last is "scalar".
/// All give bitwise identical results.
std::vector<std::string> cpu_isas();

/// Caps the instruction set for the whole process, as GUARDBIT_ISA does at its start.
void set_cpu_isa(std::string_view name);

/// Keeps every thread busy for a few milliseconds with nothing but fp32 FMAs, in the instruction
/// set in use, and returns the count of operations. Timing it gives the CPU's peak.
double run_fmas();

}  // namespace guardbit
