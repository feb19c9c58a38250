#pragma once

// What the NCCL engines of one epoch tell each other, as small messages of the host engine.

#include <climits>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "host/engine.h"

namespace multiworld::nccl {

// The version of what follows. Release 0.3.0 has version 1, and does not announce it.
inline constexpr uint8_t kProtocol = 2;

// Tags that users may not use. The numbers are part of the wire protocol.
enum class Topic : int {  // NOLINT(performance-enum-size): a tag.
  kIntroduction = INT_MIN,

  // Only a member with protocol 1 sends these seven.
  kOldUniqueId,
  kOldCollective,
  kOldSend,
  kOldReceive,
  kOldSendRan,
  kOldReceiveRan,
  kOldTally,

  kUniqueId,
  kHosts,
  kPairIntroduction,
  kPairUniqueId,
  kCollective,
  kSend,
  kReceive,
  kSendRan,
  kReceiveRan,
  kSplitSum,
  kTally,
  kEnd,
};

static_assert(static_cast<int>(Topic::kEnd) <= transport::kLowestUserTag);

// A message that owns its bytes, so that it may be dropped while it is pending.
template <typename Item>
  requires std::has_unique_object_representations_v<Item>
class ControlMessage : public transport::Message {
 public:
  using Ptr = std::shared_ptr<ControlMessage>;

  // Moving a vector leaves its elements where they are.
  ControlMessage(bool outgoing, int peer, Topic topic, std::vector<Item> items)
      : Message(outgoing, peer, static_cast<int>(topic), DType::kOpaque,
                std::as_writable_bytes(std::span(items))),
        items_(std::move(items)) {}

  static void send(host::Engine& host, int peer, Topic topic, std::vector<Item> items) {
    host.post(std::make_shared<ControlMessage>(true, peer, topic, std::move(items)), kForever);
  }

  // If `peer` leaves without having sent it, the host engine revokes the epoch.
  static Ptr expect(host::Engine& host, int peer, Topic topic, size_t count = 1) {
    auto message = std::make_shared<ControlMessage>(false, peer, topic, std::vector<Item>(count));
    host.post(message, kForever);
    return message;
  }

  const std::vector<Item>& items() const { return items_; }
  const Item& body() const { return items_.front(); }

 private:
  std::vector<Item> items_;
};

}  // namespace multiworld::nccl
