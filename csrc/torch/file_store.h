#pragma once

#include <functional>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "io/fd.h"
#include "store/store_file.h"

namespace multiworld {

// The store for a "file://" address. It can share its file with torch's FileStore. Unlike that
// class, it tolerates a process that dies or pauses during a call, and every call ends at the
// store's timeout or on Ctrl-C.
class FileStore final : public c10d::Store {
 public:
  using Data = std::vector<uint8_t>;

  // Throws std::invalid_argument if the file is not a store.
  explicit FileStore(const std::string& path);
  FileStore(FileStore&&) = delete;
  ~FileStore() override;

  const std::string& path() const { return file_->path(); }

  c10::intrusive_ptr<Store> clone() override;
  void set(const std::string& key, const Data& value) override;
  Data compareSet(const std::string& key, const Data& expected, const Data& desired) override;
  Data get(const std::string& key) override;
  int64_t add(const std::string& key, int64_t amount) override;
  bool deleteKey(const std::string& key) override;
  bool check(const std::vector<std::string>& keys) override;
  int64_t getNumKeys() override;
  std::vector<std::string> listKeys() override;
  void wait(const std::vector<std::string>& keys) override { wait(keys, timeout_); }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override;

 private:
  using Value = store::StoreFile::Value;

  auto withFile(Time deadline, const auto& call) const;
  Value update(const std::string& key, const std::function<Value(const Value&)>& change) const;
  std::string await(const std::string& key, Time deadline) const;
  bool countUser(int change) const;

  const std::shared_ptr<store::StoreFile> file_;
  const uint32_t generation_ = forkGeneration();
  bool counted_ = false;
};

}  // namespace multiworld
