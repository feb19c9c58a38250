#include "cuda/stream.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <set>
#include <sstream>
#include <thread>

#include "cuda/capture.h"
#include "cuda/knobs.h"
#include "cuda/memory.h"
#include "cuda/races.h"

namespace virtual_gpu {

std::mutex state;

namespace {

constexpr int kHighestPriority = -5;
constexpr unsigned kNonBlocking = 1;

// The streams that have work of whose end the host has not learnt.
auto& unobserved = *new std::set<Stream*>;

void await(Lock& lock, Stream& stream, uint64_t position) {
  while (stream.completed < position) {
    stream.firstAwaited = std::min(stream.firstAwaited, position);
    stream.advanced.wait(lock);
  }
}

void observe(Stream& stream, uint64_t position) {
  stream.observed = std::max(stream.observed, position);
  if (stream.observed == stream.launched) unobserved.erase(&stream);
}

void trace(const Stream& stream, const Work& work) {
  std::ostringstream line;
  line << "virtual GPU trace " << getpid() << ": " << nameOf(stream) << " #" << stream.launched
       << " " << work.name;
  for (const auto& [data, bytes, writes] : work.accesses) {
    line << (writes ? ", writes " : ", reads ") << data << "+" << bytes;
  }
  for (const auto& [other, position] : stream.clock) {
    line << ", after " << nameOf(*other) << " #" << position;
  }
  std::fprintf(stderr, "%s\n", line.str().c_str());
}

void serve(Stream& stream) {
  pthread_setname_np(pthread_self(), "virtual-gpu");
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGABRT}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // Under this policy a thread that wakes does not preempt the one that launched the work.
  const sched_param parameters{};
  sched_setscheduler(0, SCHED_BATCH, &parameters);

  Lock lock(state);
  for (;;) {
    stream.hasWork.wait(lock, [&] { return !stream.queue.empty() || stream.destroyed; });
    if (stream.queue.empty()) break;
    std::shared_ptr<const Work> work = std::move(stream.queue.front());
    stream.queue.pop_front();
    lock.unlock();
    if (!work->accesses.empty()) {
      std::this_thread::sleep_for(std::chrono::microseconds(knobs.lag_us));
    }
    work->run();
    work.reset();
    lock.lock();
    if (++stream.completed >= stream.firstAwaited) {
      stream.firstAwaited = UINT64_MAX;
      stream.advanced.notify_all();
    }
  }
  stream.hasThread = false;
}

}  // namespace

Stream* streamOf(void* handle, int device) {
  static const auto& defaults = *[] {
    auto* const streams = new std::vector<Stream*>;
    for (int i = 0; i < kMostDevices; ++i) streams->push_back(new Stream{i, 0, 0});
    return streams;
  }();
  // The handles 1 and 2 are cudaStreamLegacy and cudaStreamPerThread.
  return reinterpret_cast<uintptr_t>(handle) <= 2 ? defaults[device] : static_cast<Stream*>(handle);
}

int deviceOf(const Stream* stream) {
  return stream->device;
}

bool isCapturing(const Stream* stream) {
  const Lock lock(state);
  return stream->capture != nullptr;
}

std::string nameOf(const Stream& stream) {
  return (stream.number == 0 ? "the default stream" : "stream " + std::to_string(stream.number)) +
         " of " + nameOf(stream.device);
}

Error enter(const Stream& stream, const char* call) {
  VIRTUAL_GPU_TRY(enter(stream.device, call));
  if (!stream.destroyed) return kOk;
  complain(std::string(call) + " on a destroyed stream");
  return kInvalidHandle;
}

uint64_t positionIn(const Clock& clock, const Stream* stream) {
  const auto entry = std::ranges::find(clock, stream, &Clock::value_type::first);
  return entry == clock.end() ? 0 : entry->second;
}

void advance(Clock& clock, Stream* stream, uint64_t position) {
  const auto entry = std::ranges::find(clock, stream, &Clock::value_type::first);
  if (entry == clock.end()) {
    clock.emplace_back(stream, position);
  } else {
    entry->second = std::max(entry->second, position);
  }
}

Mark endOf(Stream& stream) {
  return {&stream, stream.launched, stream.clock};
}

bool isComplete(const Mark& mark) {
  return mark.stream == nullptr || mark.stream->completed >= mark.position;
}

void submit(Stream& stream, std::shared_ptr<const Work> work) {
  if (work->order) orderAfter(stream, *work->order);
  ++stream.launched;
  unobserved.insert(&stream);
  if (knobs.trace != 0) trace(stream, *work);
  races().add(stream, *work);
  if (work->order) *work->order = endOf(stream);
  if (work->launched) work->launched();
  stream.queue.push_back(std::move(work));
  if (!std::exchange(stream.hasThread, true)) std::thread(serve, std::ref(stream)).detach();
  stream.hasWork.notify_one();
}

