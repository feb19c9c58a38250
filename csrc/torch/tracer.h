#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "world/epoch.h"

namespace multiworld {

// One call of a backend, as torch's tools show it.
struct CallInfo {
  c10d::OpType type;
  const char* title;
  c10::ArrayRef<at::Tensor> inputs;
  c10::ArrayRef<at::Tensor> outputs;
  bool synchronous = false;
};

// Reports a backend's NCCL operations to torch's profiler and flight recorder, as torch's own NCCL
// backend does. Any thread may use it.
class Tracer {
 public:
  Tracer(c10d::Backend& backend, const Epoch& first, std::vector<uint64_t> globalRanks)
      : backend_(backend), firstEpoch_(first.view().epoch), globalRanks_(std::move(globalRanks)) {}

  // Runs `launch` inside the record from which the profiler takes a kernel's sizes and group.
  void profile(const Epoch& epoch, const CallInfo& call, const std::vector<nccl::Entry>& entries,
               c10::function_ref<void()> launch);

  // Enters `task` in the flight recorder, and retires the entry if it succeeds. Torch lets another
  // backend do that only in release 2.14.
  void record(const Epoch& epoch, const CallInfo& call, nccl::Task& task);

 private:
  class Recorder;

  std::vector<uint64_t> ranksOf(const Epoch& epoch) const;

  c10d::Backend& backend_;
  const uint64_t firstEpoch_;
  const std::vector<uint64_t> globalRanks_;

  std::mutex mutex_;  // Guards recorder_.
  std::shared_ptr<Recorder> recorder_;
};

}  // namespace multiworld
