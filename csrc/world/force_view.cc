// The methods of World that move it to an epoch whose members the caller names.

#include <algorithm>
#include <cstring>

#include "base/crypto.h"
#include "world/world.h"

namespace multiworld {
namespace {

std::string toHex(std::string_view bytes) {
  std::string text;
  for (const uint8_t byte : bytes) text += concat(std::hex, byte >> 4, byte & 15);
  return text;
}

std::string fromHex(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  if (text.size() % 2 != 0 || text.find_first_not_of(kDigits) != std::string_view::npos) {
    throw ProtocolError("it is not hexadecimal");
  }
  std::string bytes;
  for (size_t at = 0; at < text.size(); at += 2) {
    bytes += static_cast<char>(kDigits.find(text[at]) << 4 | kDigits.find(text[at + 1]));
  }
  return bytes;
}

// No store holds a record of such a view, so its arbiter is the majority.
View viewOf(const std::vector<std::string>& handles) {
  View view{0, {}, {0, Arbiter::kMajority}};
  for (const std::string& handle : handles) {
    try {
      const std::string bytes = fromHex(handle);
      Reader in(bytes);
      if (in.get<uint16_t>() != net::kProtocolVersion) throw ProtocolError("its release differs");
      view.epoch = std::max(view.epoch, in.get<uint64_t>() + 1);
      MemberInfo info = MemberInfo::read(in);
      if (view.rankOf(info.id) >= 0) throw ProtocolError("it is listed twice");
      view.members.push_back(std::move(info));
    } catch (const ProtocolError& error) {
      throw std::invalid_argument(concat("handle ", view.size(), " is no good: ", error.what()));
    }
  }
  return view;
}

}  // namespace

std::string World::handle() const {
  const auto current = epoch();
  Writer out;
  current->view().members[current->rank()].write(
      out.put(net::kProtocolVersion, current->view().epoch));
  return toHex(out.take());
}

void World::reconfigure(uint64_t uuid, const std::vector<std::string>& handles, Duration timeout,
                        const Interrupt& interrupt) {
  View view = viewOf(handles);
  if (!membership_ || std::ranges::count(handles, handle()) == 0) {
    throw std::invalid_argument("the handles must include this member's current one");
  }
  if (const std::lock_guard lock(mutex_); std::exchange(lastUuid_, uuid) == uuid) {
    throw std::invalid_argument(concat("the uuid ", uuid, " has been used already"));
  }
  forceView(std::move(view), uuid, timeout, interrupt);
}

void World::shrink(const std::vector<int64_t>& excluded, Duration timeout,
                   const Interrupt& interrupt) {
  const auto current = epoch();
  const View& before = current->view();
  View view{before.epoch + 1, {}, {0, Arbiter::kMajority}};
  for (int rank = 0; rank < before.size(); ++rank) {
    if (std::ranges::count(excluded, rank) == 0) view.members.push_back(before.members[rank]);
  }
  if (!membership_ || view.rankOf(before.members[current->rank()].id) < 0) {
    throw std::invalid_argument("a member cannot exclude itself");
  }
  forceView(std::move(view), before.config.generation, timeout, interrupt);
}

// No arbiter has chosen this view. Its generation is therefore a hash of the view, so that only
// members that were given the same view can connect to each other.
void World::forceView(View view, uint64_t salt, Duration timeout, const Interrupt& interrupt) {
  Writer out;
  view.write(out.put(salt));
  std::memcpy(&view.config.generation, sha256(out.take()).data(), sizeof(uint64_t));

  changeMembers([&] {
    membership_->installView(std::make_shared<const View>(view));
    if (const auto failure = startAndConnectEpoch(view, deadlineIn(timeout), interrupt)) {
      throw RegroupError(concat("world ", quote(name_), " was not reconfigured: ", *failure));
    }
  });
}

}  // namespace multiworld
