#include "transport/send_queue.h"

#include <algorithm>

#include "base/error.h"

namespace multiworld::transport {

void SendQueue::send(MessagePtr message) {
  if (awaitingCts_.size() < kMaxUnansweredRts) return start(std::move(message));
  backlog_.push_back(std::move(message));
}

void SendQueue::start(MessagePtr message) {
  const size_t bytes = message->buffer.size();
  Frame frame{.dtype = message->dtype, .tag = message->tag, .bytes = bytes};
  if (bytes <= kEagerLimit && !lacksCreditFor(bytes)) {
    credit_ -= bytes + kMessageCharge;
    frame.type = FrameType::kEager;
    queue_.push_back({frame, std::move(message)});
  } else {
    frame.type = FrameType::kRts;
    frame.rtsId = nextRtsId_++;
    queue_.push_back({frame, nullptr});
    if (earlyCts_ && earlyCts_->clears(frame)) return queueData(frame.rtsId, std::move(message));
    awaitingCts_.emplace(frame.rtsId, Queued{frame, std::move(message)});
  }
}

void SendQueue::queueData(uint64_t rtsId, MessagePtr message) {
  queue_.push_back({{.type = FrameType::kData, .rtsId = rtsId}, std::move(message)});
}

void SendQueue::onEarlyCts(const Frame& earlyCts) {
  if (earlyCts.rtsId == nextRtsId_) {
    earlyCts_ = earlyCts;
    return;
  }
  // The early CTS crossed its RTS on the wire. No ordinary CTS can have answered that RTS yet.
  const auto entry = awaitingCts_.find(earlyCts.rtsId);
  if (entry == awaitingCts_.end()) throwCorrupt(peer_, "an early CTS is out of sequence");
  if (earlyCts.clears(entry->second.frame)) onCts(earlyCts.rtsId);
}

void SendQueue::onCts(uint64_t rtsId) {
  auto entry = awaitingCts_.extract(rtsId);
  if (!entry) throwCorrupt(peer_, "it sent a CTS without an RTS");
  queueData(rtsId, std::move(entry.mapped().body));
  for (; !backlog_.empty() && awaitingCts_.size() < kMaxUnansweredRts; backlog_.pop_front()) {
    start(std::move(backlog_.front()));
  }
}

void SendQueue::onCredit(uint64_t bytes) {
  if (bytes > kCreditWindow - credit_) throwCorrupt(peer_, "it returned credit that it never had");
  credit_ += bytes;
}

bool SendQueue::write(Link& link) {
  if (queue_.empty()) return false;
  Queued& front = queue_.front();
  const ConstBytes body = front.body ? front.body->buffer : Bytes();
  if (!writeFramed(link, bytesOf(front.frame), body, written_)) return false;
  if (written_ == sizeof(Frame) + body.size()) {
    if (front.body) front.body->finish();
    queue_.pop_front();
    written_ = 0;
  }
  return true;
}

bool SendQueue::isSending() const {
  return std::ranges::any_of(queue_, [](const Queued& queued) { return queued.body != nullptr; });
}

}  // namespace multiworld::transport
