#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>

namespace multiworld::store {

// Torch's stores have no non-blocking read, so compare_set with this expected value serves as one.
// No key holds the value, so nothing changes. The result is the key's value, or this one if the key
// is missing.
inline constexpr std::string_view kNoValue = "multiworld: no value";

// `multiworld store` sets this key to show that no member hosts the store.
inline constexpr std::string_view kStandaloneKey = "multiworld/standalone";

// A store cannot answer now, but may later.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The key-value store used for rendezvous. No call waits for a key, but any call may block on a
// frozen store, so calls are made through a StoreWorker.
//
// A call throws JoinError for a permanent failure, and another exception if a retry may succeed.
class Store {
 public:
  virtual ~Store() = default;

  // Returns an empty string if the key is missing.
  virtual std::string read(const std::string& key) = 0;

  // Compare-and-set. An empty `expected` matches a missing key.
  virtual void replace(const std::string& key, const std::string& expected,
                       const std::string& desired) = 0;

  virtual void erase(const std::string& key) = 0;

  // The read of a periodic check. It fails within seconds if the store is lost, and where it can it
  // takes no lock that the program or another process needs.
  virtual std::string peek(const std::string& key) { return read(key); }

  // Says that checks will follow, so the store should keep a connection open for them.
  virtual void keepConnection() {}

  // A probe to make before a best-effort call, because in some stores a failed call is slow or logs
  // a stack trace.
  virtual bool isReachable() { return true; }

  // True only if the store is known not to be hosted by a member of any world.
  virtual bool isStandalone() { return false; }

  // The address at which the store may be restarted, without its keys, after a loss. Empty if the
  // store cannot be restarted.
  virtual std::string restartAddress() const { return ""; }

  // Names the store in the log. Worlds with the same location share their periodic checks. Empty
  // for a store that needs none, since only this process can use it or end it. Thread-safe.
  virtual std::string location() const { return restartAddress(); }

  // False if this object cannot use a store that comes back after a loss. Thread-safe.
  virtual bool canReconnect() const { return true; }

  // A clause that says what to check if nothing answers at the store's address. May be empty.
  virtual std::string remedy() const { return ""; }

  // Whether this object has started the store's server, on loopback only. Thread-safe.
  virtual bool isHostedOnLoopback() const { return false; }

  // Whether this process serves the store on a port, by any means. Thread-safe.
  virtual bool isServedHere() const { return *hosted; }

  // Called when a worker has run out of tasks, first at the end of the join. The store may close
  // its connection.
  virtual void onIdle() {}

  // Serializes calls, because the join's worker may overlap with the world's.
  std::mutex mutex;

  // Whether this object runs the store's server. The server may then be slow but not frozen, and
  // its port stays bound until this object is destroyed. The flag is shared so that it can be read
  // during that destruction.
  const std::shared_ptr<std::atomic<bool>> hosted = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace multiworld::store
