// Support for multiworld/_aio: waking an event loop without the GIL, and cancelling a receive.

#include <sys/eventfd.h>

#include <mutex>

#include "host/progress.h"
#include "io/fd.h"
#include "python/bindings.h"
#include "torch/work.h"

namespace multiworld::python {
namespace {

// Null unless `work` is one operation of the host engine.
const Job* soleJobOf(const c10d::Work& work) {
  const auto* ours = dynamic_cast<const Work*>(&work);
  if (ours == nullptr || ours->jobs().size() != 1 || ours->jobs()[0]->isOnDevice()) return nullptr;
  return ours->jobs()[0].get();
}

// A descriptor for an event loop's selector. It becomes readable when watched work is done.
class Notifier : public std::enable_shared_from_this<Notifier> {
 public:
  using Token = uint64_t;

  int fd() const { return fd_.get(); }

  void watch(c10d::Work& work, Token token) {
    const auto done = [weak = weak_from_this(), token] {
      if (const auto alive = weak.lock()) alive->notify(token);
    };
    const Job* job = soleJobOf(work);
    if (job == nullptr || job->needsUnpacking()) {
      const ReleasedGil released;
      return work.getFutureResult()->addCallback([done](c10::ivalue::Future&) { done(); });
    }
    // No output needs unpacking, so the thread that finishes the operation can notify directly.
    if (!job->operation().isExpedited) hooks.withoutGil([job] { job->startBatch(); });
    job->operation().whenDone(done);
    job->engine().expedite(job->operation());
  }

  // The tokens of the work that has finished since the last call.
  std::vector<Token> take() {
    eventfd_t count = 0;
    eventfd_read(fd(), &count);
    const std::lock_guard lock(mutex_);
    return std::exchange(done_, {});
  }

  // Any thread may call it.
  void notify(Token token) {
    std::unique_lock lock(mutex_);
    done_.push_back(token);
    if (done_.size() > 1) return;
    lock.unlock();
    // A loop that woke earlier would find the engine locked, and a payload only half received.
    host::Progress::afterTurn([self = shared_from_this()] { eventfd_write(self->fd(), 1); });
  }

 private:
  const Fd fd_ =
      Fd::open("create an eventfd", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  std::mutex mutex_;  // Guards done_.
  std::vector<Token> done_;
};

// Makes a receive finish soon: it is withdrawn, or its message is already arriving, or it runs on
// NCCL and its world is aborted. Returns false if `work` is not a receive.
bool stopReceive(c10d::Work& work) {
  if (const Job* job = soleJobOf(work)) {
    job->cancel();
    const Transfer* transfer = job->operation().transfer();
    return transfer != nullptr && !transfer->outgoing;
  }
  const c10d::OpType type = work.retrieveOpType();
  if (type != c10d::OpType::RECV && type != c10d::OpType::RECVANYSOURCE) return false;
  if (!work.isCompleted()) work.abort();
  return true;
}

}  // namespace

void bindAsyncio(py::module_& module) {
  py::class_<Notifier, std::shared_ptr<Notifier>>(module, "Notifier")
      .def(py::init())
      .def("fileno", &Notifier::fd)
      .def("watch", &Notifier::watch)
      .def("notify", &Notifier::notify)
      .def("take", &Notifier::take);

  module.def("stop_receive", &stopReceive, WithoutGil());
}

}  // namespace multiworld::python
