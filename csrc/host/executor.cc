#include "host/executor.h"

#include <algorithm>
#include <set>
#include <utility>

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

std::string describeCall(const collectives::Signature& signature, uint64_t number) {
  return concat(signature.describe(), " as collective ", number);
}

}  // namespace

std::string CollectiveOp::describe() const {
  return describeCall(signature, hostSequence);
}

bool Executor::advance() {
  if (queue_.empty() || queue_.front()->held) return false;
  const collectives::StandardArithmetic standard;
  bool moved = open_ == 0;
  if (moved && !beginSteps()) return true;

  ++pass_;
  for (OpenStep& open : std::span(steps_.data(), open_)) {
    for (size_t i = 0; i < open.sends.size(); ++i) moved |= send(open.sends[i], open.step.sends[i]);
    for (size_t i = 0; i < open.receives.size(); ++i) moved |= receive(open, i);
    moved |= open.copy();
  }
  if (moved) waits_.onProgress();
  if (!endSteps()) return moved;
  beginSteps();
  return true;
}

// Begins as many steps of the front collective as may be open. If it has none left, finishes it and
// returns false.
bool Executor::beginSteps() {
  CollectiveOp& collective = *queue_.front();
  while (open_ == 0 || open_ <= steps_[open_ - 1].step.overlap) {
    const collectives::Step* const step = collective.schedule.next();
    if (step == nullptr) {
      MULTIWORLD_ASSERT(open_ == 0);
      collective.schedule = {};  // Frees scratch memory now: the user may keep the operation.
      collective.finish();
      queue_.pop_front();
      return false;
    }
    begin(*step);
  }
  return true;
}

void Executor::begin(const collectives::Step& step) {
  const CollectiveOp& collective = *queue_.front();
  if (open_ == steps_.size()) steps_.emplace_back();
  OpenStep& open = steps_[open_++];
  open.step = step;
  open.sends.clear();
  open.receives.clear();
  for (const auto& send : step.sends) {
    const size_t bytes = send.data.size();
    const uint64_t number = collective.hostSequence;
    const Header header{collective.signature, static_cast<uint32_t>(number),
                        waits_.delayFor(send.peer, number), bytes};
    open.sends.push_back({send.peer, bytes, header});
  }
  for (const auto& receive : step.receives) open.receives.push_back({receive.peer, receive.bytes});
  open.copied = step.copyFrom.data() == step.copyTo ? step.copyFrom.size() : 0;
}

// Ends the oldest steps, as far as they are done. Returns whether there were any.
bool Executor::endSteps() {
  const std::span steps(steps_.data(), open_);
  const auto firstOpen = std::ranges::find_if_not(steps, &OpenStep::done);
  std::ranges::rotate(steps, firstOpen);
  open_ = steps.end() - firstOpen;
  return open_ < steps.size();
}

bool Executor::OpenStep::done() const {
  return copied == step.copyFrom.size() && std::ranges::all_of(sends, &StepIo::done) &&
         std::ranges::all_of(receives, &StepIo::done);
}

// Whether the transfer may use its link now. In each pass only the first unfinished transfer in
// each direction of a link may, which keeps the messages in order.
bool Executor::takeTurn(StepIo& transfer, bool outgoing) {
  if (transfer.done()) return false;
  const size_t direction = 2 * static_cast<size_t>(transfer.peer) + (outgoing ? 1 : 0);
  if (direction >= lastPass_.size()) lastPass_.resize(direction + 1);
  if (std::exchange(lastPass_[direction], pass_) == pass_) return false;
  if (transfer.link == nullptr) transfer.link = links_.find(transfer.peer, Lane::kCollectives);
  return transfer.link != nullptr;
}

bool Executor::send(StepIo& transfer, const collectives::Send& send) {
  return takeTurn(transfer, true) && writeFramed(*transfer.link, bytesOf(transfer.header),
                                                 send.data, transfer.moved, send.zeroCopy);
}

