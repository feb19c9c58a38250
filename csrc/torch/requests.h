#pragma once

// From c10d's arguments to the core's Call. Nothing here communicates: bad arguments throw
// std::invalid_argument or TypeError before any peer could notice.

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "collectives/algorithms.h"
#include "nccl/task.h"
#include "torch/staging.h"

namespace multiworld {

struct Request {
  collectives::Call call;
  Staging staging{};

  // As in nccl::Collective.
  bool flat = false;
  std::optional<nccl::Factor> factor{};
};

// Throws unless `rank`, which a message calls `role`, is one of `size`.
int checkedRank(int64_t rank, int size, const char* role);

class RequestBuilder {
 public:
  using Tensors = c10::ArrayRef<at::Tensor>;

  explicit RequestBuilder(collectives::Team team, Route route = Route::kHost)
      : team_(team), route_(route) {}

  static Request barrier() { return {{collectives::Kind::kBarrier}}; }
  Request broadcast(const at::Tensor& tensor, int64_t root) const;
  Request allReduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  Request reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int64_t root) const;

  // Contributes `tensor` and discards the result.
  Request allReduceUnwanted(const at::Tensor& tensor, const c10d::ReduceOp& op) const;

  // Gloo's forms with several tensors per rank. Every tensor, or list of them, gets the result.
  Request broadcastToMany(Tensors tensors, const at::Tensor& sent, int64_t root) const;
  Request allReduceMany(Tensors tensors, const c10d::ReduceOp& op) const;
  Request allGatherMany(const std::vector<std::vector<at::Tensor>>& outputs, Tensors inputs) const;

  // The lists of gather and scatter count only on the root.
  Request gather(Tensors outputs, const at::Tensor& input, int64_t root) const;
  Request scatter(const at::Tensor& output, Tensors inputs, int64_t root) const;

  // Each comes with a list of one tensor per rank, or with one tensor that holds them all.
  Request allGather(Tensors outputs, const at::Tensor& input) const;
  Request allGatherFlat(const at::Tensor& output, const at::Tensor& input) const;
  Request reduceScatter(const at::Tensor& output, Tensors inputs, const c10d::ReduceOp& op) const;
  Request reduceScatterFlat(const at::Tensor& output, const at::Tensor& input,
                            const c10d::ReduceOp& op) const;
  Request allToAll(Tensors outputs, Tensors inputs) const;
  Request allToAllFlat(const at::Tensor& output, const at::Tensor& input,
                       c10::IntArrayRef outputSplits, c10::IntArrayRef inputSplits) const;

 private:
  using Stage = Bytes (Staging::*)(const at::Tensor&);

  Request begin(collectives::Kind kind, DType dtype) const {
    return {{kind, dtype}, Staging(route_)};
  }
  Request reducing(collectives::Kind kind, const at::Tensor& tensor,
                   const c10d::ReduceOp& op) const;
  void scale(Request& request, const at::Tensor& tensor, const at::Tensor& factor) const;
  bool isWorthJoining(Tensors blocks, const at::Tensor& own) const;
  std::vector<Bytes> stageEach(Request& request, Stage stage, Tensors tensors) const;
  std::vector<Bytes> cut(Bytes data, const at::Tensor& tensor, c10::IntArrayRef rows) const;
  Request finished(Request request) const;

  collectives::Team team_;
  Route route_;
};

}  // namespace multiworld
