#include "store/file_log.h"

#include <stdexcept>
#include <utility>

#include "base/crypto.h"
#include "base/wire.h"

namespace multiworld::store {
namespace {

using std::string_view_literals::operator""sv;

constexpr char kDeletion = '-';
constexpr std::string_view kConditionKey = "-if";

// The first entry of a file that torch has made.
constexpr std::string_view kTorchStart = "\x09\0\0\0refcount/"sv;

// A marker is found by its value, because a patch may overwrite its first bytes.
constexpr std::string_view kMarkerKey = "-multiworld 1";
constexpr std::string_view kMarkerValue = "\xff\x8c\x3e\xd1\x67\xb2\x05\xfa\x49\xe8\x9d\xfe";
constexpr size_t kMarkerLead = 2 * sizeof(uint32_t) + kMarkerKey.size();
constexpr size_t kMarkerSize = kMarkerLead + kMarkerValue.size();

constexpr size_t kDigestSize = 32;
constexpr size_t kNone = std::string_view::npos;

// The offset of the first marker that starts after `offset`.
size_t markerAfter(std::string_view bytes, size_t offset) {
  const size_t found = bytes.find(kMarkerValue, offset + 1 + kMarkerLead);
  return found == kNone ? kNone : found - kMarkerLead;
}

// Removes one length-prefixed field from the front of `bytes`, if the field is complete.
std::optional<std::string_view> takeField(std::string_view& bytes) {
  if (bytes.size() < sizeof(uint32_t)) return std::nullopt;
  const size_t size = Reader(bytes).get<uint32_t>();
  if (size > bytes.size() - sizeof(uint32_t)) return std::nullopt;
  const std::string_view field = bytes.substr(sizeof(uint32_t), size);
  bytes.remove_prefix(sizeof(uint32_t) + size);
  return field;
}

bool isKey(std::string_view key) {
  return key.starts_with('/') || key.starts_with(kDeletion) || key == "refcount/" ||
         key == "cleanup/";
}

std::string digestOf(const FileLog::Value& value) {
  return encode(sha256(value ? "=" + *value : ""));
}

}  // namespace

bool FileLog::isLog(std::string_view head) {
  if (kTorchStart.starts_with(head) || marker().starts_with(head)) return true;
  // If the file is deleted while in use, torch recreates it, and then any key may come first.
  const bool startsWithKey = head.size() > sizeof(uint32_t) && head[2] == 0 && head[3] == 0 &&
                             isKey(head.substr(sizeof(uint32_t), Reader(head).get<uint32_t>()));
  return startsWithKey || markerAfter(head, 0) < kMarkerSize;
}

std::string FileLog::marker() {
  return encode(kMarkerKey, kMarkerValue);
}

std::string FileLog::write(const std::string& key, const Value& expected, const Value& desired) {
  const std::string entry = desired ? encode(key, *desired) : encode(kDeletion + key, ""sv);
  if (entry.find(kMarkerValue) != kNone) {
    throw std::invalid_argument("a file store cannot hold the contents of a file store");
  }
  return marker() + encode(kConditionKey, digestOf(expected) + encode(sha256(entry), randomId())) +
         entry;
}

void FileLog::replay(std::string_view bytes) {
  size_t done = 0;
  for (size_t next = markerAfter(bytes, done); done < bytes.size();) {
    if (next <= done) next = markerAfter(bytes, done);
    const std::string_view available = bytes.substr(0, next).substr(done);
    std::string_view rest = available;
    const auto key = takeField(rest);
    if (const auto value = key && isKey(*key) ? takeField(rest) : std::nullopt) {
      const std::string_view entry = available.substr(0, available.size() - rest.size());
      if (*key == kConditionKey) fingerprint_ = {end_ + done, std::string(entry)};
      apply(*key, *value, entry);
      done += entry.size();
      continue;
    }
    if (next == kNone) break;

    // The patch merges the torn entry and the marker into one deletion of the empty key.
    const std::string emptyDeletion(1, kDeletion);
    const size_t skipped = available.size() + kMarkerSize;
    std::string patch = encode(
        emptyDeletion, static_cast<uint32_t>(skipped - encode(emptyDeletion, uint32_t{}).size()));
    if (!bytes.substr(done).starts_with(patch)) patches_.push_back({end_ + done, std::move(patch)});
    condition_.clear();
    done += skipped;
  }
  end_ += done;
}

void FileLog::apply(std::string_view key, std::string_view value, std::string_view entry) {
  const std::string condition = std::exchange(condition_, key == kConditionKey ? value : "");
  if (key == kConditionKey || key == kMarkerKey) return;

  const bool isDeletion = key.starts_with(kDeletion);
  const std::string name(key.substr(isDeletion ? 1 : 0));
  const bool isConditional = condition.size() > kDigestSize &&
                             condition.substr(kDigestSize).starts_with(encode(sha256(entry)));
  lastWriteApplied_ = !isConditional || condition.starts_with(digestOf(find(name)));
  keysToRepair_.erase(name);
  if (!lastWriteApplied_) {
    if (find(name) != (isDeletion ? Value() : Value(value))) keysToRepair_.insert(name);
  } else if (isDeletion) {
    values_.erase(name);
  } else {
    values_[name] = value;
  }
}

FileLog::Value FileLog::find(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? Value() : found->second;
}

std::vector<std::string> FileLog::keys() const {
  std::vector<std::string> keys;
  keys.reserve(values_.size());
  for (const auto& [key, value] : values_) keys.push_back(key);
  return keys;
}

std::vector<FileLog::Patch> FileLog::takePatches() {
  return std::exchange(patches_, {});
}

}  // namespace multiworld::store
