#include "device.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <thread>
#include <utility>

namespace imitation {
namespace {

constexpr int kInvalidDevice = 101;
constexpr int kNotReady = 600;
constexpr int kIllegalAddress = 700;
constexpr int kNotWhileCapturing = 900;

// Nothing is freed, so that a use after destruction is a complaint and not a crash.
std::mutex& tables = *new std::mutex;
auto& knobs = *new std::map<std::string, std::atomic<long>>;
std::string& complaints = *new std::string;

thread_local int currentDevice = 0;
thread_local int lastError = 0;
thread_local int captureMode = 0;  // Global, in which any thread's capture forbids a query.

struct Event {
  using Flag = std::shared_ptr<std::atomic<bool>>;

  Flag latest() {
    if (destroyed) complain("an event was used after its destruction");
    const std::lock_guard lock(mutex);
    return fired;
  }

  const int device = useDevice();
  std::atomic<bool> destroyed = false;
  std::mutex mutex;
  Flag fired = std::make_shared<std::atomic<bool>>(true);
};

// As when another thread holds the context's lock while it waits for the running kernels.
void passContextLock() {
  while (knob("context_locked") != 0 && knob("kernels") > 0) {
    knob("blocked_calls") = 1;
    nap();
  }
}

}  // namespace

std::atomic<long>& knob(const std::string& name) {
  const std::lock_guard lock(tables);
  return knobs[name];
}

void complain(const std::string& what) {
  const std::lock_guard lock(tables);
  complaints += what + "\n";
}

int useDevice() {
  knob("contexts") |= 1L << currentDevice;
  return currentDevice;
}

void nap() {
  std::this_thread::sleep_for(std::chrono::microseconds(200));
}

Stream::Stream() {
  ++knob("streams");
  std::thread([this] { run(); }).detach();
}

void Stream::run() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [this] { return !work_.empty() || destroyed_; });
    if (work_.empty()) return;
    const auto work = std::move(work_.front());
    lock.unlock();
    work();
    lock.lock();
    work_.pop_front();
    changed_.notify_all();
  }
}

void Stream::enqueue(std::function<void()> work) {
  const std::lock_guard lock(mutex_);
  work_.push_back(std::move(work));
  changed_.notify_all();
}

void Stream::synchronize() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return work_.empty(); });
}

void Stream::destroy() {
  const std::lock_guard lock(mutex_);
  destroyed_ = true;
  changed_.notify_all();
  --knob("streams");
}

void Stream::check(const char* call) const {
  if (destroyed_) complain(std::string(call) + " on a destroyed stream");
  if (useDevice() != device_) complain(std::string(call) + " with another device current");
}

extern "C" {

long imitationGet(const char* name) {
  return knob(name);
}

void imitationSet(const char* name, long value) {
  knob(name) = value;
}

const char* imitationComplaints() {
  thread_local std::string copy;
  const std::lock_guard lock(tables);
  return (copy = complaints).c_str();
}

const char* cudaGetErrorString(int error) {
  return error == kIllegalAddress ? "an illegal memory access" : "an imitation error";
}

int cudaGetLastError() {
  return std::exchange(lastError, 0);
}

int cudaGetDeviceCount(int* count) {
  *count = kDevices;
  return 0;
}

int cudaGetDevice(int* device) {
  *device = currentDevice;
  return 0;
}

int cudaSetDevice(int device) {
  passContextLock();
  if (device < 0 || device >= kDevices) return lastError = kInvalidDevice;
  currentDevice = device;
  return 0;
}

// These three are for benchmarks/cpp/nccl.cc. Device memory is the host's.
int cudaMalloc(void** data, size_t bytes) {
  *data = std::malloc(bytes);
  return 0;
}

int cudaFree(void* data) {
  std::free(data);
  return 0;
}

int cudaMemcpy(void* to, const void* from, size_t bytes, int /*direction*/) {
  std::memcpy(to, from, bytes);
  return 0;
}

int cudaDeviceGetPCIBusId(char* text, int length, int device) {
  std::snprintf(text, length, "0000:%02x:00.0", device);
  return 0;
}

int cudaThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(captureMode, *mode);
  return 0;
}

int cudaStreamCreateWithFlags(Stream** stream, unsigned flags) {
  if (flags != 1) complain("a stream that waits for the default stream");
  *stream = new Stream;
  return 0;
}

int cudaStreamDestroy(Stream* stream) {
  stream->check("cudaStreamDestroy");
  stream->destroy();
  return 0;
}

int cudaStreamSynchronize(Stream* stream) {
  stream->check("cudaStreamSynchronize");
  stream->synchronize();
  return 0;
}

int cudaStreamIsCapturing(Stream* /*stream*/, int* status) {
  useDevice();
  *status = static_cast<int>(knob("capturing"));
  return 0;
}

int cudaStreamWaitEvent(Stream* stream, Event* event, unsigned /*flags*/) {
  passContextLock();
  const auto wait = [fired = event->latest()] {
    while (!*fired) nap();
  };
  if (stream == nullptr) {
    useDevice();
    wait();
  } else {
    stream->check("cudaStreamWaitEvent");
    stream->enqueue(wait);
  }
  return 0;
}

int cudaEventCreateWithFlags(Event** event, unsigned /*flags*/) {
  ++knob("events");
  *event = new Event;
  return 0;
}

int cudaEventDestroy(Event* event) {
  useDevice();
  if (event->destroyed.exchange(true)) complain("an event was destroyed twice");
  --knob("events");
  return 0;
}

// While "user_busy" is set, the null stream counts as having unfinished work on it.
int cudaEventRecord(Event* event, Stream* stream) {
  passContextLock();
  event->latest();
  if (useDevice() != event->device) complain("cudaEventRecord with another device current");
  const auto fired = std::make_shared<std::atomic<bool>>(false);
  if (stream != nullptr) {
    stream->check("cudaEventRecord");
    stream->enqueue([fired] { *fired = true; });
  } else if (knob("user_busy") == 0) {
    *fired = true;
  } else {
    std::thread([fired] {
      while (knob("user_busy") != 0) nap();
      *fired = true;
    }).detach();
  }
  const std::lock_guard lock(event->mutex);
  event->fired = fired;
  return 0;
}

int cudaEventQuery(Event* event) {
  passContextLock();
  useDevice();
  if (lastError == kNotReady) complain("cudaErrorNotReady was left for torch to find");
  if (knob("capturing") != 0 && captureMode == 0) return lastError = kNotWhileCapturing;
  if (knob("cuda_failed") != 0) return lastError = kIllegalAddress;
  if (*event->latest()) return 0;
  return lastError = kNotReady;
}

}  // extern "C"

}  // namespace imitation
