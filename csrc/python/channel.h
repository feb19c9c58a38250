#pragma once

// The part of a channel that runs on the host engine. multiworld/_aio/endpoint.py does the waiting,
// keeps threads apart, and adds the transfers over NCCL. Everything here needs the GIL.
//
// A payload starts with a header of a fixed size, so a receiver can always post a receive for it
// without occupying a GPU. A small payload of CPU tensors is all in its header. Otherwise an
// overflow message holds any metadata that the header has no room for, and each tensor then follows
// as one message, without a copy.

#include <deque>

#include "python/payload.h"
#include "torch/process_group.h"

namespace multiworld::python::channel {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The other end of a channel, in one epoch.
struct Peer {
  struct Part {
    int tag;
    at::Tensor tensor;
  };

  // Starts one transfer for each part, or none if it throws.
  std::vector<c10::intrusive_ptr<Work>> start(bool outgoing, c10::ArrayRef<Part> parts) const;

  c10::intrusive_ptr<ProcessGroupMultiWorld> backend;
  std::shared_ptr<Epoch> epoch;
  int rank;
};

// Starts to send a packed payload, except for its CUDA tensors if they go over NCCL. Returns the
// transfers that have not succeeded at once.
std::vector<WorkPtr> send(const Peer& peer, const payload::Snapshot& snapshot, bool overNccl);

// Receives payloads in steps, so that a cancelled call leaves a state from which the next resumes.
class Receiver {
 public:
  explicit Receiver(Peer peer);

  // Returns a transfer to wait for before the next call, or null once take() has the payload.
  // Throws the error of a failed transfer, and raises ValueError for a payload that it cannot
  // accept.
  //
  // `allocateCuda(shape, dtype, over_nccl)` returns a tensor for each that its sender has on a GPU.
  // The caller must fill those that come over NCCL.
  WorkPtr advance(uint64_t maxBytes, py::handle allocateCuda);

  py::object take();

  // Withdraws the receive of a header that has not begun to arrive.
  void withdraw();

  // Forgets a payload that can never be completed.
  void reset();

 private:
  // What the pending transfers are for.
  enum class Step : uint8_t { kNothing, kHeader, kOverflow, kTensors };

  void start(Step step, c10::ArrayRef<Peer::Part> parts);
  void onHeader(uint64_t maxBytes);
  void onMetadata(uint64_t maxBytes, py::handle allocateCuda);

  const Peer peer_;
  const at::Tensor header_;
  Step step_ = Step::kNothing;
  std::deque<c10::intrusive_ptr<Work>> pending_;
  at::Tensor metadata_;
  py::object payload_;
};

}  // namespace multiworld::python::channel
