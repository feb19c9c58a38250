#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "io/poller.h"

namespace multiworld::host {

// The progress thread. It advances the operations that no caller is waiting for, in all the worlds
// of a process. It gives each client a short turn, and sleeps while all are idle. It is never
// destroyed.
//
// Any thread may call any method, under any lock.
class Progress {
 public:
  using Id = uint64_t;

  class Client {
   public:
    virtual ~Client() = default;

    // Does one turn of work. Returns the time at which to be served again if no event comes first.
    virtual Time serve() = 0;
  };

  Progress();
  ~Progress() = delete;

  Id add(std::weak_ptr<Client> client);
  void remove(Id id);

  void serveNow(Id id);

  // Serves the client within kProgressTick. Frequent calls cost no system call, because the thread
  // is then ticking already.
  void serveSoon(Id id);

  // Serves the client once, when `fd` becomes readable.
  void serveOn(Id id, int fd) const { poller_.watch(fd, EPOLLIN | EPOLLONESHOT, id); }

  // On the progress thread, calls `action` once the current client's turn is over. On any other
  // thread, calls it at once.
  static void afterTurn(std::function<void()> action);

 private:
  struct Entry {
    std::weak_ptr<Client> client;
    Time alarm = kNever;
  };

  void run();
  void serve(Id id);
  std::vector<Id> awaitReady();
  void setAlarm(Id id, Time alarm);

  const Poller poller_;

  std::mutex mutex_;  // Guards every member below.
  std::unordered_map<Id, Entry> clients_;
  Id nextId_ = 0;
  std::set<Id> ready_;
  std::vector<Id> nextTickClients_;
  std::set<std::pair<Time, Id>> alarms_;
  Time nextTick_ = kNever;
  int ticksLeft_ = 0;  // How many idle ticks may pass before the thread stops ticking.
  bool asleep_ = false;
};

}  // namespace multiworld::host
