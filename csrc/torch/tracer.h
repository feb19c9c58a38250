#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "torch/work.h"

namespace multiworld {

// Reports a backend's NCCL operations to torch's profiler and flight recorder, as ProcessGroupNCCL
// does. Any thread may use it.
class Tracer {
 public:
  Tracer(c10d::Backend& backend, const Epoch& first, std::vector<uint64_t> globalRanks)
      : backend_(backend), firstEpoch_(first.view().epoch), globalRanks_(std::move(globalRanks)) {}

  // Runs `launch` inside a record_param_comms scope, from which the profiler takes a kernel's sizes
  // and group. `first` is the first request of the call.
  void profile(const Epoch& epoch, const CallInfo& call, const Request& first,
               c10::function_ref<void()> launch);

  // Adds `operation` to torch's flight recorder, and retires the entry if the operation succeeds.
  // Does nothing except with torch 2.14, the only release that lets third-party backends record.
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
