#pragma once

// What keeps our threads from ending a process that has run out of memory.

namespace multiworld {

// Sets aside some address space, unless that is done already. Failure is ignored.
void reserveMemory();

// Frees it, so that there is room to report the shortage.
void releaseReservedMemory();

// Returns once small allocations succeed. It goes before code that would abort the process if one
// failed: the C library's, for a thread's first use of thread-local data, and Python's.
void awaitMemory();

}  // namespace multiworld
