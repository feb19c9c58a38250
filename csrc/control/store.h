#pragma once

#include <string>

namespace multiworld::control {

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
};

}  // namespace multiworld::control
