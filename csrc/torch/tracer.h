#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "torch/work.h"

namespace multiworld {

// Reports a backend's NCCL operations to torch's profiler and flight recorder, as torch's own NCCL
// backend does. Any thread may use it.
class Tracer {
 public:
  Tracer(c10d::Backend& backend, const Epoch& first, std::vector<uint64_t> globalRanks)
      : backend_(backend), firstEpoch_(first.view().epoch), globalRanks_(std::move(globalRanks)) {}

  // Runs `launch` inside the record from which the profiler takes a kernel's sizes and group.
  // `first` is the first request of the call.
  void profile(const Epoch& epoch, const CallInfo& call, const Request& first,
               c10::function_ref<void()> launch);

  // Enters `operation` in torch's flight recorder, and retires the entry if it succeeds. Torch lets
  // another backend do that only in release 2.14.
  void record(const Epoch& epoch, const CallInfo& call, const Request& first, Operation& operation);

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
