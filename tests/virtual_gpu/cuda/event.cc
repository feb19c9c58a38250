#include <chrono>
#include <deque>

#include "cuda/capture.h"
#include "cuda/knobs.h"
#include "cuda/stream.h"

namespace virtual_gpu {
namespace {

using Time = std::chrono::steady_clock::time_point;

constexpr unsigned kDisableTiming = 2;

struct Event {
  const int device;
  const bool timed;
  bool destroyed = false;

  // These describe the last record.
  Mark mark{};
  std::shared_ptr<Time> time{};
  std::shared_ptr<Capture> capture{};
  Clock captured{};
};

// Events are freed late, so that a use soon after destruction is a report and not a crash.
constexpr size_t kKeptEvents = 4096;
auto& destroyedEvents = *new std::deque<std::unique_ptr<Event>>;

Error enterWith(const Event* event, const char* call) {
  if (event == nullptr) return kInvalidHandle;
  VIRTUAL_GPU_TRY(enter(event->device, call));
  if (!event->destroyed) return kOk;
  complain(std::string(call) + " on a destroyed event");
  return kInvalidHandle;
}

Error checkHostMayLook(const Event& event) {
  if (event.capture) return invalidate(*event.capture, kCapturedEvent);
  VIRTUAL_GPU_TRY(checkUnsafeCall());
  return stickyError();
}

}  // namespace

extern "C" {

Error cudaPeekAtLastError();

Error cudaEventCreateWithFlags(Event** event, unsigned flags) {
  VIRTUAL_GPU_COUNT_CALL();
  VIRTUAL_GPU_TRY(enter(currentDevice(), "cudaEventCreate"));
  *event = new Event{currentDevice(), (flags & kDisableTiming) == 0};
  ++knobs.events;
  return kOk;
}

Error cudaEventCreate(Event** event) {
  return cudaEventCreateWithFlags(event, 0);
}

Error cudaEventDestroy(Event* event) {
  VIRTUAL_GPU_TRY(enter(currentDevice(), __func__));
  VIRTUAL_GPU_TRY(enterWith(event, __func__));
  const Lock lock(state);
  event->destroyed = true;
  destroyedEvents.emplace_back(event);
  if (destroyedEvents.size() > kKeptEvents) destroyedEvents.pop_front();
  --knobs.events;
  return kOk;
}

Error cudaEventRecord(Event* event, void* handle) {
  VIRTUAL_GPU_COUNT_CALL();
  Stream& stream = *streamOf(handle, currentDevice());
  VIRTUAL_GPU_TRY(enter(stream, __func__));
  VIRTUAL_GPU_TRY(enterWith(event, __func__));
  if (event->device != stream.device) {
    complain("wrong device: an event of " + nameOf(event->device) + " was recorded on " +
             nameOf(stream));
    return fail(kInvalidHandle);
  }
  const Lock lock(state);
  event->capture = stream.capture;
  event->captured = stream.captured;
  if (stream.capture) return fail(stream.capture->invalid ? kCaptureInvalidated : kOk);
  if (event->timed) {
    event->time = std::make_shared<Time>();
    const auto note = [time = event->time] { *time = std::chrono::steady_clock::now(); };
    submit(stream, std::make_shared<Work>(Work{__func__, note}));
  }
  event->mark = endOf(stream);
  return kOk;
}

Error cudaEventRecordWithFlags(Event* event, void* handle, unsigned flags) {
  return flags == 0 ? cudaEventRecord(event, handle) : unsupported("an external event");
}

Error cudaStreamWaitEvent(void* handle, Event* event, unsigned flags) {
  VIRTUAL_GPU_COUNT_CALL();
  if (flags != 0) return unsupported("an external event");
  Stream& stream = *streamOf(handle, currentDevice());
  VIRTUAL_GPU_TRY(enter(stream, __func__));
  VIRTUAL_GPU_TRY(enterWith(event, __func__));
  const Lock lock(state);
  if (event->capture) return fail(joinCapture(stream, event->capture, event->captured));
  if (stream.capture && event->mark.stream != nullptr) {
    return fail(invalidate(*stream.capture, kCaptureIsolation));
  }
  orderAfter(stream, event->mark);
  return kOk;
}

Error cudaEventQuery(Event* event) {
  VIRTUAL_GPU_COUNT_CALL();
  if (cudaPeekAtLastError() == kNotReady) complain("cudaErrorNotReady was left for torch to find");
  VIRTUAL_GPU_TRY(enterWith(event, __func__));
  Lock lock(state);
  VIRTUAL_GPU_TRY(checkHostMayLook(*event));
  if (!isComplete(event->mark)) return fail(kNotReady);
  awaitOnHost(lock, event->mark);
  return kOk;
}

Error cudaEventSynchronize(Event* event) {
  VIRTUAL_GPU_COUNT_CALL();
  VIRTUAL_GPU_TRY(enterWith(event, __func__));
  Lock lock(state);
  VIRTUAL_GPU_TRY(checkHostMayLook(*event));
  awaitOnHost(lock, Mark(event->mark));
  return fail(stickyError());
}

Error cudaEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  VIRTUAL_GPU_TRY(enterWith(start, __func__));
  VIRTUAL_GPU_TRY(enterWith(end, __func__));
  const Lock lock(state);
  for (const Event* const event : {start, end}) {
    if (event->capture) return fail(invalidate(*event->capture, kCapturedEvent));
    if (!event->time) return fail(kInvalidHandle);
    if (!isComplete(event->mark)) return fail(kNotReady);
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return kOk;
}

}  // extern "C"

}  // namespace virtual_gpu
