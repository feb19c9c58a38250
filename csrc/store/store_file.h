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

// Reads and writes a file store (file_log.h). Any thread may use it.
//
// Its users hold only a shared lock on the file, so one that is paused holds up no other. That lock
// excludes torch's FileStore, which writes under an exclusive one. On network file systems, where
// concurrent appends may overwrite each other, the lock is exclusive here too.
//
// The file is opened for each call, and a missing file is an empty store. A call throws Locked if
// it cannot have the lock by `deadline`, std::invalid_argument if the file is no store, and
// std::system_error.
class StoreFile {
 public:
  using Value = FileLog::Value;

  struct Locked : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  // One object serves all the users of a path in this process, so the log is replayed once.
  static std::shared_ptr<StoreFile> at(const std::string& path);

  explicit StoreFile(std::string path) : path_(std::move(path)) {}

  const std::string& path() const { return path_; }

  // Throws unless the file is a store. It takes no lock.
  void validate() const;

  // Atomically replaces the key's value with what `change` makes of it, and returns the result.
  // `change` may be called more than once.
  Value update(const std::string& key, const std::function<Value(const Value&)>& change,
               Time deadline);

  Value read(const std::string& key, Time deadline);
  std::vector<std::string> keys(Time deadline);

 private:
  class Handle;

  void catchUp(const Handle& file);
  void replayTo(const Handle& file, uint64_t end);
  bool append(const Handle& file, const std::string& bytes);
  void repair(const Handle& file);

  const std::string path_;

  std::mutex mutex_;  // Guards the rest. It is taken after the file's lock.
  FileLog log_;
  uint64_t inode_ = 0;
  // Those before log_.end(). With inode_ and the log's fingerprint, they show a replaced file.
  std::string lastBytes_;
};

}  // namespace multiworld::store
