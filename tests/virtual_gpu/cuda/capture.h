#pragma once

#include <thread>

#include "cuda/races.h"
#include "cuda/stream.h"

namespace virtual_gpu {

// The values are those of cudaStreamCaptureMode.
enum class CaptureMode : int { kGlobal, kThreadLocal, kRelaxed };

// Its work lies in the order of capture, which respects every dependency.
struct Graph {
  std::vector<std::shared_ptr<const Work>> nodes;
  std::vector<std::shared_ptr<void>> userObjects;
};

struct Capture {
  const unsigned long long id;
  const CaptureMode mode;
  const std::thread::id thread;
  std::vector<Stream*> streams;  // The one that began the capture is first.
  Graph* graph;                  // Null once the capture has ended.
  bool invalid = false;
  RaceDetector races{true};
  std::map<const Mark*, Clock> orders{};  // What each `Work::order` is within this capture.
};

// Refuses to wait for a device while one of its streams is capturing.
Error refuseIfCapturing(int device);

// The caller of the rest holds `state`.

// Makes the capture fail, and returns `error`.
Error invalidate(Capture& capture, Error error);

// For calls such as cudaMalloc and cudaEventQuery, which the capture modes may forbid.
Error checkUnsafeCall();

Error addToCapture(Stream& stream, const std::shared_ptr<const Work>& work);

// Makes `stream` wait for an event that was recorded in `capture`.
Error joinCapture(Stream& stream, const std::shared_ptr<Capture>& capture, const Clock& captured);

}  // namespace virtual_gpu
