#include "rendezvous/dial_reports.h"

#include <algorithm>
#include <system_error>

#include "base/log.h"
#include "base/text.h"
#include "base/timing.h"
#include "base/wire.h"
#include "store/world_record.h"

namespace multiworld::rendezvous {
namespace {

constexpr uint16_t kDialReportFormat = 1;

}  // namespace

std::string DialReport::encode() const {
  return multiworld::encode(kDialReportFormat, root, rank, ip, why, label);
}

std::optional<DialReport> DialReport::decode(std::string_view bytes) {
  constexpr size_t kMaxWhySize = 100;
  try {
    Reader in(bytes);
    if (in.get<uint16_t>() != kDialReportFormat) return std::nullopt;
    DialReport report;
    in.into(report.root, report.rank, report.ip, report.why);
    const auto address = Address::parse(report.ip, 0);
    if (!address) return std::nullopt;
    return DialReport{report.root, report.rank, address->ip(), printable(report.why, kMaxWhySize),
                      readLabel(in)};
  } catch (const ProtocolError&) {
    return std::nullopt;
  }
}

// The state of the worker's thread, which may outlive the DialReports.
struct DialReports::Poller {
  // Updates the key, and returns the report that it held if that is about this member.
  std::optional<DialReport> exchange(store::Store& store,
                                     const std::optional<DialReport>& outgoing) {
    const std::string bytes = store.read(key);
    std::optional<DialReport> found = DialReport::decode(bytes);
    if (outgoing && (!found || found->root != outgoing->root)) {
      store.replace(key, bytes, written = outgoing->encode());
    } else if (!outgoing && !written.empty() && bytes == written) {
      store.erase(key);  // If this removes another member's report, its next poll restores that.
    }
    return found && found->root == self ? found : std::nullopt;
  }

  const std::string key;
  const MemberId self;
  std::string written{};
  std::optional<std::vector<std::string>> hostIps{};
};

DialReports::DialReports(const control::LocalMember& localMember,
                         std::shared_ptr<store::Store> store, Handler handler)
    : localMember_(localMember),
      poller_(std::make_shared<Poller>(
          Poller{concat(store::kDialReportPrefix, localMember.world()), localMember.info().id})),
      store_(std::move(store)),
      handler_(std::move(handler)) {}

void DialReports::start() {
  if (worker_ || !handler_) return;
  worker_ = std::make_shared<store::StoreWorker>(localMember_.plane().loop, localMember_.world(),
                                                 std::move(store_));
  try {
    worker_->schedule(pollTask());
  } catch (const std::system_error& error) {  // Without a thread, the join does without reports.
    logLine(LogLevel::kDebug, concat("world ", quote(localMember_.world()), ": ", error.what()));
    handler_ = nullptr;
    worker_ = nullptr;
  }
}

void DialReports::send(std::optional<DialReport> report) {
  outgoing_ = std::move(report);
  hasSent_ = hasSent_ || outgoing_;
  if (outgoing_) start();
}

void DialReports::stop() {
  store_ = nullptr;
  if (!std::exchange(handler_, nullptr) || !worker_) return;
  worker_->close();
  if (!hasSent_) return;
  runLogged([this] {
    worker_->post([poller = poller_](store::Store& store) {
      if (!poller->written.empty() && store.isReachable()) poller->exchange(store, std::nullopt);
      return nullptr;
    });
  });
}

void DialReports::await(EventLoop::Lock& lock) {
  if (worker_) worker_->await(lock);
}

// The task may outlive this object, so only its completion dereferences `this`.
store::StoreWorker::Task DialReports::pollTask() {
  return [this, worker = worker_.get(), poller = poller_, outgoing = outgoing_,
          needsHostIps = localMember_.mayChangeAddress()](store::Store& store) {
    std::optional<DialReport> incoming;
    try {
      incoming = poller->exchange(store, outgoing);
      if (incoming && needsHostIps && !poller->hostIps) {
        worker->waitForPeers([&] { poller->hostIps = ipsTowards(hostName()); });
      }
    } catch (const std::exception&) {  // The RecordWatcher reports the store's failures.
      incoming.reset();
    }
    return [this, incoming, hostIps = poller->hostIps.value_or(std::vector<std::string>())] {
      const Duration waited = Clock::now() - start_;
      worker_->schedule(pollTask(),
                        std::clamp(waited / 4, kFormingPollInterval, kMaxDialReportInterval));
      handler_(incoming, hostIps);
    };
  };
}

}  // namespace multiworld::rendezvous
