#include "control/status_query.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <system_error>

#include "base/timing.h"
#include "io/machine.h"
#include "net/dialer.h"

namespace multiworld::control {
namespace {

using Outcome = StatusAnswer::Outcome;

StatusAnswer answerOf(const net::Dialer::Result& refusal) {
  using enum net::HandshakeStatus;
  if (refusal.status == kWrongSecret) return {Outcome::kWrongSecret};
  if (refusal.status == kIncompatible) return {Outcome::kUnreadable, refusal.why};
  if (refusal.status != kUnreachable) return {Outcome::kLeft};
  if (refusal.nobodyListens) return {Outcome::kExited};
  return {Outcome::kNoRoute, refusal.why};
}

// One call of queryStatus(). Everything here needs the loop's lock.
//
// A process gets one connection at a time, however many worlds it is in. More could crowd its
// peers' handshakes out of its listener. If it does not answer for one world, it is not asked for
// the rest.
class Query {
 public:
  Query(EventLoop& loop, const std::vector<StatusTarget>& targets, const net::Key& key,
        Duration timeout)
      : loop_(loop), targets_(targets), key_(key), answers_(targets.size()) {
    std::map<std::pair<std::string, uint16_t>, std::deque<size_t>> byAddress;
    for (size_t index = 0; index < targets.size(); ++index) {
      byAddress[{targets[index].member.ip, targets[index].member.port}].push_back(index);
    }
    for (auto& [address, indices] : byAddress) queued_.push_back({std::move(indices)});
    const auto turns = static_cast<int64_t>((queued_.size() + width_ - 1) / width_);
    timeout_ = std::max(timeout / std::max<int64_t>(turns, 1), kMinStatusTimeout);
  }

  // Starts the dials that may start, waits a little, and returns whether all have been answered.
  bool advance(EventLoop::Lock& lock) {
    for (auto process = active_.begin(); process != active_.end();) {
      const auto current = process++;
      if (current->dialer) continue;
      if (current->targets.empty()) {
        active_.erase(current);
      } else {
        queued_.splice(queued_.begin(), active_, current);
      }
    }
    while (!queued_.empty() && active_.size() < width_) {
      try {
        dial(queued_.front());
        active_.splice(active_.end(), queued_, queued_.begin());
      } catch (const std::system_error&) {
        if (active_.empty()) throw;
        width_ = active_.size();  // The rest of the process holds many descriptors.
      }
    }
    if (active_.empty()) return true;
    answered_.wait_for(lock, kInterruptPeriod);
    return false;
  }

  std::vector<StatusAnswer> takeAnswers() { return std::move(answers_); }

 private:
  struct Process {
    std::deque<size_t> targets;             // Those without an answer.
    std::unique_ptr<net::Dialer> dialer{};  // Null unless the first of them is being asked.
    Connection connection{};
    Subscription deadline{};
  };

  void dial(Process& process) {
    const auto& [world, member] = targets_[process.targets.front()];
    process.dialer = std::make_unique<net::Dialer>(
        loop_, Address::parse(member.ip, member.port),
        net::Hello{net::Purpose::kStatus, world, 0, 0, member.id}, key_,
        [this, &process](net::Dialer::Result result) { onHandshake(process, std::move(result)); });
    process.deadline = loop_.after(timeout_, [this, &process] {
      const bool isConnected = process.connection || !process.dialer->isUnanswered();
      finish(process, {isConnected ? Outcome::kFrozen : Outcome::kNoRoute});
    });
  }

  void onHandshake(Process& process, net::Dialer::Result result) {
    if (result.status != net::HandshakeStatus::kAccepted) return finish(process, answerOf(result));
    process.connection = std::move(result.connection);
    process.connection.setHandlers(
        {[this, &process](std::string_view frame) {
           finish(process, {Outcome::kAnswered, "", StatusReport::decode(frame)});
         },
         [this, &process](int error) {
           const char* why = error == EPROTO ? "its answer is malformed" : "its answer broke off";
           finish(process, {Outcome::kUnreadable, why});
         },
         StatusReport::kMaxSize});
  }

  void finish(Process& process, const StatusAnswer& answer) {
    const bool holdsForAll =
        answer.outcome == Outcome::kFrozen || answer.outcome == Outcome::kNoRoute;
    for (size_t count = holdsForAll ? process.targets.size() : 1; count > 0; --count) {
      answers_[process.targets.front()] = answer;
      process.targets.pop_front();
    }
    process.dialer.reset();
    process.connection = {};
    process.deadline = {};
    answered_.notify_all();
  }

  EventLoop& loop_;
  const std::vector<StatusTarget>& targets_;
  const net::Key key_;
  size_t width_ = std::clamp<size_t>(descriptorLimit() / 2, 1, 4096);
  Duration timeout_{};
  std::vector<StatusAnswer> answers_;
  std::list<Process> queued_;  // Lists, because the handlers refer to their elements.
  std::list<Process> active_;
  std::condition_variable answered_;
};

}  // namespace

std::vector<StatusAnswer> queryStatus(EventLoop& loop, const std::vector<StatusTarget>& targets,
                                      const net::Key& key, Duration timeout,
                                      const Interrupt& interrupt) {
  auto lock = loop.lock();
  Query query(loop, targets, key, timeout);
  while (!query.advance(lock)) {
    const Subscription relock([&lock] { lock.lock(); });
    lock.unlock();
    if (interrupt) interrupt();
  }
  return query.takeAnswers();
}

}  // namespace multiworld::control
