#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "cuda/work.h"

namespace virtual_gpu {

struct Capture;

// Guards every stream, event, capture and allocation. No work runs under it.
extern std::mutex state;
using Lock = std::unique_lock<std::mutex>;

// Runs its work in order on a thread of its own, which starts with the first work. A stream is
// never freed, so that a use after its destruction is a report and not a crash.
struct Stream {
  const int device;
  const int priority;
  const int number;  // Zero for a default stream.
  bool destroyed = false;
  bool hasThread = false;

  uint64_t launched = 0;
  uint64_t completed = 0;
  uint64_t observed = 0;  // The host has learnt, by a wait or a query, that this much is complete.
  Clock clock{};

  std::list<std::shared_ptr<const Work>> queue{};
  std::condition_variable hasWork{};
  std::condition_variable advanced{};
  uint64_t firstAwaited = UINT64_MAX;

  std::shared_ptr<Capture> capture{};
  Clock captured{};  // Like `clock`, but it counts captured work, this stream's own too.
};

std::string nameOf(const Stream& stream);

// Begins a call on a stream. See `enter` in device.h.
Error enter(const Stream& stream, const char* call);

// Waits until the stream is empty, as cudaStreamSynchronize does.
Error synchronize(Stream& stream);

void awaitStreamsOf(int device);

uint64_t positionIn(const Clock& clock, const Stream* stream);
void advance(Clock& clock, Stream* stream, uint64_t position);

// The caller of these holds `state`.
Mark endOf(Stream& stream);
bool isComplete(const Mark& mark);
void submit(Stream& stream, std::shared_ptr<const Work> work);
void orderAfter(Stream& stream, const Mark& mark);
void awaitOnHost(Lock& lock, const Mark& mark);

}  // namespace virtual_gpu
