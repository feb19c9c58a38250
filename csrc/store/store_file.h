#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/clock.h"
#include "store/file_log.h"

namespace multiworld::store {

// Reads and writes a file store (see file_log.h). Thread-safe.
//
// Callers take only a shared lock on the file, so a paused process blocks no other. The lock
// excludes torch's FileStore, which writes under an exclusive lock. On network file systems, where
// concurrent appends may overwrite each other, this class locks exclusively too.
//
// Each call opens the file anew, and a missing file is an empty store. A call throws Locked if it
// cannot get the lock by `deadline`, std::invalid_argument if the file is not a store, and
// std::system_error if I/O fails.
class StoreFile {
 public:
  using Value = FileLog::Value;

  struct Locked : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  // Returns the process-wide instance for `path`, so that the log is replayed only once.
  static std::shared_ptr<StoreFile> at(const std::string& path);

  explicit StoreFile(std::string path) : path_(std::move(path)) {}

  const std::string& path() const { return path_; }

  // Throws unless the file is a store. Takes no lock.
  void validate() const;

  // Atomically replaces the key's value with change(value), and returns the new value. `change` may
  // be called more than once.
  Value update(const std::string& key, const std::function<Value(const Value&)>& change,
               Time deadline);

  Value read(const std::string& key, Time deadline);

  // Like read, but takes no lock if the file has not changed since this process last used it.
  Value peek(const std::string& key, Time deadline);

  std::vector<std::string> keys(Time deadline);

 private:
  class Handle;

  bool continuesLog(const Handle& file, uint64_t inode) const;
  void catchUp(const Handle& file);
  void replayTo(const Handle& file, uint64_t end);
  bool append(const Handle& file, const std::string& bytes);
  void repair(const Handle& file);

  const std::string path_;

  std::mutex mutex_;  // Guards the fields below. Taken after the file's lock.
  FileLog log_;
  uint64_t inode_ = 0;
  // The last bytes replayed. With inode_ and the log's fingerprint, they reveal a replaced file.
  std::string tail_;
};

}  // namespace multiworld::store
