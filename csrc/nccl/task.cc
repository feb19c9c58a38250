#include "nccl/task.h"

#include <algorithm>
#include <set>

namespace multiworld::nccl {

using collectives::Kind;

Task::Task(std::span<Request> submitted, SubmitOptions how)
    : requests(std::move_iterator(submitted.begin()), std::move_iterator(submitted.end())),
      options(std::move(how)),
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

void Task::order(StreamHandle stream) const {
  // A captured kernel has not run yet, although the engine has nothing more to do for it.
  if (!routed || (released.done() && !options.captured)) return;
  for (const Kernel& kernel : kernels) {
    if (kernel.onStream && kernel.stream != stream) makeWait(stream, kernel.end);
  }
}

void Task::onRouted() {
  unlaunched_ = unended_ = kernels.size();
  routed = true;
}

void Task::onLaunch(Kernel& kernel) {
  if (kernel.launchReported.exchange(true) || --unlaunched_ > 0) return;
  launched.finish();
  notify();
}

void Task::onEnd(bool ranWhole) {
  if (!ranWhole) spoiled_ = true;
  if (--unended_ > 0) return;
  ran = !spoiled_;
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
