#pragma once

// The contents of a file store: an append-only log in the format of torch's FileStore, which can
// therefore share the file. This class does no I/O.
//
// An entry is a key and a value, each with a u32 length. The key "/k" sets k, and "-/k" deletes it.
// Each of our writes puts two more entries in front, which torch reads as deletions of keys
// that do not exist:
//
//   marker     Constant bytes. An entry that a marker interrupts was left unfinished, and is
//   skipped. condition  A digest of the value that the write expects. The write is ignored if the
//   key holds
//              another at that point of the log, so compare-and-set needs no exclusive lock.

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace multiworld::control {

class FileLog {
 public:
  using Value = std::optional<std::string>;  // Nothing for a missing key.

  // Bytes to write over the start of an unfinished entry, after which torch skips it too. Every
  // reader finds the same patch, so any number of them may write it at any time.
  struct Patch {
    uint64_t offset;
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
  Value find(const std::string& key) const;
  std::vector<std::string> keys() const;

  // Whether the last write that was replayed met its condition.
  bool lastWriteApplied() const { return lastWriteApplied_; }

  // Torch knows no conditions. These keys' last writes were ignored, so torch would read wrong
  // values until the right ones are written again.
  const std::set<std::string>& misread() const { return misread_; }

  std::vector<Patch> takePatches();

 private:
  void apply(std::string_view key, std::string_view value);

  std::unordered_map<std::string, std::string> values_;
  uint64_t end_ = 0;
  std::string condition_;  // Of the next entry. Empty if it has none.
  bool lastWriteApplied_ = false;
  std::set<std::string> misread_;
  std::vector<Patch> patches_;
};

}  // namespace multiworld::control
