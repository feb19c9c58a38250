#pragma once

// Helpers that keep background threads from aborting the process when memory runs out.

namespace multiworld {

// Maps an emergency reserve of address space, if there is none yet. Failure is ignored.
void reserveMemory();

// Unmaps the reserve, which leaves room to report that memory has run out.
void releaseReservedMemory();

// Blocks until small allocations succeed. Call it before code that aborts the process on a failed
// allocation: Python, and the C library at a thread's first use of thread-local data.
void awaitMemory();

}  // namespace multiworld
