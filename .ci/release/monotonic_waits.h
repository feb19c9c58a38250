// The wheel's build includes this header before every source file.
//
// glibc 2.28 lacks pthread_cond_clockwait, so libstdc++ would make each timed wait on a condition
// variable follow the wall clock. Setting that clock back would then delay timeouts, even on a
// machine with a newer glibc. With this header the binary uses the function wherever it exists.
#pragma once

#include <pthread.h>
#include <time.h>

#if !__GLIBC_PREREQ(2, 30)

// Its address is null if the running glibc has no such function.
extern "C" [[gnu::weak, gnu::visibility("default")]] int multiworldGlibcClockWait(
    pthread_cond_t*, pthread_mutex_t*, clockid_t, const timespec*) asm("pthread_cond_clockwait");

inline int multiworldClockWait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                               const timespec* deadline) {
  if (multiworldGlibcClockWait != nullptr) {
    return multiworldGlibcClockWait(condition, mutex, clock, deadline);
  }
  constexpr long kSecond = 1'000'000'000;
  timespec now{};
  timespec wall{};
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &wall);
  // The borrowed second keeps the nanoseconds positive.
  const long nanoseconds = wall.tv_nsec + deadline->tv_nsec - now.tv_nsec + kSecond;
  wall.tv_sec += deadline->tv_sec - now.tv_sec - 1 + nanoseconds / kSecond;
  wall.tv_nsec = nanoseconds % kSecond;
  return pthread_cond_timedwait(condition, mutex, &wall);
}

#define _GLIBCXX_USE_PTHREAD_COND_CLOCKWAIT 1
#define pthread_cond_clockwait multiworldClockWait

#endif
