#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "transport/link.h"
#include "transport/matcher.h"
#include "transport/send_queue.h"

namespace multiworld::transport {

// Reads the frames from one peer (message.h), and puts each message straight into its receive, or
// aside if there is none yet. Throws Fault for a message that does not fit and for corrupt frames.
class RecvQueue {
 public:
  RecvQueue(int rank, int peer, Matcher& matcher, SendQueue& outbox)
      : rank_(rank), peer_(peer), matcher_(matcher), outbox_(outbox) {}

  // Reads within one frame. Returns whether anything moved.
  bool read(Link& link);

  // Gives `receive` the parcel that the matcher found for it.
  void claim(const UnexpectedMessage& parcel, const MessagePtr& receive);

  // For a receive that has found no parcel.
  void invite(const Message& receive);

  // Whether a receive is matched with a message whose bytes have yet to come.
  bool isReceiving() const;

 private:
  // Where the bytes of a message go: to one of the two.
  struct RecvTarget {
    MessagePtr receive{};
    std::shared_ptr<UnexpectedMessage> parcel{};
  };

  void onHeader();
  void onEager();
  void onOffer();
  void onBody();
  RecvTarget findLanding(bool comesAnyway);
  void beginBody(RecvTarget landing);
  void bind(Message& receive, const Frame& frame) const;
  void accept(uint64_t offer, const MessagePtr& receive);
  void deliver(Message& receive, const Frame& frame);

  const int rank_;
  const int peer_;
  Matcher& matcher_;
  SendQueue& outbox_;

  Frame frame_;
  size_t headerRead_ = 0;
  RecvTarget landing_;
  Bytes unread_;  // The rest of the body, in landing_.

  std::unordered_map<uint64_t, RecvTarget> accepted_;
  std::optional<Frame> invitation_;  // For the next offer.
  bool holdsInvited_ = false;        // A parcel was invited by a receive that has gone.
  uint64_t nextOffer_ = 0;
  size_t openOffers_ = 0;
  size_t charged_ = 0;  // Credit that the peer has spent and not been given back.
  size_t owed_ = 0;     // The part of it whose messages are delivered.
};

}  // namespace multiworld::transport
