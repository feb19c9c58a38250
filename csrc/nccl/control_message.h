#pragma once

// Control messages between the NCCL engines of one epoch's members. They travel as small
// point-to-point messages of the host engine.

#include <climits>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "host/engine.h"

namespace multiworld::nccl {

// The messages' tags, from the range that is closed to users. The values are part of the wire
// protocol.
enum class Topic : int {  // NOLINT(performance-enum-size): a tag.
  kPeerInfo = INT_MIN,
  kUniqueId,
  kHosts,
  kPairPeerInfo,
  kPairUniqueId,
  kCollective,
  kSend,
  kReceive,
  kSendAck,
  kReceiveAck,
  kSplitSum,
  kVerifiedCount,
  kEnd,
};

static_assert(static_cast<int>(Topic::kEnd) <= transport::kLowestUserTag);

// A message that owns its buffer, so that its creator may drop it while it is pending.
template <typename Item>
  requires std::has_unique_object_representations_v<Item>
class ControlMessage : public transport::Message {
 public:
  using Ptr = std::shared_ptr<ControlMessage>;

  // The span stays valid, because moving a vector does not move its elements.
  ControlMessage(bool outgoing, int peer, Topic topic, std::vector<Item> items)
      : Message(outgoing, peer, static_cast<int>(topic), DType::kOpaque,
                std::as_writable_bytes(std::span(items))),
        items_(std::move(items)) {}

  static void send(host::Engine& host, int peer, Topic topic, std::vector<Item> items) {
    host.post(std::make_shared<ControlMessage>(true, peer, topic, std::move(items)), kForever);
  }

  // Posts a receive. If `peer` leaves without sending the message, the host engine revokes the
  // epoch.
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
