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
  job->setBatchStarter([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->start();
  });
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(job));
}

void TransferBatch::start() {
  std::vector<std::shared_ptr<Job>> started;  // Dropped after the lock, like all tensors.
  const std::lock_guard lock(mutex_);
  resolveConflicts(nullptr);
  started.swap(waiting_);
  for (const auto& job : started) job->resume();
}

void TransferBatch::separateFrom(const Staging& collective) {
  const std::lock_guard lock(mutex_);
  if (!waiting_.empty()) resolveConflicts(&collective);
}

void TransferBatch::resolveConflicts(const Staging* collective) {
  std::vector<Operand> operands;
  for (size_t i = 0; i < waiting_.size(); ++i) waiting_[i]->staging().listOperands(i, operands);
  if (collective != nullptr) collective->listOperands(waiting_.size(), operands);
  const auto isSend = [this](const Operand& operand) {
    return operand.operation < waiting_.size() && !operand.access->extent.written;
  };
  std::set<size_t> overwrittenSends;
  forEachConflict(std::move(operands), [&](const Operand& first, const Operand& second) {
    if (first.operation == second.operation) return;
    if (!isSend(first) && !isSend(second)) {
      throw std::invalid_argument("a receive and another operation of its batch share memory");
    }
    overwrittenSends.insert(isSend(first) ? first.operation : second.operation);
  });
  for (const size_t send : overwrittenSends) waiting_[send]->sendFromCopy();
}

}  // namespace multiworld
