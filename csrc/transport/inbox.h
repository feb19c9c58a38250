#pragma once

#include <memory>
#include <unordered_map>

#include "transport/link.h"
#include "transport/matcher.h"
#include "transport/outbox.h"

namespace multiworld::transport {

// Reads the frames from one peer (message.h), and puts each message straight into its receive, or
// aside if there is none yet. Throws Fault for a message that does not fit and for corrupt frames.
class Inbox {
 public:
  Inbox(int rank, int peer, Matcher& matcher, Outbox& outbox)
      : rank_(rank), peer_(peer), matcher_(matcher), outbox_(outbox) {}

  // Reads within one frame. Returns whether anything moved.
  bool read(Link& link);

  // Gives `receive` the parcel that the matcher found for it.
  void claim(Parcel& parcel, const MessagePtr& receive);

  // Whether a receive is matched with a message whose bytes have yet to come.
  bool isReceiving() const {
    return receive_ || !accepted_.empty() || (parcel_ && parcel_->claimant);
  }

 private:
  void onHeader();
  void onMessage();
  void onBody();
  void bind(const MessagePtr& receive, const Frame& frame);
  void unpack(const Parcel& parcel, Message& receive);
  void repay(size_t bytes);

  const int rank_;
  const int peer_;
  Matcher& matcher_;
  Outbox& outbox_;

  Frame frame_;
  size_t headerRead_ = 0;
  Bytes unread_;  // The rest of the body. It lies in one of the next two.
  MessagePtr receive_;
  std::shared_ptr<Parcel> parcel_;

  std::unordered_map<uint64_t, MessagePtr> accepted_;
  size_t openOffers_ = 0;
  size_t charged_ = 0;  // Credit that the peer has spent and not been given back.
  size_t owed_ = 0;     // The part of it whose messages are delivered.
};

}  // namespace multiworld::transport
