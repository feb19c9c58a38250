#include "torch/sequencer.h"

namespace multiworld {

void Sequencer::forgetFinished() {
  for (;;) {
    std::shared_ptr<Job> oldest;  // Dropped after the lock, since it may hold the last reference.
    const std::lock_guard lock(mutex_);
    if (writers_.empty()) return;
    oldest = writers_.front().job.lock();
    if (oldest && oldest->isWriting()) return;
    unpackers_ -= writers_.front().unpacks ? 1 : 0;
    writers_.pop_front();
  }
}

std::shared_ptr<Job> Sequencer::start(const std::shared_ptr<Epoch>& epoch,
                                      std::shared_ptr<Engine> engine, StagedRequest& request,
                                      SubmitOptions options) {
  const Staging& staging = request.staging;
  std::vector<std::shared_ptr<Job>> earlier;
  std::unique_lock lock(mutex_);
  if (staging.copiesInputs() || unpackers_ > 0) {
    for (const Entry& writer : writers_) earlier.push_back(writer.job.lock());
  }
  lock.unlock();

  // A job that has finished by now may still have been writing when the inputs were packed.
  std::erase_if(earlier,
                [&](const auto& job) { return job && !staging.mustFollow(job->staging()); });
  const size_t finished = std::erase_if(earlier, [&](const auto& job) {
    return !job || !job->isWriting() || &job->epoch() != epoch.get();
  });
  const bool held = !earlier.empty();
  if (!held && finished > 0) staging.repack();

  options.held = held;
  auto job =
      std::make_shared<Job>(epoch, std::move(engine), std::span(&request, 1), std::move(options));
  if (held) job->resumeAfter(std::move(earlier));
  add(job);
  return job;
}

void Sequencer::add(const std::shared_ptr<Job>& job) {
  if (!job->isWriting()) return;
  const std::lock_guard lock(mutex_);
  writers_.push_back({job, job->needsUnpacking()});
  unpackers_ += job->needsUnpacking() ? 1 : 0;
}

}  // namespace multiworld
