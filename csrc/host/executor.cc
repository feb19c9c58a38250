#include "host/executor.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "collectives/arithmetic.h"
#include "transport/copy.h"

namespace multiworld::host {
namespace {

// How many bytes a receive reduces, or a local copy moves, before other work gets a turn. With
// smaller pieces, memcpy is a third slower on some processors.
constexpr size_t kReduceBurst = 128 * kKiB;
constexpr size_t kCopyBurst = kMiB;

// Reduces up to `limit` incoming bytes directly from the link's buffer, `done` bytes into the
// receive. Returns the number of bytes consumed.
size_t reduceFromLink(Link& link, const collectives::Receive& receive, size_t done, size_t limit) {
  const collectives::ReduceSpec& spec = receive.reduce;
  const size_t first = done / spec.incomingSize;
  const size_t end = first + std::min(limit, kReduceBurst) / spec.incomingSize;
  size_t at = first;
  while (at < end) {
    const ConstBytes incoming = link.peek(spec.incomingSize);
    if (incoming.empty()) break;
    const size_t count = std::min(incoming.size() / spec.incomingSize, end - at);
    const std::byte* const operand = spec.operand + at * spec.operandSize;
    spec.combine(receive.into + at * spec.resultSize,
                 spec.incomingFirst ? incoming.data() : operand,
                 spec.incomingFirst ? operand : incoming.data(), count, spec.divisor);
    link.consume(count * spec.incomingSize);
    at += count;
  }
  return (at - first) * spec.incomingSize;
}

}  // namespace

std::string CollectiveOp::describe() const {
  return concat(signature.describe(), " as collective ", hostSequence);
}

bool Executor::advance() {
  if (queue_.empty() || queue_.front()->held) return false;
  const collectives::StandardArithmetic standard;
  bool moved = step_ == nullptr;
  if (moved) beginStep();
  if (step_ == nullptr) return true;

  for (size_t i = 0; i < sends_.size(); ++i) moved |= send(sends_[i], step_->sends[i]);
  for (size_t i = 0; i < receives_.size(); ++i) moved |= receive(i);
  moved |= copy();
  if (copied_ == step_->copyFrom.size() && std::ranges::all_of(sends_, &StepIo::done) &&
      std::ranges::all_of(receives_, &StepIo::done)) {
    beginStep();
    return true;
  }
  return moved;
}

// Starts the next step of the front collective. If it has none, finishes it and leaves step_ null.
void Executor::beginStep() {
  CollectiveOp& collective = *queue_.front();
  sends_.clear();
  receives_.clear();
  step_ = collective.schedule.next();
  if (step_ == nullptr) {
    collective.schedule = {};  // Frees scratch memory now: the user may keep the operation.
    collective.finish();
    queue_.pop_front();
    return;
  }
  for (const auto& send : step_->sends) {
    const size_t bytes = send.data.size();
    sends_.push_back({send.peer, bytes, {collective.signature, collective.hostSequence, bytes}});
  }
  for (const auto& receive : step_->receives) receives_.push_back({receive.peer, receive.bytes});
  copied_ = step_->copyFrom.data() == step_->copyTo ? step_->copyFrom.size() : 0;
}

bool Executor::isReady(StepIo& transfer) {
  if (transfer.link == nullptr) transfer.link = links_.find(transfer.peer, Lane::kCollectives);
  return transfer.link != nullptr && !transfer.done();
}

bool Executor::send(StepIo& transfer, const collectives::Send& send) {
  return isReady(transfer) && writeFramed(*transfer.link, bytesOf(transfer.header), send.data,
                                          transfer.moved, send.zeroCopy);
}

bool Executor::receive(size_t index) {
  StepIo& transfer = receives_[index];
  if (!isReady(transfer)) return false;
  const size_t before = transfer.moved;
  if (transfer.moved < sizeof(Header)) {
    transfer.moved += transfer.link->read(bytesOf(transfer.header).subspan(transfer.moved));
    if (transfer.moved < sizeof(Header)) return transfer.moved > before;
    check(transfer);
  }
  const collectives::Receive& receive = step_->receives[index];
  const size_t done = transfer.bodyMoved();
  if (const size_t limit = receivable(index) - done; limit > 0) {
    transfer.moved += receive.reduce.combine != nullptr
                          ? reduceFromLink(*transfer.link, receive, done, limit)
                          : transfer.link->read({receive.into + done, limit});
  }
  return transfer.moved > before;
}

// The offset up to which a receive may proceed now, under the two ordering rules of Step.
size_t Executor::receivable(size_t index) const {
  const collectives::Receive& receive = step_->receives[index];
  if (receive.reduce.combine != nullptr && index > 0) return receives_[index - 1].bodyMoved();
  if (sends_.size() == 1 && step_->sends[0].data.data() == receive.into && !sends_[0].done()) {
    return std::min(receive.bytes, sends_[0].bodyMoved());
  }
  return receive.bytes;
}

void Executor::check(const StepIo& transfer) const {
  const CollectiveOp& own = *queue_.front();
  const Header& theirs = transfer.header;
  if (theirs.number != own.hostSequence)
    throwCorrupt(transfer.peer, "a collective is out of order");
  if (theirs.signature != own.signature) {
    throwMismatch(rank_, own.describe(), transfer.peer,
                  concat(theirs.signature.describe(), " as collective ", theirs.number));
  }
  if (theirs.bytes != transfer.bytes) {
    const size_t element = sizeOf(own.call.dtype);
    throwMismatch(
        rank_,
        concat(own.describe(), " to get ", transfer.bytes / element, " elements from rank ",
               transfer.peer),
        transfer.peer,
        concat(own.describe(), " to send ", theirs.bytes / element, " elements to rank ", rank_));
  }
}

bool Executor::copy() {
  const ConstBytes rest = step_->copyFrom.subspan(copied_);
  if (rest.empty()) return false;
  const ConstBytes piece = rest.first(std::min(rest.size(), kCopyBurst));
  transport::copyToBuffer(step_->copyTo + copied_, piece, rest.size());
  copied_ += piece.size();
  return true;
}

void Executor::requestWakeup() {
  for (const StepIo& send : sends_) {
    if (send.link != nullptr && !send.done()) send.link->requestWakeup(false, true);
  }
  for (const StepIo& receive : receives_) {
    if (receive.link != nullptr && !receive.done()) receive.link->requestWakeup(true, false);
  }
}

std::vector<int> Executor::awaited() const {
  std::set<int> peers;
  for (const auto* transfers : {&sends_, &receives_}) {
    for (const StepIo& transfer : *transfers) {
      if (!transfer.done()) peers.insert(transfer.peer);
    }
  }
  return {peers.begin(), peers.end()};
}

std::vector<int> Executor::disconnectedPeers() const {
  std::vector<int> peers;
  for (const StepIo& send : sends_) {
    if (send.link != nullptr && send.link->writeEnded() && !send.done()) peers.push_back(send.peer);
  }
  for (const StepIo& receive : receives_) {
    if (receive.link != nullptr && receive.link->readEnded() && !receive.done()) {
      peers.push_back(receive.peer);
    }
  }
  return peers;
}

}  // namespace multiworld::host
