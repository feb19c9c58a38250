#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/per_process.h"

namespace multiworld {

template <typename T>
struct SharedByKeyTable {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<T>> entries;
};

// Returns this process's T for `key`, which lives as long as someone holds it. If there is none,
// returns what `make` returns, which may be null. `make` runs under the lock of all keys.
template <typename T>
std::shared_ptr<T> sharedByKey(const std::string& key, const auto& make) {
  SharedByKeyTable<T>* const table = perProcess<SharedByKeyTable<T>>;
  const std::lock_guard lock(table->mutex);
  std::erase_if(table->entries, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<T>& known = table->entries[key];
  std::shared_ptr<T> shared = known.lock();
  if (!shared) known = shared = make();
  return shared;
}

}  // namespace multiworld
