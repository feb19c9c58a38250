#include "nccl/task.h"

#include <algorithm>
#include <set>

namespace multiworld::nccl {

using collectives::Kind;

Task::Task(std::span<Request> submitted, SubmitOptions submitOptions)
    : requests(std::move_iterator(submitted.begin()), std::move_iterator(submitted.end())),
      options(std::move(submitOptions)),
      collectiveCount(std::ranges::count_if(
          requests, [](const Request& each) { return std::holds_alternative<Collective>(each); })),
      routing(hasTransfers() ? requests.size() : 0) {
  timeout = options.timeout;
  deadline = deadlineIn(timeout);
  if (requests.size() == 1) return;
  std::set<Transfer::Direction> seen;
  forEachTransfer([&](const Transfer& transfer, size_t index) {
    routing[index].follows = !seen.insert(transfer.direction()).second;
  });
}

Operation& Task::at(Stage stage) {
  if (stage == Stage::kDone) return *this;
  return stage == Stage::kLaunched ? launched : released;
}

Transfer* Task::transfer() {
  return requests.size() == 1 ? std::get_if<Transfer>(requests.data()) : nullptr;
}

std::string Task::describe() const {
  if (const auto* first = std::get_if<Transfer>(&requests.at(0))) return first->describe();
  return collectives::Signature::of(std::get<Collective>(requests[0]).call).describe();
}

void Task::enqueueWait(StreamHandle stream) const {
  // A captured task is released at once, but its kernels run only at a replay and still need the
  // wait.
  if (!routed || (released.done() && !options.captured)) return;
  for (const Kernel& kernel : kernels) {
    if (kernel.onStream && kernel.stream != stream) streamWaitEvent(stream, kernel.end);
  }
}

void Task::onRouted() {
  unlaunched_ = unfinished_ = kernels.size();
  routed = true;
}

void Task::onLaunch(Kernel& kernel) {
  if (kernel.launchReported.exchange(true) || --unlaunched_ > 0) return;
  launched.finish();
  notify();
}

void Task::onEnd(bool completed) {
  if (!completed) anyKernelFailed_ = true;
  if (--unfinished_ > 0) return;
  completedLocally = !anyKernelFailed_;
  released.finish();
  notify();
}

void Task::onResult(std::exception_ptr error) {
  finish(std::move(error));
  notify();
}

void Task::drop() {
  launched.finish();
  released.finish();
  notify();
}

void Task::notify() {
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

std::vector<Transfer> transfersOf(const collectives::Call& call) {
  std::vector<Transfer> transfers;
  const auto add = [&](bool outgoing, int peer, Bytes block) {
    transfers.push_back({outgoing, peer, 0, call.dtype, block});
  };
  if (call.kind == Kind::kGather || call.kind == Kind::kScatter) {
    add(call.kind == Kind::kGather, call.root, call.own);
  } else if (call.kind != Kind::kAllToAll) {
    return transfers;
  }
  for (int peer = 0; peer < std::ssize(call.sent); ++peer) add(true, peer, call.sent[peer]);
  for (int peer = 0; peer < std::ssize(call.received); ++peer) {
    add(false, peer, call.received[peer]);
  }
  return transfers;
}

}  // namespace multiworld::nccl
