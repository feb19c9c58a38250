#include "torch/file_store.h"

#include <charconv>
#include <thread>

#include "base/text.h"
#include "base/timing.h"
#include "torch/hooks.h"

namespace multiworld {
namespace {

using store::StoreFile;

Time deadlineOfStore(std::chrono::milliseconds timeout) {
  return timeout == c10d::Store::kNoTimeout ? kNever : deadlineIn(fromMilliseconds(timeout));
}

std::string textOf(const FileStore::Data& data) {
  return {data.begin(), data.end()};
}

FileStore::Data dataOf(const std::string& text) {
  return {text.begin(), text.end()};
}

int64_t parseInteger(const StoreFile::Value& value) {
  if (!value || value->empty()) return 0;
  int64_t number = 0;
  if (std::from_chars(value->data(), value->data() + value->size(), number).ec != std::errc()) {
    throw std::invalid_argument(concat("cannot add to ", quote(*value), ", which is no integer"));
  }
  return number;
}

std::string addTo(const StoreFile::Value& value, int64_t amount) {
  int64_t sum = 0;
  if (__builtin_add_overflow(parseInteger(value), amount, &sum)) {
    throw std::invalid_argument("the sum does not fit in 64 bits");
  }
  return std::to_string(sum);
}

}  // namespace

FileStore::FileStore(const std::string& path) : file_(StoreFile::at(path)) {
  file_->validate();
  counted_ = countUser(1);
}

FileStore::~FileStore() {
  if (counted_ && generation_ == forkGeneration()) countUser(-1);
}

// Updates the reference count of torch's FileStore, which deletes the file when the count reaches
// zero. The count matters only if the file is shared with that class, so failure is not an error.
bool FileStore::countUser(int change) const {
  try {
    const auto count = [change](const Value& users) -> Value {
      if (!users && change < 0) return users;  // The file has been deleted.
      return addTo(users, change);
    };
    file_->update("refcount/", count, deadlineIn(kLeaveTimeout));
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Retries `call(file, deadline)` until it gets the file's lock, and checks for Ctrl-C in between.
auto FileStore::withFile(Time deadline, const auto& call) const {
  // A forked child cannot use file_, whose mutex a thread of the parent may have held.
  const auto file = generation_ == forkGeneration() ? file_ : StoreFile::at(path());
  for (;; hooks.interrupt()) {
    try {
      return call(*file, std::min(deadline, deadlineIn(kInterruptPeriod)));
    } catch (const StoreFile::Locked& error) {
      if (Clock::now() >= deadline) C10_THROW_ERROR(DistStoreError, error.what());
    } catch (const std::runtime_error& error) {
      C10_THROW_ERROR(DistStoreError, error.what());
    }
  }
}

FileStore::Value FileStore::update(const std::string& key,
                                   const std::function<Value(const Value&)>& change) const {
  return withFile(deadlineOfStore(timeout_), [&](StoreFile& file, Time until) {
    return file.update("/" + key, change, until);
  });
}

std::string FileStore::await(const std::string& key, Time deadline) const {
  for (;; hooks.interrupt()) {
    const Value value = withFile(
        deadline, [&](StoreFile& file, Time until) { return file.read("/" + key, until); });
    if (value) return *value;
    if (Clock::now() >= deadline) {
      C10_THROW_ERROR(DistStoreError, concat("Timeout waiting for key ", quote(key),
                                             " in the store ", quote(path())));
    }
    std::this_thread::sleep_for(kFileStorePollInterval);
  }
}

c10::intrusive_ptr<c10d::Store> FileStore::clone() {
  auto copy = c10::make_intrusive<FileStore>(path());
  copy->setTimeout(timeout_);
  return copy;
}

void FileStore::set(const std::string& key, const Data& value) {
  update(key, [&](const Value&) { return textOf(value); });
}

FileStore::Data FileStore::compareSet(const std::string& key, const Data& expected,
                                      const Data& desired) {
  const Value result = update(key, [&](const Value& current) {
    return current.value_or("") == textOf(expected) ? textOf(desired) : current;
  });
  return result ? dataOf(*result) : expected;
}

FileStore::Data FileStore::get(const std::string& key) {
  return dataOf(await(key, deadlineOfStore(timeout_)));
}

int64_t FileStore::add(const std::string& key, int64_t amount) {
  return parseInteger(
      update(key, [amount](const Value& current) { return addTo(current, amount); }));
}

bool FileStore::deleteKey(const std::string& key) {
  update(key, [](const Value&) { return std::nullopt; });
  return true;  // As torch's FileStore does, even for a missing key.
}

bool FileStore::check(const std::vector<std::string>& keys) {
  return std::ranges::all_of(
      keys, [this](const std::string& key) { return update(key, std::identity()).has_value(); });
}

// Like torch's FileStore, this includes the bookkeeping keys in the count.
int64_t FileStore::getNumKeys() {
  return std::ssize(withFile(deadlineOfStore(timeout_), std::mem_fn(&StoreFile::keys)));
}

std::vector<std::string> FileStore::listKeys() {
  std::vector<std::string> keys;
  for (const std::string& key :
       withFile(deadlineOfStore(timeout_), std::mem_fn(&StoreFile::keys))) {
    if (key.starts_with('/')) keys.push_back(key.substr(1));
  }
  return keys;
}

void FileStore::wait(const std::vector<std::string>& keys,
                     const std::chrono::milliseconds& timeout) {
  const Time deadline = deadlineOfStore(timeout);
  for (const std::string& key : keys) await(key, deadline);
}

}  // namespace multiworld
