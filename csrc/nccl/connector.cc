#include "nccl/connector.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "base/log.h"
#include "io/machine.h"
#include "nccl/limits.h"

namespace multiworld::nccl {

// What each member sends to the root.
struct Connector::PeerInfo {
  int32_t version = 0;
  int32_t device = 0;
  uint64_t host = 0;
  char bus[31] = {};
  // Set in a second PeerInfo, which asks the root to report the missing ranks.
  uint8_t timedOut = 0;
};

namespace {

constexpr const char* kParticipationHint =
    "A member takes part from its first CUDA operation, or from the start if it is given device= "
    "or device_id=; one with transport=\"host\" never does";

constexpr const char* kMulticastHint =
    "On a machine with NVSwitch, many communicators can use up the multicast slots; "
    "NCCL_NVLS_ENABLE=0 does without them";

std::string_view getEnv(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

[[noreturn]] void throwTimeout(const std::vector<int>& missing) {
  throw Fault({Cause::kTimeout, missing,
               concat(describeRanks(missing), " did not join the NCCL communicator within ",
                      "join_timeout. ", kParticipationHint)});
}

}  // namespace

void Connector::run() {
  if (start_.load() != kNever) return;
  start_ = Clock::now();
  try {
    Cuda::get().initThread(context_.device);
    const UniqueId id = members_.commRank == 0 ? bootstrapRoot() : bootstrapNonRoot();
    insideNccl_ = true;
    const std::optional<std::string> error = communicator_.init(id);
    if (!error) return finish(std::nullopt);
    // Give the control plane time to report a peer's failure, which may have caused this error.
    for (const Time until = deadlineIn(kErrorReportDelay); Clock::now() < until;) backOff();
    requireAllPresent();
    throw std::runtime_error(concat(*error, ". ", kMulticastHint));
  } catch (const Fault& fault) {
    finish(fault.failure);
  } catch (const std::exception& error) {
    const int rank = context_.rank();
    finish(Failure{
        Cause::kNccl, {rank}, concat("NCCL did not start on rank ", rank, ": ", error.what())});
  }
}

void Connector::finish(const std::optional<Failure>& failure) {
  if (finished_.exchange(true)) return;
  if (failure && failure->cause != Cause::kLeft) context_.session->revoke(*failure);
  outcome_.finish(failure ? std::make_exception_ptr(Fault(*failure)) : nullptr);
}

bool Connector::isStalled() const {
  if (outcome_.done()) return outcome_.error() != nullptr;
  return Clock::now() >= later(start_, insideNccl_ ? kConnectWarningTime : kWorldConnectDelay);
}

void Connector::setTimeout(Duration timeout) {
  deadline_ = deadlineIn(timeout);
}

Connector::PeerInfo Connector::localPeerInfo() const {
  PeerInfo own{Nccl::get().version, context_.device, hostId()};
  for (const char character : getEnv("NCCL_HOSTID")) {
    own.host = (own.host ^ static_cast<uint8_t>(character)) * 0x100000001b3;
  }
  const Cuda& cuda = Cuda::get();
  cuda.check(cuda.cudaDeviceGetPCIBusId(own.bus, sizeof own.bus - 1, own.device),
             "identify the GPU");
  return own;
}

// Blocks without a timeout, so use it only for a message that a probe has found, or that the peer
// sends along with such a message.
template <typename Item>
std::vector<Item> Connector::receive(int peer, Topic topic, size_t count) const {
  const auto message = ControlMessage<Item>::expect(*context_.host, peer, topic, count);
  context_.host->wait(message, kNever);
  if (message->error()) throw Fault(context_.session->status().endError()->failure);
  return message->items();
}

UniqueId Connector::bootstrapRoot() {
  host::Engine& host = *context_.host;
  const Topic topic = members_.isPair ? Topic::kPairPeerInfo : Topic::kPeerInfo;
  std::vector<PeerInfo> all(members_.size());
  all[0] = localPeerInfo();
  for (std::set<int> missing(members_.ranks.begin() + 1, members_.ranks.end());; backOff()) {
    bool timedOut = Clock::now() >= deadline_.load();
    for (const int peer : host.probe(static_cast<int>(topic))) {
      if (members_.isPair && peer != members_.ranks.back()) continue;
      const PeerInfo theirs = receive<PeerInfo>(peer, topic).front();
      all[members_.indexOf(peer)] = theirs;
      missing.erase(peer);
      timedOut = timedOut || theirs.timedOut != 0;
    }
    if (missing.empty()) break;
    if (timedOut) throwTimeout({missing.begin(), missing.end()});
  }
  requireCompatible(all);
  for (const PeerInfo& member : all) hosts_.push_back(member.host);

  // Create the id only now. ncclGetUniqueId starts a bootstrap thread, which runs until every rank
  // has connected and cannot be aborted.
  const Nccl& nccl = Nccl::get();
  UniqueId id{};
  if (const Result result = nccl.ncclGetUniqueId(&id); result != Result::kSuccess) {
    throw std::runtime_error(nccl.describe(result));
  }
  for (const int peer : std::span(members_.ranks).subspan(1)) {
    requireAllPresent();
    if (!members_.isPair) ControlMessage<uint64_t>::send(host, peer, Topic::kHosts, hosts_);
    ControlMessage<UniqueId>::send(host, peer,
                                   members_.isPair ? Topic::kPairUniqueId : Topic::kUniqueId, {id});
  }
  return id;
}

UniqueId Connector::bootstrapNonRoot() {
  host::Engine& host = *context_.host;
  const int root = members_.ranks[0];
  const Topic requestTopic = members_.isPair ? Topic::kPairPeerInfo : Topic::kPeerInfo;
  const Topic replyTopic = members_.isPair ? Topic::kPairUniqueId : Topic::kUniqueId;
  PeerInfo own = localPeerInfo();
  const auto send = [&] {
    requireAllPresent();
    ControlMessage<PeerInfo>::send(host, root, requestTopic, {own});
  };
  for (send(); std::ranges::count(host.probe(static_cast<int>(replyTopic)), root) == 0; backOff()) {
    if (Clock::now() >= later(deadline_, kRootReplyTimeout)) throwTimeout({root});
    if (Clock::now() >= deadline_.load() && std::exchange(own.timedOut, 1) == 0) send();
  }
  if (!members_.isPair) hosts_ = receive<uint64_t>(root, Topic::kHosts, members_.size());
  return receive<UniqueId>(root, replyTopic).front();
}

void Connector::requireCompatible(const std::vector<PeerInfo>& all) const {
  const bool mayShare = getEnv("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
  const int root = members_.ranks[0];
  std::map<std::pair<uint64_t, std::string>, int> owners;
  for (int index = 0; index < members_.size(); ++index) {
    const PeerInfo& member = all[index];
    const int rank = members_.ranks[index];
    if (member.version != all[0].version) {
      throw Fault({Cause::kNccl,
                   {std::min(root, rank), std::max(root, rank)},
                   concat("rank ", root, " has NCCL ", describeVersion(all[0].version),
                          " but rank ", rank, " has ", describeVersion(member.version),
                          ". Install the same nvidia-nccl wheel for every member, or name the same "
                          "library in MULTIWORLD_NCCL_LIBRARY")});
    }
    const std::string bus(member.bus, strnlen(member.bus, sizeof member.bus));
    const auto [owner, isFirst] = owners.try_emplace({member.host, bus}, rank);
    if (isFirst || mayShare) continue;
    const std::vector both{std::min(owner->second, rank), std::max(owner->second, rank)};
    throw Fault({Cause::kNccl, both,
                 concat(describeRanks(both), " chose the same GPU (cuda:", member.device, ", bus ",
                        printable(bus),
                        "), which NCCL refuses. Is a torch.cuda.set_device missing? Members that "
                        "are meant to share a GPU need transport=\"host\"")});
  }
}

void Connector::requireAllPresent() const {
  const control::EpochStatus& status = context_.session->status();
  if (const auto ending = status.endError()) throw Fault(ending->failure);
  if (communicator_.isClosed()) {
    throw Fault({Cause::kLeft, {context_.rank()}, concat("rank ", context_.rank(), " is exiting")});
  }
  std::vector<int> departed;
  std::ranges::copy_if(members_.ranks, std::back_inserter(departed),
                       [&status](int rank) { return status.hasLeft(rank); });
  if (departed.empty()) return;
  throw Fault({Cause::kLeft, departed,
               concat(describeRanks(departed), " left before the NCCL communicator had formed, ",
                      members_.isPair ? "which takes both ends" : "which takes every member")});
}

void Connector::backOff() const {
  requireAllPresent();
  std::this_thread::sleep_for(std::clamp((Clock::now() - start_.load()) / 10,
                                         kMinConnectPollInterval, kMaxConnectPollInterval));
}

void Connector::watch(bool needed) {
  if (outcome_.done()) return;
  const int rank = context_.rank();
  const Time now = Clock::now();
  if (insideNccl_) {
    try {
      requireAllPresent();
    } catch (const Fault& fault) {
      return finish(fault.failure);
    }
    if (now >= later(deadline_, kRootReplyTimeout)) {
      return finish(Failure{Cause::kTimeout,
                            {rank},
                            concat("every member came, but NCCL did not form the communicator on "
                                   "rank ",
                                   rank, " within join_timeout. ", kMulticastHint)});
    }
  }

  // A pair's receiver does not warn while it waits for the sender, since a receive may well be
  // posted long before the first message.
  const bool awaited = deadline_.load() != kNever || needed;
  if (!awaited || (members_.isPair && members_.commRank != 0 && !insideNccl_)) return;
  if (!warnAt_) warnAt_ = now + kConnectWarningTime;
  if (now < *warnAt_) return;
  warnAt_ = kNever;
  std::string reason = concat("which needs every member. ", kParticipationHint);
  if (insideNccl_) {
    reason = concat("although every member has come. ", kMulticastHint);
  } else if (members_.isPair) {
    reason = concat("which needs rank ", members_.ranks.back(),
                    " to receive into a CUDA tensor, and without transport=\"host\"");
  }
  logLine(LogLevel::kWarning, context_.session->view().withLabels(concat(
                                  "rank ", rank, " has waited ", describe(kConnectWarningTime),
                                  " for a world's NCCL communicator, ", reason)));
}

// With PXN, NCCL sends traffic between hosts through the GPU that is closest to the best NIC, which
// may belong to another member.
bool Connector::mayRelayThrough(int third, int peer) const {
  if (members_.isPair || !context_.settings.pxnEnabled) return false;
  const uint64_t own = hosts_[members_.commRank];
  return third != peer && own != hosts_[peer] &&
         (hosts_[third] == own || hosts_[third] == hosts_[peer]);
}

}  // namespace multiworld::nccl
