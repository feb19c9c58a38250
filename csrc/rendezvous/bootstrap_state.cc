#include "rendezvous/bootstrap_state.h"

#include "base/text.h"

namespace multiworld::rendezvous {

std::string StatedSettings::conflictWith(const StatedSettings& world) const {
  if (maxSize != 0 && world.maxSize != 0 && maxSize != world.maxSize) {
    return concat("its max_size is ", world.maxSize, ", but this process asks for ", maxSize);
  }
  if (keepRanks && world.keepRanks && *keepRanks != *world.keepRanks) {
    return concat("its keep_ranks is ", *keepRanks ? "False" : "True",
                  ", but this process asks for ", *keepRanks ? "True" : "False");
  }
  return "";
}

std::string StatedSettings::conflictWith(const WorldConfig& world) const {
  return conflictWith(StatedSettings{world.maxSize, world.keepRanks});
}

void StatedSettings::merge(const StatedSettings& other) {
  if (maxSize == 0) maxSize = other.maxSize;
  if (!keepRanks) keepRanks = other.keepRanks;
}

void StatedSettings::write(Writer& out) const {
  out.put(maxSize, keepRanks.has_value(), keepRanks.value_or(false));
}

StatedSettings StatedSettings::read(Reader& in) {
  StatedSettings stated{readMaxSize(in, 1)};
  const bool statesKeepRanks = in.get<bool>();
  const bool keepRanks = in.get<bool>();
  if (statesKeepRanks) stated.keepRanks = keepRanks;
  return stated;
}

}  // namespace multiworld::rendezvous
