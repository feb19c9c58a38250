// What a caller asks of an engine, in plain buffers.
#pragma once

#include <array>
#include <optional>
#include <variant>
#include <vector>

#include "base/clock.h"
#include "base/transfer.h"
#include "collectives/call.h"

namespace multiworld {

// A device's stream, such as a cudaStream_t.
using StreamHandle = void*;

// The factor of a PREMUL_SUM: one element of the call's dtype.
struct Factor {
  void* onDevice = nullptr;  // If null, `value` holds the element.
  std::array<std::byte, 8> value{};
};

struct Collective {
  collectives::Call call;

  // For all_gather and reduce_scatter: the blocks are equal and lie end to end. This must not
  // depend on the caller's addresses, because every rank must choose the same algorithm.
  bool flat = false;

  // Only for a DeviceEngine. For the others the caller scales its input.
  std::optional<Factor> factor{};
};

using Request = std::variant<Collective, Transfer>;

// Copies between the caller's tensors and a request's buffers, where they are different memory. A
// DeviceEngine calls it on any thread, before and after the request's kernel, with that kernel's
// stream.
class Copier {
 public:
  virtual ~Copier() = default;
  virtual void copyIn(size_t request, StreamHandle stream) = 0;
  virtual void copyOut(size_t request, StreamHandle stream) = 0;
};

struct SubmitOptions {
  Duration timeout = kForever;

  // Only on the host: the operation starts at Engine::resume(). A collective keeps its place in the
  // order, so later collectives wait with it.
  bool held = false;

  // The caller is about to wait for the requests. So they may run on its `stream`, or on the host
  // its thread may spin for them briefly.
  bool synchronous = false;

  // The rest is only for a DeviceEngine.
  StreamHandle stream = nullptr;  // The requests run after the work that is now on this stream.
  bool captured = false;          // `stream` is being captured into a CUDA graph.
  bool batched = false;           // The program grouped them, as with batch_isend_irecv.
  bool timed = false;
  std::vector<Extent> extents{};  // The caller's tensors. Operations that share one run in order.
  Copier* copier = nullptr;       // Must stay valid for as long as the buffers.
};

}  // namespace multiworld
