#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

namespace multiworld::control {

// What a layer above, such as a training loop, says about the program, for `multiworld status`. It
// carries over from one epoch to the next. Any thread may call any method, and none takes a lock.
class ProgramStatus {
 public:
  void setStep(int64_t step) { step_ = step; }
  std::optional<int64_t> step() const {
    const int64_t step = step_;
    return step < 0 ? std::nullopt : std::optional(step);
  }

  // A busy program has announced long work, so the world is not hung while the others wait for it.
  void setBusy(bool isBusy) { isBusy_ = isBusy; }
  bool isBusy() const { return isBusy_; }

  void continueFrom(const ProgramStatus& earlier) {
    step_ = earlier.step_.load();
    isBusy_ = earlier.isBusy_.load();
  }

 private:
  std::atomic<int64_t> step_ = -1;
  std::atomic<bool> isBusy_ = false;
};

}  // namespace multiworld::control
