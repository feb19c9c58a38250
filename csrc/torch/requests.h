#pragma once

// Builds engine requests from c10d's arguments. Nothing here communicates, so bad arguments throw
// std::invalid_argument or TypeError before any peer is affected.

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "collectives/algorithms.h"
#include "engine/request.h"
#include "torch/staging.h"

namespace multiworld {

// A request for an engine, and the tensors behind its buffers.
struct StagedRequest {
  Collective& collective() { return std::get<Collective>(request); }
  collectives::Call& call() { return collective().call; }

  Request request;
  Staging staging{};
};

Reduction reductionOf(c10d::ReduceOp::RedOpType op);

// These are averaged in a copy of int64, where their sum cannot overflow.
bool averagesNarrowIntegers(DType dtype, Reduction reduction);

// Returns `rank`, or throws if it is outside [0, size). `role` names the rank in the error message.
int checkedRank(int64_t rank, int size, const char* role);

class RequestBuilder {
 public:
  using Tensors = c10::ArrayRef<at::Tensor>;

  explicit RequestBuilder(collectives::Team team, Route route = Route::kHost)
      : team_(team), route_(route) {}

  // A receive without a peer takes a message from any source.
  StagedRequest transfer(bool outgoing, const at::Tensor& tensor, std::optional<int> peer,
                         int tag) const;

  static StagedRequest barrier() { return {Collective{{collectives::Kind::kBarrier}}}; }
  StagedRequest broadcast(const at::Tensor& tensor, int64_t root) const;
  StagedRequest allReduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  StagedRequest reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int64_t root) const;

  // An all_reduce that contributes `tensor` and discards the result.
  StagedRequest allReduceDiscarded(const at::Tensor& tensor, const c10d::ReduceOp& op) const;

  // Gloo's variants with several tensors per rank. Every output tensor or list gets the result.
  StagedRequest broadcastToMany(Tensors tensors, const at::Tensor& sent, int64_t root) const;
  StagedRequest allReduceMany(Tensors tensors, const c10d::ReduceOp& op) const;
  StagedRequest allGatherMany(const std::vector<std::vector<at::Tensor>>& outputs,
                              Tensors inputs) const;

  // The tensor lists of gather and scatter are used only on the root.
  StagedRequest gather(Tensors outputs, const at::Tensor& input, int64_t root) const;
  StagedRequest scatter(const at::Tensor& output, Tensors inputs, int64_t root) const;

  // These take a list with one tensor per rank. The Flat variants take one tensor with all blocks.
  StagedRequest allGather(Tensors outputs, const at::Tensor& input) const;
  StagedRequest allGatherFlat(const at::Tensor& output, const at::Tensor& input) const;
  StagedRequest reduceScatter(const at::Tensor& output, Tensors inputs,
                              const c10d::ReduceOp& op) const;
  StagedRequest reduceScatterFlat(const at::Tensor& output, const at::Tensor& input,
                                  const c10d::ReduceOp& op) const;
  StagedRequest allToAll(Tensors outputs, Tensors inputs) const;
  StagedRequest allToAllFlat(const at::Tensor& output, const at::Tensor& input,
                             c10::IntArrayRef outputSplits, c10::IntArrayRef inputSplits) const;

 private:
  using StageMethod = Bytes (Staging::*)(const at::Tensor&);

  StagedRequest begin(collectives::Kind kind, DType dtype) const {
    return {Collective{{kind, dtype}}, Staging(route_)};
  }
  StagedRequest reducing(collectives::Kind kind, const at::Tensor& tensor,
                         const c10d::ReduceOp& op) const;
  void scale(StagedRequest& request, const at::Tensor& tensor, const at::Tensor& factor) const;
  bool isWorthJoining(Tensors blocks, const at::Tensor& own) const;
  std::vector<Bytes> stageEach(StagedRequest& request, StageMethod stage, Tensors tensors) const;
  std::vector<Bytes> cut(Bytes data, const at::Tensor& tensor, c10::IntArrayRef rows) const;
  StagedRequest finished(StagedRequest request) const;

  collectives::Team team_;
  Route route_;
};

}  // namespace multiworld
