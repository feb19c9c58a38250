#pragma once

// The contents of a file store: an append-only log in the format of torch's FileStore, so that the
// two can share a file. This class does no I/O.
//
// An entry is a key and a value, each with a u32 length. The key "/k" sets k, and "-/k" deletes it.
// Each of our writes is preceded by two more entries, which torch reads as deletions of keys that
// do not exist:
//
// - The marker is a constant. An entry that a marker interrupts is a torn write, and is skipped.
// - The condition holds a digest of the value that the write expects. The write is ignored if the
//   key has another value at that point of the log, so compare-and-set needs no exclusive lock. A
//   digest of the write itself follows, so that a condition whose writer died cannot apply to
//   torch's next entry. Last comes a nonce, which distinguishes this file from a replacement with
//   the same contents.

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace multiworld::store {

class FileLog {
 public:
  using Value = std::optional<std::string>;  // Empty for a missing key.

  // Bytes that overwrite the start of a torn entry so that torch skips it too. Every reader
  // computes the same patch, so any number of them may write it at any time.
  struct Patch {
    uint64_t offset;
    std::string bytes;
  };

  // Bytes at `offset` that are unique to this file. They reveal that a file has been replaced.
  struct Fingerprint {
    uint64_t offset = 0;
    std::string bytes;
  };

  // The number of leading bytes that isLog() needs.
  static constexpr size_t kHeadSize = 128;

  // Whether a file that begins with `head` was written by this class or by torch's FileStore.
  static bool isLog(std::string_view head);

  // These return bytes that must be appended with a single write(2).
  static std::string marker();
  static std::string write(const std::string& key, const Value& expected, const Value& desired);

  // Applies the bytes that follow offset end(). An incomplete last entry is left for the next call.
  void replay(std::string_view bytes);

  uint64_t end() const { return end_; }
  const Fingerprint& fingerprint() const { return fingerprint_; }  // Empty if only torch wrote.
  Value find(const std::string& key) const;
  std::vector<std::string> keys() const;

  // Whether the last write that was replayed met its condition.
  bool lastWriteApplied() const { return lastWriteApplied_; }

  // The keys whose last write failed its condition. Torch ignores conditions, so it would read
  // wrong values until the right ones are written again.
  const std::set<std::string>& keysToRepair() const { return keysToRepair_; }

  std::vector<Patch> takePatches();

 private:
  void apply(std::string_view key, std::string_view value, std::string_view entry);

  std::unordered_map<std::string, std::string> values_;
  uint64_t end_ = 0;
  std::string condition_;  // The next entry's condition, or empty if it has none.
  Fingerprint fingerprint_;
  bool lastWriteApplied_ = false;
  std::set<std::string> keysToRepair_;
  std::vector<Patch> patches_;
};

}  // namespace multiworld::store
