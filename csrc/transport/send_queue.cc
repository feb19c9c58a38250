#include "transport/send_queue.h"

#include <algorithm>

#include "base/error.h"

namespace multiworld::transport {

void SendQueue::send(MessagePtr message) {
  if (offered_.size() < kMaxOffers) return start(std::move(message));
  held_.push_back(std::move(message));
}

void SendQueue::start(MessagePtr message) {
  const size_t bytes = message->buffer.size();
  Frame frame{.dtype = message->dtype, .tag = message->tag, .bytes = bytes};
  if (bytes <= kEagerLimit && !lacksCreditFor(bytes)) {
    credit_ -= bytes + kMessageCharge;
    frame.type = FrameType::kEager;
    queue_.push_back({frame, std::move(message)});
  } else {
    frame.type = FrameType::kOffer;
    frame.offer = nextOffer_++;
    queue_.push_back({frame, nullptr});
    if (invitation_ && invitation_->invites(frame))
      return queueData(frame.offer, std::move(message));
    offered_.emplace(frame.offer, Queued{frame, std::move(message)});
  }
}

void SendQueue::queueData(uint64_t offer, MessagePtr message) {
  queue_.push_back({{.type = FrameType::kData, .offer = offer}, std::move(message)});
}

void SendQueue::onInvite(const Frame& invitation) {
  if (invitation.offer == nextOffer_) {
    invitation_ = invitation;
    return;
  }
  // It crossed the offer on the way, and so comes before any kAccept of that.
  const auto entry = offered_.find(invitation.offer);
  if (entry == offered_.end()) throwCorrupt(peer_, "it invited an offer out of turn");
  if (invitation.invites(entry->second.frame)) onAccept(invitation.offer);
}

void SendQueue::onAccept(uint64_t offer) {
  auto entry = offered_.extract(offer);
  if (!entry) throwCorrupt(peer_, "it accepted a message that was never offered");
  queueData(offer, std::move(entry.mapped().body));
  for (; !held_.empty() && offered_.size() < kMaxOffers; held_.pop_front()) {
    start(std::move(held_.front()));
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
