#pragma once

#include <pthread.h>

namespace multiworld {

// The process's one T, which is never destroyed. A forked child gets a new one, because the
// parent's threads do not exist there, and one of them may have held a lock inside the T.
template <typename T>
inline T* perProcess = [] {
  pthread_atfork(nullptr, nullptr, [] { perProcess<T> = new T; });
  return new T;
}();

}  // namespace multiworld
