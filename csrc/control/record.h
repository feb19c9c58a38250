#pragma once

// What a world keeps in its store: one key, which says where its rank 0 listens. It is only a hint.
// Whether that member is alive is settled by dialing it, so leftovers do no harm.

#include <optional>
#include <string>
#include <string_view>

#include "control/store.h"
#include "membership/view.h"

namespace multiworld::control {

inline constexpr uint16_t kRecordFormat = 1;

std::string recordKey(const std::string& world);

std::string encodeRecord(const Card& founder);

// Fills the id, IP address and port. Nothing if the bytes are of no format that this release reads.
std::optional<Card> decodeRecord(std::string_view bytes);

// Removes `founder`'s record. Stores have no atomic compare-and-delete, so on rare occasions this
// removes a successor's instead, who then writes it again.
void eraseRecord(Store& store, const std::string& world, const Card& founder);

}  // namespace multiworld::control
