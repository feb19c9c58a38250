#pragma once

// What a test can set and read, and the reports of misuse. virtual_gpu.py explains each name.

#include <atomic>
#include <string>

#include "cuda/signal.h"

namespace virtual_gpu {

// Each name comes with its initial value.
#define VIRTUAL_GPU_KNOBS(X)  \
  X(lag_us, 0)                \
  X(trace, 0)                 \
  X(own_devices, -1)          \
  X(free_locks, 1)            \
  X(synchronize_locks, 0)     \
  X(context_locked, 0)        \
  X(cuda_failed, 0)           \
  X(version, 22809)           \
  X(hold_init, 0)             \
  X(fail_init, 0)             \
  X(hold_enqueue, 0)          \
  X(hold_kernels, 0)          \
  X(ignore_abort, 0)          \
  X(refuse_calls, 0)          \
  X(network_error, 0)         \
  X(feed_garbage, 0)          \
  X(die_slowly, 0)            \
  X(launch_delay_us, 0)       \
  X(call_delay_us, 0)         \
  X(report_order, 0)          \
  X(contexts, 0)              \
  X(streams, 0)               \
  X(high_priority_streams, 0) \
  X(events, 0)                \
  X(torch_kernels, 0)         \
  X(device_waits, 0)          \
  X(blocked_calls, 0)         \
  X(kernels, 0)               \
  X(kernels_ended, 0)         \
  X(most_kernels, 0)          \
  X(groups, 0)                \
  X(communicators, 0)         \
  X(communicators_made, 0)    \
  X(aborts_begun, 0)          \
  X(order_inversions, 0)      \
  X(blocking, 0)              \
  X(min_ctas, 0)              \
  X(max_ctas, 0)              \
  X(cga_cluster_size, 0)

struct Knobs {
#define VIRTUAL_GPU_MEMBER(name, initial) std::atomic<long> name = initial;
  VIRTUAL_GPU_KNOBS(VIRTUAL_GPU_MEMBER)
#undef VIRTUAL_GPU_MEMBER
};

extern Knobs knobs;

// Notified when a test sets a knob, and after every other change that a knob's waiter looks at.
extern Signal changes;

std::atomic<long>& callsOf(const char* function);

// Counts a call of the enclosing function, as "calls.FUNCTION".
#define VIRTUAL_GPU_COUNT_CALL()                       \
  static auto& calls = virtual_gpu::callsOf(__func__); \
  ++calls

void setNetName(const char* name);

// Reports misuse, which makes the run fail unless the process takes the report back.
void complain(const std::string& what);

}  // namespace virtual_gpu
