#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "transport/link.h"
#include "transport/matcher.h"
#include "transport/send_queue.h"

namespace multiworld::transport {

// Reads the frames from one peer (message.h). A message goes straight into the buffer of its
// receive, or into a temporary one if it is unexpected. Throws Fault for a mismatch or a corrupt
// frame.
class RecvQueue {
 public:
  RecvQueue(int rank, int peer, Matcher& matcher, SendQueue& sendQueue)
      : rank_(rank), peer_(peer), matcher_(matcher), sendQueue_(sendQueue) {}

  // Reads part or all of one frame. Returns whether anything moved.
  bool read(Link& link);

  // Hands `receive` the unexpected message that it has matched.
  void claim(UnexpectedMessage& unexpected, const MessagePtr& receive);

  // Sends an early CTS, if one is allowed, for a receive that has matched nothing yet.
  void sendEarlyCts(const Message& receive);

  // Whether a receive is matched with a message whose bytes have yet to come.
  bool isReceiving() const;

 private:
  // Where a message's data goes. Exactly one member is set.
  struct RecvTarget {
    MessagePtr receive{};
    std::shared_ptr<UnexpectedMessage> unexpected{};
  };

  void onHeader();
  void onEager();
  void onRts();
  void onBody();
  RecvTarget findTarget(bool dataFollows);
  void beginBody(RecvTarget target);
  void bind(Message& receive, const Frame& frame) const;
  void sendCts(uint64_t rtsId, const MessagePtr& receive);
  void deliver(Message& receive, const Frame& frame);

  const int rank_;
  const int peer_;
  Matcher& matcher_;
  SendQueue& sendQueue_;

  Frame frame_;
  size_t headerRead_ = 0;
  RecvTarget target_;
  Bytes unread_;  // The part of target_'s buffer that is still to be filled.

  std::unordered_map<uint64_t, RecvTarget> awaitingData_;  // By RTS id.
  std::optional<Frame> earlyCts_;                          // Sent for the peer's next RTS.
  bool hasOrphan_ = false;  // A message is buffered for an early CTS whose receive is gone.
  uint64_t nextRtsId_ = 0;
  size_t unansweredRts_ = 0;
  size_t creditUsed_ = 0;      // Credit that the peer has spent and not got back.
  size_t creditToReturn_ = 0;  // The part of creditUsed_ whose messages have been delivered.
};

}  // namespace multiworld::transport
