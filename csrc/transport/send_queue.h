#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include "transport/link.h"
#include "transport/message.h"

namespace multiworld::transport {

// The frames on their way to one peer (message.h). A send finishes when its last byte is in the
// link.
class SendQueue {
 public:
  explicit SendQueue(int peer) : peer_(peer) {}

  // Whether a message of this size would be offered only for lack of credit.
  bool lacksCreditFor(size_t bytes) const {
    return bytes <= kEagerLimit && bytes + kMessageCharge > credit_;
  }

  void send(MessagePtr message);

  // For the RecvQueue: a frame with no body to send, and the kinds of frame that it has received.
  void reply(const Frame& frame) { queue_.push_back({frame, nullptr}); }
  void onAccept(uint64_t offer);
  void onCredit(uint64_t bytes);
  void onInvite(const Frame& invitation);

  // Returns whether anything moved.
  bool write(Link& link);

  bool hasFrames() const { return !queue_.empty(); }

  // Whether a send has bytes left to write, and whether one waits for the peer to accept it.
  bool isSending() const;
  bool isOffering() const { return !offered_.empty(); }

 private:
  struct Queued {
    Frame frame;
    MessagePtr body;
  };

  void start(MessagePtr message);
  void queueData(uint64_t offer, MessagePtr message);

  const int peer_;
  size_t credit_ = kCreditWindow;
  std::deque<Queued> queue_;
  size_t written_ = 0;  // Of the front of queue_.
  std::unordered_map<uint64_t, Queued> offered_;
  std::optional<Frame> invitation_;  // For an offer that is not made yet.
  uint64_t nextOffer_ = 0;
  std::deque<MessagePtr> held_;  // Only while offered_ is full.
};

}  // namespace multiworld::transport
