#include "transport/recv_queue.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace multiworld::transport {

bool RecvQueue::read(Link& link) {
  size_t count = 0;
  if (headerRead_ < sizeof frame_) {
    count = link.read(bytesOf(frame_).subspan(headerRead_));
    headerRead_ += count;
    if (headerRead_ < sizeof frame_) return count > 0;
    onHeader();
  }
  if (!unread_.empty()) {
    const size_t body = link.read(unread_);
    unread_ = unread_.subspan(body);
    count += body;
  }
  if (unread_.empty()) onBody();
  return count > 0;
}

void RecvQueue::onHeader() {
  switch (frame_.type) {
    case FrameType::kEager: return onEager();
    case FrameType::kRts: return onRts();
    case FrameType::kData:
      if (auto entry = awaitingData_.extract(frame_.rtsId))
        return beginBody(std::move(entry.mapped()));
      throwCorrupt(peer_, "it sent data without a CTS");
    case FrameType::kCts: return sendQueue_.onCts(frame_.rtsId);
    case FrameType::kCredit: return sendQueue_.onCredit(frame_.bytes);
    case FrameType::kEarlyCts: return sendQueue_.onEarlyCts(frame_);
  }
  throwCorrupt(peer_, "a frame is of no known type");
}

void RecvQueue::onEager() {
  if (frame_.bytes > kEagerLimit || creditUsed_ + frame_.bytes + kMessageCharge > kCreditWindow) {
    throwCorrupt(peer_, "it sent more than its credit");
  }
  creditUsed_ += frame_.bytes + kMessageCharge;
  beginBody(findTarget(true));
}

void RecvQueue::onRts() {
  if (frame_.rtsId != nextRtsId_++) throwCorrupt(peer_, "an RTS is out of sequence");
  const std::optional<Frame> earlyCts = std::exchange(earlyCts_, std::nullopt);
  if (earlyCts && earlyCts->clears(frame_)) {
    const RecvTarget& target = awaitingData_[frame_.rtsId] = findTarget(true);
    hasOrphan_ = target.unexpected != nullptr;
    return;
  }
  if (++unansweredRts_ > kMaxUnansweredRts) throwCorrupt(peer_, "it sent too many RTS frames");
  if (const MessagePtr receive = findTarget(false).receive) sendCts(frame_.rtsId, receive);
}

RecvQueue::RecvTarget RecvQueue::findTarget(bool dataFollows) {
  if (MessagePtr receive = matcher_.match(peer_, frame_.tag)) {
    bind(*receive, frame_);
    return {.receive = std::move(receive)};
  }
  auto unexpected = std::make_shared<UnexpectedMessage>(UnexpectedMessage{frame_});
  if (dataFollows) unexpected->data = allocateMessageBuffer(frame_.bytes);
  matcher_.addUnexpected(peer_, unexpected);
  return {.unexpected = std::move(unexpected)};
}

void RecvQueue::beginBody(RecvTarget target) {
  target_ = std::move(target);
  const auto& [receive, unexpected] = target_;
  unread_ = receive ? receive->buffer : Bytes(unexpected->data.get(), unexpected->frame.bytes);
}

void RecvQueue::onBody() {
  headerRead_ = 0;
  if (const MessagePtr receive = std::exchange(target_, {}).receive) deliver(*receive, frame_);
}

// Copies or adopts the data that has been buffered so far. The rest is read straight into place.
void RecvQueue::claim(UnexpectedMessage& unexpected, const MessagePtr& receive) {
  bind(*receive, unexpected.frame);
  if (!unexpected.data) return sendCts(unexpected.frame.rtsId, receive);
  if (unexpected.frame.type == FrameType::kRts) {
    hasOrphan_ = false;
    if (const auto entry = awaitingData_.find(unexpected.frame.rtsId);
        entry != awaitingData_.end()) {
      entry->second = {receive};
      return;
    }
  }
  const bool isComplete = target_.unexpected.get() != &unexpected;
  if (receive->mayAdopt && unexpected.frame.type == FrameType::kEager) {
    receive->adopted = std::move(unexpected.data);
  } else {
    const size_t arrived = unexpected.frame.bytes - (isComplete ? 0 : unread_.size());
    std::copy_n(unexpected.data.get(), arrived, receive->buffer.data());
    if (!isComplete) unread_ = receive->buffer.subspan(arrived);
  }
  if (isComplete) return deliver(*receive, unexpected.frame);
  target_ = {receive};
}

void RecvQueue::sendEarlyCts(const Message& receive) {
  const size_t bytes = receive.buffer.size();
  if (earlyCts_ || hasOrphan_ || bytes <= kEagerLimit || bytes > kMaxEarlyCtsBytes) return;
  earlyCts_ = {.type = FrameType::kEarlyCts,
               .dtype = receive.dtype,
               .tag = receive.tag,
               .rtsId = nextRtsId_,
               .bytes = bytes};
  sendQueue_.sendControl(*earlyCts_);
}

bool RecvQueue::isReceiving() const {
  return target_.receive || std::ranges::any_of(awaitingData_, [](const auto& entry) {
           return entry.second.receive != nullptr;
         });
}

void RecvQueue::bind(Message& receive, const Frame& frame) const {
  if (frame.dtype != receive.dtype || frame.bytes != receive.buffer.size()) {
    // NOLINTNEXTLINE(readability-suspicious-call-argument): the sender is named first.
    throwMismatch(peer_, describeTransfer(true, rank_, frame.tag, frame.dtype, frame.bytes), rank_,
                  receive.describe());
  }
  receive.peer = peer_;
}

void RecvQueue::sendCts(uint64_t rtsId, const MessagePtr& receive) {
  awaitingData_.emplace(rtsId, RecvTarget{receive});
  --unansweredRts_;
  sendQueue_.sendControl({.type = FrameType::kCts, .rtsId = rtsId});
}

void RecvQueue::deliver(Message& receive, const Frame& frame) {
  if (frame.type == FrameType::kEager) creditToReturn_ += frame.bytes + kMessageCharge;
  if (creditToReturn_ >= kCreditWindow / 4) {
    sendQueue_.sendControl({.type = FrameType::kCredit, .bytes = creditToReturn_});
    creditUsed_ -= std::exchange(creditToReturn_, 0);
  }
  receive.finish();
}

}  // namespace multiworld::transport
