#include "base/operation.h"

#include "base/error.h"

namespace multiworld {

void Operation::whenDone(std::function<void()> callback) {
  {
    const std::lock_guard lock(mutex_);
    if (!done()) return callbacks_.push_back(std::move(callback));
  }
  callback();
}

void Operation::finish(std::exception_ptr error) {
  std::vector<std::function<void()>> callbacks;
  {
    const std::lock_guard lock(mutex_);
    MULTIWORLD_ASSERT(!done());
    error_ = std::move(error);
    done_.store(true, std::memory_order_release);
    callbacks.swap(callbacks_);
  }
  for (const auto& callback : callbacks) callback();
}

}  // namespace multiworld
