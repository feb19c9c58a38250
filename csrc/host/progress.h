#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "io/poller.h"

namespace multiworld::host {

// The one thread that moves the data nobody is waiting for, in all the worlds of a process. It
// gives each a short turn, and sleeps when none has anything to do. It is never destroyed.
//
// Any thread may call any method, under any lock.
class Progress {
 public:
  using Id = uint64_t;

  class Client {
   public:
    virtual ~Client() = default;

    // Does a turn's work, and returns when it wants the next one even if nothing happens.
    virtual Time serve() = 0;
  };

  Progress();
  ~Progress() = delete;

  Id add(std::weak_ptr<Client> client);
  void withdraw(Id id);

  void serveNow(Id id);

  // Within kProgressTick. While such calls keep coming they cost no system call.
  void serveSoon(Id id);

  // Once, when `fd` is readable.
  void serveOn(Id id, int fd) const { poller_.watch(fd, EPOLLIN | EPOLLONESHOT, id); }

 private:
  struct Entry {
    std::weak_ptr<Client> client;
    Time alarm = kNever;
  };

  void run();
  void serve(Id id);
  std::vector<Id> awaitTurns();
  void setAlarm(Id id, Time alarm);

  const Poller poller_;

  std::mutex mutex_;  // Guards the rest.
  std::unordered_map<Id, Entry> clients_;
  Id nextId_ = 0;
  std::set<Id> ready_;
  std::vector<Id> soon_;
  std::set<std::pair<Time, Id>> alarms_;
  Time nextTick_ = kNever;
  int ticksLeft_ = 0;
  bool asleep_ = false;
};

}  // namespace multiworld::host
