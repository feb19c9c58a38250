#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include "transport/link.h"
#include "transport/message.h"

namespace multiworld::transport {

// Writes the frames for one peer (message.h). A send finishes once its last byte is written.
class SendQueue {
 public:
  explicit SendQueue(int peer) : peer_(peer) {}

  // Whether a message of this size would be sent eagerly if there were more credit.
  bool lacksCreditFor(size_t bytes) const {
    return bytes <= kEagerLimit && bytes + kMessageCharge > credit_;
  }

  void send(MessagePtr message);

  // The RecvQueue calls these to send a frame without a body, and to pass on those that it reads.
  void sendControl(const Frame& frame) { queue_.push_back({frame, nullptr}); }
  void onCts(uint64_t rtsId);
  void onCredit(uint64_t bytes);
  void onEarlyCts(const Frame& earlyCts);

  // Writes part or all of one frame. Returns whether anything moved.
  bool write(Link& link);

  bool hasFrames() const { return !queue_.empty(); }

  // Whether a send has data left to write.
  bool isSending() const;
  bool isAwaitingCts() const { return !awaitingCts_.empty(); }

 private:
  struct Queued {
    Frame frame;
    MessagePtr body;
  };

  void start(MessagePtr message);
  void queueData(uint64_t rtsId, MessagePtr message);

  const int peer_;
  size_t credit_ = kCreditWindow;
  std::deque<Queued> queue_;
  size_t written_ = 0;  // Bytes of queue_.front() written so far.
  std::unordered_map<uint64_t, Queued> awaitingCts_;
  std::optional<Frame> earlyCts_;  // Received for an RTS that has not been sent yet.
  uint64_t nextRtsId_ = 0;
  std::deque<MessagePtr> backlog_;  // Sends that wait because awaitingCts_ is full.
};

}  // namespace multiworld::transport