void orderAfter(Stream& stream, const Mark& mark) {
  if (mark.stream == nullptr || mark.stream == &stream) return;
  const bool waitsAlready = positionIn(stream.clock, mark.stream) >= mark.position;
  advance(stream.clock, mark.stream, mark.position);
  for (const auto& [other, position] : mark.clock) advance(stream.clock, other, position);
  // All later work follows what the host has observed, so the clock need not hold that.
  std::erase_if(stream.clock, [](const auto& at) { return at.first->observed >= at.second; });
  if (waitsAlready || isComplete(mark)) return;
  const auto wait = [other = mark.stream, position = mark.position] {
    Lock lock(state);
    await(lock, *other, position);
  };
  submit(stream, std::make_shared<Work>(Work{"a wait", wait}));
}

void awaitOnHost(Lock& lock, const Mark& mark) {
  if (mark.stream == nullptr) return;
  await(lock, *mark.stream, mark.position);
  observe(*mark.stream, mark.position);
  for (const auto& [other, position] : mark.clock) observe(*other, position);
}

void awaitStreamsOf(int device) {
  Lock lock(state);
  std::vector<Mark> ends;
  for (Stream* const stream : unobserved) {
    if (stream->device == device) ends.push_back(endOf(*stream));
  }
  ++knobs.device_waits;
  for (const Mark& end : ends) awaitOnHost(lock, end);
  --knobs.device_waits;
}

Error launch(Stream* stream, Work work) {
  VIRTUAL_GPU_TRY(enter(*stream, work.name));
  auto shared = std::make_shared<const Work>(std::move(work));
  const Lock lock(state);
  if (shared->isKernel) VIRTUAL_GPU_TRY(checkAddresses(*stream, *shared));
  if (stream->capture) return fail(addToCapture(*stream, shared));
  submit(*stream, std::move(shared));
  return kOk;
}

Error synchronize(Stream& stream) {
  Lock lock(state);
  if (stream.capture) return fail(invalidate(*stream.capture, kCaptureUnsupported));
  VIRTUAL_GPU_TRY(checkUnsafeCall());
  awaitOnHost(lock, endOf(stream));
  return fail(stickyError());
}

extern "C" {

Error cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = kHighestPriority;
  return kOk;
}

Error cudaStreamCreateWithPriority(Stream** stream, unsigned flags, int priority) {
  static std::atomic<int> made = 0;
  VIRTUAL_GPU_TRY(enter(currentDevice(), "cudaStreamCreate"));
  if (flags != kNonBlocking) return unsupported("a stream that waits for the default stream");
  *stream = new Stream{currentDevice(), std::clamp(priority, kHighestPriority, 0), ++made};
  ++knobs.streams;
  knobs.high_priority_streams += priority < 0;
  return kOk;
}

Error cudaStreamCreateWithFlags(Stream** stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

Error cudaStreamGetPriority(void* handle, int* priority) {
  *priority = streamOf(handle, currentDevice())->priority;
  return kOk;
}

Error cudaStreamDestroy(Stream* stream) {
  VIRTUAL_GPU_TRY(enter(*stream, __func__));
  const Lock lock(state);
  stream->destroyed = true;
  stream->hasWork.notify_one();
  --knobs.streams;
  knobs.high_priority_streams -= stream->priority < 0;
  return kOk;
}

Error cudaStreamSynchronize(void* handle) {
  VIRTUAL_GPU_COUNT_CALL();
  Stream& stream = *streamOf(handle, currentDevice());
  VIRTUAL_GPU_TRY(enter(stream, __func__));
  return synchronize(stream);
}

Error cudaStreamQuery(void* handle) {
  Stream& stream = *streamOf(handle, currentDevice());
  VIRTUAL_GPU_TRY(enter(stream, __func__));
  Lock lock(state);
  if (stream.capture) return fail(invalidate(*stream.capture, kCaptureUnsupported));
  VIRTUAL_GPU_TRY(checkUnsafeCall());
  VIRTUAL_GPU_TRY(stickyError());
  if (stream.completed < stream.launched) return fail(kNotReady);
  awaitOnHost(lock, endOf(stream));
  return kOk;
}

Error cudaLaunchHostFunc(void* handle, void (*function)(void*), void* argument) {
  return launch(streamOf(handle, currentDevice()), {__func__, [=] { function(argument); }});
}

// Launches a kernel that runs until virtualGpuResume is called with the result.
std::atomic<bool>* virtualGpuStall(void* handle, int device) {
  auto* const resumed = new std::atomic<bool>(false);
  const auto stall = [resumed] { changes.await([resumed] { return resumed->load(); }); };
  launch(streamOf(handle, device), {"a stall", stall});
  return resumed;
}

void virtualGpuResume(std::atomic<bool>* resumed) {
  *resumed = true;
  changes.notify();
}

}  // extern "C"

}  // namespace virtual_gpu
