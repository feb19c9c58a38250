#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

namespace multiworld::store {

// Torch's stores have no read that does not wait for the key. But compare_set with a value that no
// key holds changes nothing, and returns what the key holds, or that value if it is missing.
inline constexpr std::string_view kNoValue = "multiworld: no value";

// `multiworld store` sets this key.
inline constexpr std::string_view kStandaloneKey = "multiworld/standalone";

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

  // Whether it is known that no member of any world hosts this store.
  virtual bool isStandalone() { return false; }

  // Where the store may be started again, empty, after it was lost. Empty if that cannot happen.
  virtual std::string revivableAt() const { return ""; }

  // The port of a TCP store that torch or the program has made, which may be served by this
  // process. 0 for other stores.
  virtual uint16_t givenPort() const { return 0; }

  // No call is coming for a while, so whatever serves only calls can go.
  virtual void rest() {}

  // Held by whoever makes calls: a join's last may overlap with its world's first.
  std::mutex turn;

  // Whether this process serves the store. Then it may be slow but is not frozen, and its port is
  // free only once the last call has ended. The flag may be kept without keeping the store.
  const std::shared_ptr<std::atomic<bool>> hosted = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace multiworld::store
