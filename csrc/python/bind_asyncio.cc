// What multiworld/_aio needs: to wake an event loop without the GIL, and to cancel a receive.

#include <sys/eventfd.h>

#include <mutex>

#include "io/fd.h"
#include "python/bindings.h"
#include "torch/work.h"

namespace multiworld::python {
namespace {

// Null unless `work` is one operation of the host engine.
const Job* soleJobOf(const c10d::Work& work) {
  const auto* host = dynamic_cast<const HostWork*>(&work);
  return host != nullptr && host->jobs().size() == 1 ? host->jobs()[0].get() : nullptr;
}

// A descriptor for an event loop's selector, which turns readable when work is done.
class Bell : public std::enable_shared_from_this<Bell> {
 public:
  using Token = uint64_t;

  int fd() const { return fd_.get(); }

  void watch(c10d::Work& work, Token token) {
    const auto ring = [bell = weak_from_this(), token] {
      if (const auto alive = bell.lock()) alive->ring(token);
    };
    const Job* job = soleJobOf(work);
    if (job == nullptr || job->needsUnpacking()) {
      return work.getFutureResult()->addCallback([ring](c10::ivalue::Future&) { ring(); });
    }
    // With nothing left to do afterwards, the thread that finishes the operation rings by itself.
    job->startNow();
    job->operation().whenDone(ring);
    job->epoch().host().proceedUnattended();
  }

  // The tokens of the work that has finished since the last call.
  std::vector<Token> take() {
    eventfd_t count = 0;
    eventfd_read(fd(), &count);
    const std::lock_guard lock(mutex_);
    return std::exchange(done_, {});
  }

 private:
  void ring(Token token) {
    std::unique_lock lock(mutex_);
    done_.push_back(token);
    if (done_.size() > 1) return;
    lock.unlock();
    eventfd_write(fd(), 1);
  }

  const Fd fd_ =
      Fd::open("create an eventfd", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  std::mutex mutex_;  // Guards done_.
  std::vector<Token> done_;
};

// Returns false, and does nothing, unless `work` is a receive. Otherwise it is soon done: it has
// been withdrawn, or its message is arriving, or it is NCCL's and its world has been aborted.
bool stopReceive(c10d::Work& work) {
  if (const Job* job = soleJobOf(work)) {
    job->cancel();
    const auto* message = dynamic_cast<const transport::Message*>(&job->operation());
    return message != nullptr && !message->outgoing;
  }
  const c10d::OpType type = work.retrieveOpType();
  if (type != c10d::OpType::RECV && type != c10d::OpType::RECVANYSOURCE) return false;
  if (!work.isCompleted()) work.abort();
  return true;
}

}  // namespace

void bindAsyncio(py::module_& module) {
  py::class_<Bell, std::shared_ptr<Bell>>(module, "Bell")
      .def(py::init())
      .def("fileno", &Bell::fd)
      .def("watch", &Bell::watch, WithoutGil())
      .def("take", &Bell::take);

  module.def("stop_receive", &stopReceive, WithoutGil());
}

}  // namespace multiworld::python
