#include "control/record.h"

#include "base/wire.h"

namespace multiworld::control {

std::string recordKey(const std::string& world) {
  return "multiworld/world/" + world;
}

std::string encodeRecord(const Card& founder) {
  return encode(kRecordFormat, founder.id, founder.ip, founder.port);
}

std::optional<Card> decodeRecord(std::string_view bytes) {
  try {
    Reader in(bytes);
    if (in.get<uint16_t>() != kRecordFormat) return std::nullopt;
    Card founder;
    in.into(founder.id, founder.ip, founder.port);
    return founder;
  } catch (const ProtocolError&) {
    return std::nullopt;
  }
}

void eraseRecord(Store& store, const std::string& world, const Card& founder) {
  const std::string key = recordKey(world);
  if (store.isReachable() && store.read(key) == encodeRecord(founder)) store.erase(key);
}

}  // namespace multiworld::control
