#include "torch/transfer_batch.h"

#include <set>

namespace multiworld {

TransferBatch::~TransferBatch() {
  for (const auto& job : waiting_) {
    job->operation().finish(std::make_exception_ptr(
        std::runtime_error("this transfer was not started, because its batch failed")));
  }
}

void TransferBatch::add(std::shared_ptr<Job> job) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(job));
}

void TransferBatch::start() {
  std::vector<std::shared_ptr<Job>> started;  // Outlives the lock: it may be the last owner.
  const std::lock_guard lock(mutex_);
  std::vector<Operand> operands;
  for (size_t i = 0; i < waiting_.size(); ++i) waiting_[i]->staging().listOperands(i, operands);
  std::set<size_t> overwrittenSends;
  forEachConflict(std::move(operands), [&](const Operand& first, const Operand& second) {
    if (first.access->extent.written && second.access->extent.written) {
      throw std::invalid_argument("two receives of one batch share memory");
    }
    overwrittenSends.insert(first.access->extent.written ? second.operation : first.operation);
  });
  for (const size_t send : overwrittenSends) waiting_[send]->sendFromCopy();

  started.swap(waiting_);
  for (const auto& job : started) job->post(timeout_);
}

}  // namespace multiworld
