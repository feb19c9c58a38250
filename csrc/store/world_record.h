#pragma once

// What a world keeps in its store: one key, however many epochs it has. Whether the members that it
// names are alive is settled by dialing them, so leftovers do no harm.

#include <optional>
#include <string>
#include <string_view>

#include "membership/view.h"
#include "store/store.h"

namespace multiworld::store {

inline constexpr uint16_t kRecordFormat = 1;
inline constexpr std::string_view kRecordPrefix = "multiworld/world/";

struct WorldRecord {
  enum class State : uint8_t { kForming, kFormed, kClosing, kCount };

  State state{};
  MemberInfo founder{};  // While forming: its id, IP address and port.
  ViewPtr view{};        // Once formed.
  uint32_t waiting = 0;  // Once formed: a hint, for people.

  // The id of the founder, which a world keeps for life.
  uint64_t generation() const { return view ? view->config.generation : founder.id; }

  std::string encode() const;

  // Nothing if the bytes are of no format that this release reads.
  static std::optional<WorldRecord> decode(std::string_view bytes);
};

// If `bytes` are a record of a later release, a clause that says so; otherwise empty. Whether its
// world lives cannot be found out, so such a record is never overwritten.
std::string describeNewerRecord(std::string_view bytes);

std::string recordKey(const std::string& world);

// Removes the record, if the store still holds `bytes`. Stores have no compare-and-delete, so it is
// first marked as closing, which a successor waits out.
void eraseRecord(Store& store, const std::string& world, const std::string& bytes);

}  // namespace multiworld::store
