#pragma once

// An imitation of the CUDA runtime and of NCCL, in one library, on host memory. It keeps their bad
// sides, and notes every call that the real ones would punish. Only tests load it.

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

namespace imitation {

inline constexpr int kDevices = 8;

// A named number that a test sets to steer the imitation, or reads to see what it has done.
std::atomic<long>& knob(const std::string& name);

void complain(const std::string& what);

// For every call that would make a context on the calling thread's device. Returns that device.
int useDevice();

void nap();

// Runs its work in order, on a thread of its own. The null stream is the calling thread itself.
class Stream {
 public:
  Stream();
  void enqueue(std::function<void()> work);
  void synchronize();
  void destroy();

  // Complains unless it is alive and on the calling thread's device.
  void check(const char* call) const;

 private:
  void run();

  const int device_ = useDevice();
  std::atomic<bool> destroyed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> work_;
};

}  // namespace imitation
