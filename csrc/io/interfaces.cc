#include "io/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <strings.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "io/address.h"

namespace multiworld {
namespace {

std::string usableIp(const ifaddrs& entry, int family) {
  const sockaddr* address = entry.ifa_addr;
  if (address == nullptr || std::cmp_not_equal(address->sa_family, family)) return "";
  if ((entry.ifa_flags & IFF_UP) == 0) return "";
  if (family == AF_INET) return Address(address, sizeof(sockaddr_in)).ip();
  // A link-local address needs a scope, which means nothing on another host.
  if (IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr)) return "";
  return Address(address, sizeof(sockaddr_in6)).ip();
}

class InterfacePattern {
 public:
  // The position in the list, and whether only a prefix matched. Lower is better.
  using Match = std::pair<size_t, bool>;

  explicit InterfacePattern(std::string_view text)
      : excludes_(consume(text, '^')), isExact_(consume(text, '=')) {
    while (!text.empty()) {
      std::string_view entry = text.substr(0, text.find(','));
      text.remove_prefix(std::min(text.size(), entry.size() + 1));
      while (consume(entry, ' ')) continue;
      while (entry.ends_with(' ')) entry.remove_suffix(1);
      if (!entry.empty()) entries_.push_back(entry);
    }
  }

  std::optional<Match> match(const std::string& name) const {
    for (size_t index = 0; index < entries_.size(); ++index) {
      const std::string_view entry = entries_[index];
      const bool isPrefix = name.size() > entry.size();
      if (name.size() < entry.size() || (isExact_ && isPrefix)) continue;
      if (strncasecmp(name.c_str(), entry.data(), entry.size()) != 0) continue;
      return excludes_ ? std::nullopt : std::optional(Match(index, isPrefix));
    }
    return excludes_ ? std::optional(Match()) : std::nullopt;
  }

 private:
  static bool consume(std::string_view& text, char first) {
    if (!text.starts_with(first)) return false;
    text.remove_prefix(1);
    return true;
  }

  const bool excludes_;
  const bool isExact_;
  std::vector<std::string_view> entries_;
};

}  // namespace

std::vector<Interface> listInterfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throwErrno("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);

  std::vector<Interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      auto known = std::ranges::find(found, std::string_view(entry->ifa_name), &Interface::name);
      if (known == found.end()) known = found.insert(known, {entry->ifa_name});
      if (known->ip.empty()) known->ip = usableIp(*entry, family);
    }
  }
  return found;
}

std::vector<Interface> selectInterfaces(const std::vector<Interface>& all,
                                        std::string_view pattern) {
  const InterfacePattern parsed(pattern);
  std::map<std::tuple<bool, InterfacePattern::Match, bool>, std::vector<Interface>> ranked;
  const auto isWholeName = [&](size_t entry) {
    return std::ranges::any_of(all, [&](const Interface& interface) {
      return parsed.match(interface.name) == InterfacePattern::Match(entry, false);
    });
  };
  for (const Interface& interface : all) {
    const auto match = parsed.match(interface.name);
    if (!match || (match->second && isWholeName(match->first))) continue;
    ranked[{interface.ip.empty(), *match, isLoopback(interface.ip)}].push_back(interface);
  }
  return ranked.empty() ? std::vector<Interface>() : ranked.begin()->second;
}

std::string describeNoInterface(const std::vector<Interface>& all, std::string_view pattern) {
  std::string valid;
  for (const auto& [name, ip] : all) {
    if (!ip.empty()) valid += concat(valid.empty() ? "" : ", ", printable(name), " (", ip, ")");
  }
  return concat("no network interface ", quote(pattern), " is up; the valid ones are ", valid);
}

}  // namespace multiworld
