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
    case FrameType::kOffer: return onOffer();
    case FrameType::kData:
      if (auto entry = accepted_.extract(frame_.offer)) return beginBody(std::move(entry.mapped()));
      throwCorrupt(peer_, "it sent a message that was never accepted");
    case FrameType::kAccept: return outbox_.onAccept(frame_.offer);
    case FrameType::kCredit: return outbox_.onCredit(frame_.bytes);
    case FrameType::kInvite: return outbox_.onInvite(frame_);
  }
  throwCorrupt(peer_, "a frame is of no known type");
}

void RecvQueue::onEager() {
  if (frame_.bytes > kEagerLimit || charged_ + frame_.bytes + kMessageCharge > kCreditWindow) {
    throwCorrupt(peer_, "it sent more than its credit");
  }
  charged_ += frame_.bytes + kMessageCharge;
  beginBody(findLanding(true));
}

void RecvQueue::onOffer() {
  if (frame_.offer != nextOffer_++) throwCorrupt(peer_, "an offer is out of turn");
  const std::optional<Frame> invitation = std::exchange(invitation_, std::nullopt);
  if (invitation && invitation->invites(frame_)) {
    const RecvTarget& landing = accepted_[frame_.offer] = findLanding(true);
    holdsInvited_ = landing.parcel != nullptr;
    return;
  }
  if (++openOffers_ > kMaxOffers) throwCorrupt(peer_, "it offered too many messages");
  if (const MessagePtr receive = findLanding(false).receive) accept(frame_.offer, receive);
}

RecvQueue::RecvTarget RecvQueue::findLanding(bool comesAnyway) {
  if (MessagePtr receive = matcher_.match(peer_, frame_.tag)) {
    bind(*receive, frame_);
    return {.receive = std::move(receive)};
  }
  auto parcel = std::make_shared<UnexpectedMessage>(UnexpectedMessage{frame_});
  if (comesAnyway) parcel->data = std::make_unique_for_overwrite<std::byte[]>(frame_.bytes);
  matcher_.keep(peer_, parcel);
  return {.parcel = std::move(parcel)};
}

void RecvQueue::beginBody(RecvTarget landing) {
  landing_ = std::move(landing);
  const auto& [receive, parcel] = landing_;
  unread_ = receive ? receive->buffer : Bytes(parcel->data.get(), parcel->frame.bytes);
}

void RecvQueue::onBody() {
  headerRead_ = 0;
  if (const MessagePtr receive = std::exchange(landing_, {}).receive) deliver(*receive, frame_);
}

// What has come of it is copied, and the rest goes straight to the receive.
void RecvQueue::claim(const UnexpectedMessage& parcel, const MessagePtr& receive) {
  bind(*receive, parcel.frame);
  if (!parcel.data) return accept(parcel.frame.offer, receive);
  if (parcel.frame.type == FrameType::kOffer) {
    holdsInvited_ = false;
    if (const auto entry = accepted_.find(parcel.frame.offer); entry != accepted_.end()) {
      entry->second = {receive};
      return;
    }
  }
  const bool isWhole = landing_.parcel.get() != &parcel;
  const size_t arrived = parcel.frame.bytes - (isWhole ? 0 : unread_.size());
  std::copy_n(parcel.data.get(), arrived, receive->buffer.data());
  if (isWhole) return deliver(*receive, parcel.frame);
  landing_ = {receive};
  unread_ = receive->buffer.subspan(arrived);
}

void RecvQueue::invite(const Message& receive) {
  const size_t bytes = receive.buffer.size();
  if (invitation_ || holdsInvited_ || bytes <= kEagerLimit || bytes > kLargestInvited) return;
  invitation_ = {.type = FrameType::kInvite,
                 .dtype = receive.dtype,
                 .tag = receive.tag,
                 .offer = nextOffer_,
                 .bytes = bytes};
  outbox_.reply(*invitation_);
}

bool RecvQueue::isReceiving() const {
  return landing_.receive || std::ranges::any_of(accepted_, [](const auto& entry) {
           return entry.second.receive != nullptr;
         });
}

void RecvQueue::bind(Message& receive, const Frame& frame) const {
  checkFit(receive, rank_, frame, peer_);
  receive.peer = peer_;
}

void RecvQueue::accept(uint64_t offer, const MessagePtr& receive) {
  accepted_.emplace(offer, RecvTarget{receive});
  --openOffers_;
  outbox_.reply({.type = FrameType::kAccept, .offer = offer});
}

void RecvQueue::deliver(Message& receive, const Frame& frame) {
  if (frame.type == FrameType::kEager) owed_ += frame.bytes + kMessageCharge;
  if (owed_ >= kCreditWindow / 4) {
    outbox_.reply({.type = FrameType::kCredit, .bytes = owed_});
    charged_ -= std::exchange(owed_, 0);
  }
  receive.finish();
}

}  // namespace multiworld::transport
