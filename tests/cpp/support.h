#pragma once

// Worlds whose members are threads of the test, and which meet in memory.

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <thread>
#include <vector>

#include "base/timing.h"
#include "world/world.h"

namespace multiworld::testing {

inline constexpr Duration kTestTimeout = 60s;

inline bool eventually(const std::function<bool()>& condition) {
  const Time deadline = deadlineIn(kTestTimeout);
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

class MemoryStore : public store::Store {
 public:
  std::string read(const std::string& key) override {
    return values_.contains(key) ? values_.at(key) : "";
  }

  void replace(const std::string& key, const std::string& expected,
               const std::string& desired) override {
    if (read(key) == expected) values_[key] = desired;
  }

  void erase(const std::string& key) override { values_.erase(key); }

 private:
  std::map<std::string, std::string> values_;  // Guarded by Store::mutex.
};

inline void runWorld(Options options, const std::function<void(World&)>& body,
                     const std::shared_ptr<MemoryStore>& store = std::make_shared<MemoryStore>()) {
  std::vector<std::jthread> members;
  for (options.rank = 0; options.rank < options.size; ++options.rank) {
    members.emplace_back([options, store, &body] {
      const auto world = World::create(options, store);
      body(*world);
      world->destroy();
    });
  }
}

// Waits for `operation`, and returns why it failed, if it did.
inline std::optional<Failure> outcomeOf(const Epoch& epoch, const OperationPtr& operation) {
  if (!epoch.host().wait(operation, deadlineIn(kTestTimeout))) return Failure{{}, {}, "it hangs"};
  try {
    if (operation->error()) std::rethrow_exception(operation->error());
    return std::nullopt;
  } catch (const BrokenWorld& broken) {
    return broken.failure;
  }
}

template <typename T>
Bytes bytesIn(std::vector<T>& values) {
  return std::as_writable_bytes(std::span(values));
}

inline std::optional<Failure> run(const Epoch& epoch, collectives::Call call) {
  return outcomeOf(epoch, epoch.host().run(std::move(call), kForever));
}

inline transport::MessagePtr post(const Epoch& epoch, bool outgoing, int peer, int tag,
                                  Bytes buffer) {
  auto message = std::make_shared<transport::Message>(outgoing, peer, tag, DType::kInt32, buffer);
  epoch.host().post(message, kForever);
  return message;
}

// The parameter says whether members share memory.
class OverEitherTransport : public ::testing::TestWithParam<bool> {
 protected:
  static Options ofSize(int size) {
    return {
        .name = "w", .size = size, .sharedMemory = GetParam(), .heartbeatTimeout = kTestTimeout};
  }
};

}  // namespace multiworld::testing
