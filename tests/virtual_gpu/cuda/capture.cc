#include "cuda/capture.h"

#include <algorithm>

#include "cuda/knobs.h"

namespace virtual_gpu {
namespace {

thread_local CaptureMode threadMode = CaptureMode::kGlobal;
auto& captures = *new std::vector<std::shared_ptr<Capture>>;

using UserObject = std::shared_ptr<void>;

bool isJoined(const Capture& capture) {
  return std::ranges::all_of(capture.streams, [&](const Stream* stream) {
    return positionIn(capture.streams[0]->captured, stream) == positionIn(stream->captured, stream);
  });
}

}  // namespace

Error invalidate(Capture& capture, Error error) {
  capture.invalid = true;
  return error;
}

Error refuseIfCapturing(int device) {
  const Lock lock(state);
  for (const auto& capture : captures) {
    if (capture->streams[0]->device == device) return invalidate(*capture, kCaptureUnsupported);
  }
  return kOk;
}

Error checkUnsafeCall() {
  if (threadMode == CaptureMode::kRelaxed) return kOk;
  for (const auto& capture : captures) {
    const bool forbids =
        capture->thread == std::this_thread::get_id()
            ? capture->mode != CaptureMode::kRelaxed
            : capture->mode == CaptureMode::kGlobal && threadMode == CaptureMode::kGlobal;
    if (forbids) return invalidate(*capture, kCaptureUnsupported);
  }
  return kOk;
}

Error addToCapture(Stream& stream, const std::shared_ptr<const Work>& work) {
  if (stream.capture->invalid) return kCaptureInvalidated;
  Capture& capture = *stream.capture;
  capture.graph->nodes.push_back(work);
  advance(stream.captured, &stream, positionIn(stream.captured, &stream) + 1);
  if (work->order) {
    Clock& order = capture.orders[work->order.get()];
    for (const auto& [other, position] : order) advance(stream.captured, other, position);
    order = stream.captured;
  }
  capture.races.add(stream, *work);
  return kOk;
}

Error joinCapture(Stream& stream, const std::shared_ptr<Capture>& capture, const Clock& captured) {
  if (capture->graph == nullptr) return kInvalidValue;
  if (capture->invalid) return kCaptureInvalidated;
  if (stream.number == 0) return invalidate(*capture, kCaptureUnsupported);
  if (!stream.capture) {
    stream.capture = capture;
    capture->streams.push_back(&stream);
  } else if (stream.capture != capture) {
    return invalidate(*capture, invalidate(*stream.capture, kCaptureMerge));
  }
  for (const auto& [other, position] : captured) advance(stream.captured, other, position);
  return kOk;
}

extern "C" {

Error cudaThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  std::swap(threadMode, *mode);
  return kOk;
}

Error cudaStreamBeginCapture(void* handle, CaptureMode mode) {
  static unsigned long long begun = 0;
  Stream& stream = *streamOf(handle, currentDevice());
  VIRTUAL_GPU_TRY(enter(stream, __func__));
  const Lock lock(state);
  if (stream.number == 0) return fail(kCaptureUnsupported);
  if (stream.capture) return fail(kIllegalState);
  stream.capture = std::make_shared<Capture>(
      Capture{++begun, mode, std::this_thread::get_id(), {&stream}, new Graph});
  captures.push_back(stream.capture);
  return kOk;
}

Error cudaStreamEndCapture(void* handle, Graph** made) {
  Stream& stream = *streamOf(handle, currentDevice());
  VIRTUAL_GPU_TRY(enter(stream, __func__));
  *made = nullptr;
  std::unique_ptr<Graph> graph;  // A failed graph is destroyed after the lock is released.
  const Lock lock(state);
  const std::shared_ptr<Capture> capture = stream.capture;
  if (!capture) return fail(kIllegalState);
  if (capture->streams[0] != &stream) return fail(invalidate(*capture, kCaptureUnmatched));
  if (capture->mode != CaptureMode::kRelaxed && capture->thread != std::this_thread::get_id()) {
    return fail(kCaptureWrongThread);
  }
  const bool joined = isJoined(*capture);
  graph.reset(std::exchange(capture->graph, nullptr));
  for (Stream* const member : capture->streams) {
    member->capture.reset();
    member->captured.clear();
  }
  std::erase(captures, capture);
  if (capture->invalid || !joined) {
    return fail(capture->invalid ? kCaptureInvalidated : kCaptureUnjoined);
  }
  *made = graph.release();
  return kOk;
}

Error cudaStreamGetCaptureInfo(void* handle, int* status, unsigned long long* id, Graph** graph,
                               const void** dependencies, const void** edges, size_t* count) {
  const Stream& stream = *streamOf(handle, currentDevice());
  VIRTUAL_GPU_TRY(enter(stream, "cudaStreamIsCapturing"));
  const Lock lock(state);
  *status = !stream.capture ? 0 : stream.capture->invalid ? 2 : 1;
  if (!stream.capture) return kOk;
  if (id != nullptr) *id = stream.capture->id;
  if (graph != nullptr) *graph = stream.capture->graph;
  if (dependencies != nullptr) *dependencies = nullptr;
  if (edges != nullptr) *edges = nullptr;
  if (count != nullptr) *count = 0;
  return kOk;
}

Error cudaStreamIsCapturing(void* handle, int* status) {
  return cudaStreamGetCaptureInfo(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

Error cudaGraphGetNodes(const Graph* graph, void** nodes, size_t* count) {
  if (nodes != nullptr) return unsupported("listing a graph's nodes");
  *count = graph->nodes.size();
  return kOk;
}

Error cudaGraphInstantiateWithFlags(Graph** executable, const Graph* graph, unsigned long long) {
  *executable = new Graph(*graph);
  return kOk;
}

Error cudaGraphLaunch(const Graph* executable, void* handle) {
  VIRTUAL_GPU_COUNT_CALL();
  Stream& stream = *streamOf(handle, currentDevice());
  VIRTUAL_GPU_TRY(enter(stream, __func__));
  const Lock lock(state);
  if (stream.capture) return fail(invalidate(*stream.capture, kCaptureUnsupported));
  for (const auto& node : executable->nodes) submit(stream, node);
  if (!executable->userObjects.empty()) {
    const auto keepAlive = [objects = executable->userObjects] {};
    submit(stream, std::make_shared<Work>(Work{__func__, keepAlive}));
  }
  return kOk;
}

Error cudaGraphDestroy(const Graph* graph) {
  delete graph;
  return kOk;
}

Error cudaGraphExecDestroy(const Graph* executable) {
  return cudaGraphDestroy(executable);
}

Error cudaUserObjectCreate(UserObject** object, void* data, void (*destroy)(void*), unsigned count,
                           unsigned /*flags*/) {
  if (count != 1) return unsupported("a user object with several references");
  *object = new UserObject(data, destroy);
  return kOk;
}

Error cudaUserObjectRelease(UserObject* object, unsigned /*count*/) {
  delete object;
  return kOk;
}

Error cudaGraphRetainUserObject(Graph* graph, UserObject* object, unsigned count, unsigned moves) {
  graph->userObjects.push_back(*object);
  return moves != 0 ? cudaUserObjectRelease(object, count) : kOk;
}

}  // extern "C"

}  // namespace virtual_gpu
