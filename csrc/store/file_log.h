#pragma once

// The contents of a file store: an append-only log in the format of torch's FileStore, which can
// therefore share the file. This class does no I/O.
//
// An entry is a key and a value, each with a u32 length. The key "/k" sets k, and "-/k" deletes it.
// Each of our writes puts two more entries in front, which torch reads as deletions of keys
// that do not exist:
//
// - The marker is constant. An entry that a marker interrupts was left unfinished, and is skipped.
// - The condition has a digest of the value that the write expects. The write is ignored if the key
//   holds another value at that point of the log, so compare-and-set needs no exclusive lock. A
//   digest of the write follows, so that a condition whose writer died cannot apply to torch's next
//   entry. Last comes a nonce, which tells this file from a later one with the same contents.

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
  using Value = std::optional<std::string>;  // Nothing for a missing key.

  // Bytes to write over the start of an unfinished entry, after which torch skips it too. Every
  // reader finds the same patch, so any number of them may write it at any time.
  struct Patch {
    uint64_t offset;
    std::string bytes;
  };

  // Bytes that this file has at `offset`, and that no other file has there.
  struct Fingerprint {
    uint64_t offset = 0;
    std::string bytes;
  };

  // How much of a file isLog() needs.
  static constexpr size_t kHeadSize = 128;

  // Whether a file that begins with `head` was written by this class or by torch's FileStore.
  static bool isLog(std::string_view head);

  // Both return the bytes to append in one write.
  static std::string marker();
  static std::string write(const std::string& key, const Value& expected, const Value& desired);

  // Applies `bytes`, which follow end(). An incomplete last entry is left for the next call.
  void replay(std::string_view bytes);

  uint64_t end() const { return end_; }
  const Fingerprint& fingerprint() const { return fingerprint_; }  // Empty if only torch wrote.
  Value find(const std::string& key) const;
  std::vector<std::string> keys() const;

  // Whether the last write that was replayed met its condition.
  bool lastWriteApplied() const { return lastWriteApplied_; }

  // Torch knows no conditions. These keys' last writes were ignored, so torch would read wrong
  // values until the right ones are written again.
  const std::set<std::string>& misread() const { return misread_; }

  std::vector<Patch> takePatches();

 private:
  void apply(std::string_view key, std::string_view value, std::string_view entry);

  std::unordered_map<std::string, std::string> values_;
  uint64_t end_ = 0;
  std::string condition_;  // Of the next entry. Empty if it has none.
  Fingerprint fingerprint_;
  bool lastWriteApplied_ = false;
  std::set<std::string> misread_;
  std::vector<Patch> patches_;
};

}  // namespace multiworld::store
