#pragma once

#include <ATen/core/Tensor.h>

#include "engine/engine.h"
#include "world/epoch.h"

namespace multiworld {

// The engine of transport="fake", for one member of a world of any size that has no real peers.
//
// Every peer is assumed to make the same call with the same tensors. Data that only a peer could
// have, such as a message or the root's list in a scatter, arrives as zeros. An operation is done
// when submit() returns. The arithmetic is torch's, so the buffers may be on any device.
class FakeEngine final : public Engine {
 public:
  // `buffers` gives the dtype and the device of the requests' buffers.
  FakeEngine(const Epoch& epoch, at::TensorOptions buffers) : epoch_(epoch), buffers_(buffers) {}

  OperationPtr submit(std::span<Request> requests, SubmitOptions options) override;
  bool wait(const OperationPtr& /*operation*/, Time /*until*/) override { return true; }
  bool poll(const Operation& /*operation*/) override { return true; }
  void expedite(Operation& /*operation*/) override {}
  std::vector<OperationPtr> pending() override { return {}; }
  void flush(Time /*since*/) override {}
  void onStatusChange() override {}

 private:
  void run(const Collective& collective) const;
  void run(const Transfer& transfer) const;
  void deliver(const at::Tensor& data, const std::vector<Bytes>& blocks, bool flat = false) const;
  at::Tensor viewOf(Bytes buffer) const;

  const Epoch& epoch_;
  const at::TensorOptions buffers_;
};

}  // namespace multiworld
