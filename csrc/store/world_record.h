#pragma once

// A world's entry in its store: one key, however many epochs the world has. Whether the members in
// a record are alive is decided by connecting to them, so a stale record is harmless.
//
// Release 0.3.0 overwrites a record that it cannot read, even that of a live world, but ignores
// trailing bytes. So a record is a body in format 1, which never changes, and a tail with the
// fields that came later. A new version of the tail only appends fields, and every release reads
// those that it knows.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "membership/joiners.h"
#include "membership/view.h"
#include "store/store.h"

namespace multiworld::store {

inline constexpr uint16_t kRecordFormat = 1;
inline constexpr uint16_t kRecordTailVersion = 1;
inline constexpr std::string_view kRecordPrefix = "multiworld/world/";
// Starts the key of a world's dial report (rendezvous/dial_reports.h).
inline constexpr std::string_view kDialReportPrefix = "multiworld/unreachable/";

struct WorldRecord {
  enum class State : uint8_t { kForming, kFormed, kClosing, kCount };

  State state{};
  MemberInfo root{};             // While forming: the bootstrap root's id, address and label.
  ViewPtr view{};                // Once formed.
  uint32_t waiting = 0;          // Once formed: the number of waiting newcomers, for display only.
  std::vector<Joiner> spares{};  // Once formed: in the order of admission. Their state is not kept.

  // The id of the bootstrap root, which identifies a world for its whole life.
  uint64_t generation() const { return view ? view->config.generation : root.id; }

  std::string encode() const;

  // Returns nullopt if `bytes` are not a record in a format that this release reads. If the
  // tail is missing or damaged, its fields keep their defaults.
  static std::optional<WorldRecord> decode(std::string_view bytes);
};

// Returns an error clause if `bytes` are a record of a later release, and an empty string
// otherwise. Such a record is never overwritten, because there is no way to tell whether its world
// is alive.
std::string describeNewerRecord(std::string_view bytes);

std::string recordKey(const std::string& world);

// A newcomer marks a formed record to ask whether its world lives (rendezvous/loopback_query.h).
// The mark is in the tail, so a record of release 0.3.0 cannot have it. decode() ignores it.
std::string queriedRecord(std::string bytes);
bool isQueried(std::string_view bytes);

// A record in the state kClosing, which makes a new world of the same name wait.
std::string closingRecord(uint64_t nonce);

// Erases the record if it still equals `bytes`. Stores have no compare-and-delete, so the record is
// first replaced with a closing one. This also erases the world's dial report, which a member that
// was killed while it joined may have left behind.
void eraseRecord(Store& store, const std::string& world, const std::string& bytes);

}  // namespace multiworld::store
