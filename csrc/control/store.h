#pragma once

#include <string>
#include <string_view>

namespace multiworld::control {

// Torch's stores have no read that does not wait for the key. But compare_set with a value that no
// key holds changes nothing, and returns what the key holds, or that value if it is missing.
inline constexpr std::string_view kNoValue = "multiworld: no value";

// The key-value store where members meet. No call waits for a key, but any may block on a frozen
// store, so only disposable threads make them.
//
// A call throws JoinError if trying again cannot help, and anything else if it may.
class Store {
 public:
  virtual ~Store() = default;

  // Empty if there is no such key.
  virtual std::string read(const std::string& key) = 0;

  // Writes `desired` if the key holds `expected`, where empty means absent.
  virtual void replace(const std::string& key, const std::string& expected,
                       const std::string& desired) = 0;

  virtual void erase(const std::string& key) = 0;

  // Asked before a call that is only a courtesy, by stores whose failures are costly or noisy.
  virtual bool isReachable() { return true; }

  // No call is coming for a while, so whatever serves only calls can go.
  virtual void rest() {}
};

}  // namespace multiworld::control
