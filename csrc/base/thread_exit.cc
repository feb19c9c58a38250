#include "base/thread_exit.h"

#include <pthread.h>
#include <unistd.h>

#include <memory>

// The C library exports this function, but its headers declare only the buffer type.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void _pthread_cleanup_push(_pthread_cleanup_buffer*, void (*)(void*), void*);

namespace multiworld {

void sleepInsteadOfExiting(bool (*applies)()) {
  // The unwinder runs a cleanup handler once it has passed the handler's buffer on the stack. A
  // buffer on the heap counts as passed from the start, so its handler runs before any destructor.
  struct Handler {
    _pthread_cleanup_buffer buffer;
    bool (*applies)();
  };
  thread_local std::unique_ptr<Handler> handler;
  if (handler) return;
  handler = std::make_unique<Handler>(_pthread_cleanup_buffer{}, applies);
  const auto sleep = [](void* self) {
    while (static_cast<Handler*>(self)->applies()) pause();
  };
  _pthread_cleanup_push(&handler->buffer, sleep, handler.get());
}

}  // namespace multiworld
