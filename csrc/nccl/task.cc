#include "nccl/task.h"

#include <algorithm>
#include <set>

#include "base/text.h"

namespace multiworld::nccl {

using collectives::Kind;

Task::Task(Submission made)
    : request(std::move(made)),
      collectiveCount(std::ranges::count_if(
          request.entries,
          [](const Entry& entry) { return std::holds_alternative<Collective>(entry); })),
      routing(hasTransfers() ? request.entries.size() : 0) {
  timeout = request.timeout;
  deadline = deadlineIn(timeout);
  if (request.entries.size() == 1) return;
  std::set<Transfer::Direction> seen;
  forEachTransfer([&](const Transfer& transfer, size_t index) {
    routing[index].follows = !seen.insert(transfer.direction()).second;
  });
}

std::string Task::describe() const {
  if (const auto* transfer = std::get_if<Transfer>(&request.entries.at(0))) {
    return describeTransfer(transfer->outgoing, transfer->peer, transfer->tag, transfer->dtype,
                            transfer->buffer.size());
  }
  return collectives::Signature::of(std::get<Collective>(request.entries[0]).call).describe();
}

void Task::order(StreamHandle stream) const {
  // A captured kernel has not run yet, although the engine has nothing more to do for it.
  if (!routed || (released.done() && !request.captured)) return;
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

std::string describeTransfer(bool outgoing, int peer, int tag, DType dtype, size_t bytes) {
  return concat(outgoing ? "send(" : "recv(", nameOf(dtype), "[", bytes / sizeOf(dtype), "], ",
                outgoing ? "dst=" : "src=", peer, ", tag=", tag, ")");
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
