#include "torch/done_work.h"

#include <algorithm>

#include "torch/errors.h"

namespace multiworld {

DoneWork::DoneWork(int rank, c10d::OpType type, const char* title, std::vector<at::Tensor> outputs,
                   std::exception_ptr error, std::optional<int> source)
    : Work(rank, type, title), outputs_(std::move(outputs)), source_(source) {
  finish(std::move(error));
}

int DoneWork::sourceRank() const {
  if (source_ && isSuccess()) return *source_;
  throw std::runtime_error("only a receive that has succeeded has a source rank");
}

std::vector<at::Tensor> DoneWork::result() {
  if (const auto error = exception()) std::rethrow_exception(error);
  return outputs_;
}

c10::intrusive_ptr<c10::ivalue::Future> DoneWork::getFuture() {
  std::vector<c10::Device> devices;
  for (const at::Tensor& output : outputs_) {
    if (!output.is_cpu() && std::ranges::count(devices, output.device()) == 0) {
      devices.push_back(output.device());
    }
  }
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  const auto error = exception();
  error ? future->setError(hooks.wrapFutureError(error)) : future->markCompleted(outputs_);
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> DoneWork::getFutureResult() {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
  const auto result = isSuccess() ? c10d::WorkResult::SUCCESS : c10d::WorkResult::COMM_ERROR;
  future->markCompleted(static_cast<int64_t>(result));
  return future;
}

std::exception_ptr endingOf(const Epoch& epoch) {
  const auto ending = epoch.ending();
  return ending ? std::make_exception_ptr(BrokenWorldError(*ending)) : nullptr;
}

}  // namespace multiworld