bool Executor::receive(OpenStep& open, size_t index) {
  StepIo& transfer = open.receives[index];
  if (!takeTurn(transfer, false)) return false;
  const size_t before = transfer.moved;
  if (transfer.moved < sizeof(Header)) {
    transfer.moved += transfer.link->read(bytesOf(transfer.header).subspan(transfer.moved));
    if (transfer.moved < sizeof(Header)) return transfer.moved > before;
    check(transfer);
    waits_.onHeader(transfer.peer, transfer.header.delay);
  }
  const collectives::Receive& receive = open.step.receives[index];
  const size_t done = transfer.bodyMoved();
  if (const size_t limit = open.receivable(index) - done; limit > 0) {
    transfer.moved += receive.reduce.combine != nullptr
                          ? reduceFromLink(*transfer.link, receive, done, limit)
                          : transfer.link->read({receive.into + done, limit});
  }
  return transfer.moved > before;
}

// The offset up to which a receive may proceed now, under the two ordering rules of Step.
size_t Executor::OpenStep::receivable(size_t index) const {
  const collectives::Receive& receive = step.receives[index];
  if (receive.reduce.chained && !receives[index - 1].done()) {
    const size_t ready = receives[index - 1].bodyMoved();
    if (ready == 0) return 0;
    return ready / step.receives[index - 1].reduce.incomingSize * receive.reduce.incomingSize;
  }
  if (sends.size() == 1 && step.sends[0].data.data() == receive.into && !sends[0].done()) {
    return std::min(receive.bytes, sends[0].bodyMoved());
  }
  return receive.bytes;
}

void Executor::check(const StepIo& transfer) const {
  const CollectiveOp& own = *queue_.front();
  const Header& theirs = transfer.header;
  if (theirs.number != static_cast<uint32_t>(own.hostSequence)) {
    throwCorrupt(transfer.peer, "a collective is out of order");
  }
  if (theirs.signature != own.signature) {
    throwMismatch(rank_, own.describe(), transfer.peer,
                  describeCall(theirs.signature, own.hostSequence));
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

bool Executor::OpenStep::copy() {
  const ConstBytes rest = step.copyFrom.subspan(copied);
  if (rest.empty()) return false;
  const ConstBytes piece = rest.first(std::min(rest.size(), kCopyBurst));
  transport::copyToBuffer(step.copyTo + copied, piece, rest.size());
  copied += piece.size();
  return true;
}

// A transfer has no link before its first turn.
void Executor::requestWakeup() {
  for (const OpenStep& open : openSteps()) {
    for (const StepIo& send : open.sends) {
      if (send.link != nullptr && !send.done()) send.link->requestWakeup(false, true);
    }
    for (const StepIo& receive : open.receives) {
      if (receive.link != nullptr && !receive.done()) receive.link->requestWakeup(true, false);
    }
  }
}

std::vector<int> Executor::awaited() const {
  if (open_ == 0) return {};
  std::set<int> peers;
  for (const auto* transfers : {&steps_[0].sends, &steps_[0].receives}) {
    for (const StepIo& transfer : *transfers) {
      if (!transfer.done()) peers.insert(transfer.peer);
    }
  }
  return {peers.begin(), peers.end()};
}

// A peer whose message has not begun is late. The others may only be waiting for room or for it.
void Executor::reportWait() {
  if (open_ == 0) return;
  std::vector<int> late;
  for (const StepIo& receive : steps_[0].receives) {
    if (receive.moved < sizeof(Header)) late.push_back(receive.peer);
  }
  const bool forHeaders = !late.empty();
  const CollectiveOp& collective = *queue_.front();
  const uint64_t number = collective.hostSequence;
  waits_.onBlocked(
      {control::Wait::Kind::kCollective,
       [signature = collective.signature, number] { return describeCall(signature, number); },
       collective.sequence, forHeaders ? std::move(late) : awaited()},
      number, forHeaders);
}

std::vector<int> Executor::disconnectedPeers() const {
  std::vector<int> peers;
  const auto addIf = [&](const StepIo& transfer, bool (Link::*ended)() const) {
    if (transfer.link != nullptr && (transfer.link->*ended)() && !transfer.done()) {
      peers.push_back(transfer.peer);
    }
  };
  for (const OpenStep& open : openSteps()) {
    for (const StepIo& send : open.sends) addIf(send, &Link::writeEnded);
    for (const StepIo& receive : open.receives) addIf(receive, &Link::readEnded);
  }
  return peers;
}

}  // namespace multiworld::host
