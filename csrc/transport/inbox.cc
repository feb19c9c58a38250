#include "transport/inbox.h"

#include <algorithm>

#include "base/error.h"

namespace multiworld::transport {

bool Inbox::read(Link& link) {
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

void Inbox::onHeader() {
  switch (frame_.type) {
    case FrameType::kEager:
      if (frame_.bytes > kEagerLimit || charged_ + frame_.bytes + kMessageCharge > kCreditWindow) {
        throwCorrupt(peer_, "it sent more than its credit");
      }
      charged_ += frame_.bytes + kMessageCharge;
      return onMessage();
    case FrameType::kOffer:
      if (++openOffers_ > kMaxOffers) throwCorrupt(peer_, "it offered too many messages");
      return onMessage();
    case FrameType::kData:
      if (auto entry = accepted_.extract(frame_.offer)) {
        receive_ = std::move(entry.mapped());
        unread_ = receive_->buffer;
        return;
      }
      throwCorrupt(peer_, "it sent a message that was never accepted");
    case FrameType::kAccept: return outbox_.onAccept(frame_.offer);
    case FrameType::kCredit: return outbox_.onCredit(frame_.bytes);
  }
  throwCorrupt(peer_, "a frame is of no known type");
}

void Inbox::onMessage() {
  if (const MessagePtr receive = matcher_.match(peer_, frame_.tag)) {
    bind(receive, frame_);
    if (frame_.type == FrameType::kEager) {
      receive_ = receive;
      unread_ = receive->buffer;
    }
    return;
  }
  auto parcel = std::make_shared<Parcel>(Parcel{frame_});
  if (frame_.type == FrameType::kEager) {
    parcel->data = std::make_unique_for_overwrite<std::byte[]>(frame_.bytes);
    unread_ = {parcel->data.get(), frame_.bytes};
    parcel_ = parcel;
  }
  matcher_.keep(peer_, std::move(parcel));
}

void Inbox::onBody() {
  headerRead_ = 0;
  if (const MessagePtr receive = std::move(receive_)) {
    if (frame_.type == FrameType::kEager) repay(frame_.bytes);
    receive->finish();
  } else if (const auto parcel = std::move(parcel_)) {
    parcel->whole = true;
    if (parcel->claimant) unpack(*parcel, *parcel->claimant);
  }
}

void Inbox::claim(Parcel& parcel, const MessagePtr& receive) {
  bind(receive, parcel.frame);
  if (parcel.whole) return unpack(parcel, *receive);
  parcel.claimant = receive;
}

void Inbox::bind(const MessagePtr& receive, const Frame& frame) {
  checkFit(*receive, rank_, frame, peer_);
  receive->peer = peer_;
  if (frame.type == FrameType::kOffer) {
    if (!accepted_.emplace(frame.offer, receive).second) throwCorrupt(peer_, "an offer came twice");
    --openOffers_;
    outbox_.reply({.type = FrameType::kAccept, .offer = frame.offer});
  }
}

void Inbox::unpack(const Parcel& parcel, Message& receive) {
  std::copy_n(parcel.data.get(), parcel.frame.bytes, receive.buffer.data());
  repay(parcel.frame.bytes);
  receive.finish();
}

void Inbox::repay(size_t bytes) {
  owed_ += bytes + kMessageCharge;
  if (owed_ < kCreditWindow / 4) return;
  outbox_.reply({.type = FrameType::kCredit, .bytes = owed_});
  charged_ -= std::exchange(owed_, 0);
}

}  // namespace multiworld::transport
