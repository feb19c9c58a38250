#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "transport/message.h"

namespace multiworld::transport {

// Pairs messages with receives by source and tag, oldest first on both sides.
class Matcher {
 public:
  struct Early {
    int source = 0;
    std::shared_ptr<UnexpectedMessage> parcel;
  };

  // The oldest waiting message that `receive` matches. If there is none, the parcel is null and
  // `receive` waits here.
  Early post(const MessagePtr& receive);

  // The oldest waiting receive for a message, or null.
  MessagePtr match(int source, int tag);

  // Keeps a message for which match() found nothing.
  void keep(int source, std::shared_ptr<UnexpectedMessage> parcel);

  // Takes `receive` back. False if it is not waiting here.
  bool withdraw(const Message& receive);

  // Whether a receive that names exactly `source`, which may be kAnySource, is waiting.
  bool awaits(int source) const;

  // The source of each waiting message with `tag`.
  std::vector<int> sourcesOf(int tag) const;

 private:
  // Keyed by tag, source and age, so that the oldest match is one search away.
  template <typename T>
  using Table = std::map<std::tuple<int, int, uint64_t>, T>;

  Table<MessagePtr> receives_;
  Table<std::shared_ptr<UnexpectedMessage>> parcels_;
  uint64_t age_ = 0;
};

}  // namespace multiworld::transport
