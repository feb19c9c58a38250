#pragma once

#include <exception>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "world/epoch.h"

namespace multiworld {

// The c10d handle for an operation that was over when its call returned.
class DoneWork final : public c10d::Work {
 public:
  // `title` is for the profiler. `error` is null for success. `source` is the sender of a receive.
  DoneWork(int rank, c10d::OpType type, const char* title, std::vector<at::Tensor> outputs,
           std::exception_ptr error, std::optional<int> source = std::nullopt);

  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;

 private:
  const std::vector<at::Tensor> outputs_;
  const std::optional<int> source_;
};

// What an operation on `epoch` fails with now, or null.
std::exception_ptr endingOf(const Epoch& epoch);

}  // namespace multiworld
