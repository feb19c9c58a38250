#include "nccl/connect.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <thread>

#include "base/text.h"
#include "io/machine.h"
#include "nccl/letter.h"

namespace multiworld::nccl {
namespace {

struct Introduction {
  int32_t version = 0;
  int32_t device = 0;
  uint64_t host = 0;  // As NCCL tells hosts apart.
  char bus[32] = {};
};

std::string_view variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

Introduction introduce(int device) {
  Introduction own{Nccl::get().version, device, hostId()};
  for (const char letter : variable("NCCL_HOSTID")) {
    own.host = (own.host ^ static_cast<uint8_t>(letter)) * 0x100000001b3;
  }
  const Cuda& cuda = Cuda::get();
  cuda.check(cuda.cudaDeviceGetPCIBusId(own.bus, sizeof own.bus - 1, device), "identify the GPU");
  return own;
}

void requireCompatible(const std::vector<Introduction>& members) {
  const bool mayShare = variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
  std::map<std::pair<uint64_t, std::string>, int> owners;
  for (int rank = 0; rank < std::ssize(members); ++rank) {
    const Introduction& member = members[rank];
    if (member.version != members[0].version) {
      throw Fault({Cause::kNccl,
                   {0, rank},
                   concat("rank 0 has NCCL ", describeVersion(members[0].version), " but rank ",
                          rank, " has ", describeVersion(member.version),
                          ". Install the same nvidia-nccl wheel for every member, or name the same "
                          "library in MULTIWORLD_NCCL_LIBRARY")});
    }
    const std::string bus(member.bus, strnlen(member.bus, sizeof member.bus));
    const auto [owner, isFirst] = owners.try_emplace({member.host, bus}, rank);
    if (isFirst || mayShare) continue;
    throw Fault({Cause::kNccl,
                 {owner->second, rank},
                 concat("ranks ", owner->second, " and ", rank,
                        " chose the same GPU (cuda:", member.device, ", bus ", printable(bus),
                        "), which NCCL refuses. Is a torch.cuda.set_device missing? Members that "
                        "are meant to share a GPU need transport=\"host\"")});
  }
}

class Connector {
 public:
  Connector(const control::Session& session, host::Engine& host) : session_(session), host_(host) {}

  UniqueId agree(const Introduction& own) {
    if (session_.rank() != 0) {
      send(0, Topic::kIntroduction, own);
      return receive<UniqueId>(0, Topic::kUniqueId);
    }
    const int size = session_.view().size();
    std::vector<Introduction> members{own};
    for (int peer = 1; peer < size; ++peer) {
      members.push_back(receive<Introduction>(peer, Topic::kIntroduction));
    }
    requireCompatible(members);

    // Not earlier: the thread behind an id stays until every rank has come, and cannot be aborted.
    const Nccl& nccl = Nccl::get();
    UniqueId id{};
    if (const Result result = nccl.ncclGetUniqueId(&id); result != Result::kSuccess) {
      throw std::runtime_error(nccl.describe(result));
    }
    for (int peer = 1; peer < size; ++peer) send(peer, Topic::kUniqueId, id);
    return id;
  }

  void pause() const {
    requireEveryone();
    std::this_thread::sleep_for(
        std::clamp((Clock::now() - start_) / 10, kShortestConnectPause, kLongestConnectPause));
  }

  void requireEveryone() const {
    if (const auto ending = session_.fate().ending()) throw Fault(ending->failure);
    const std::vector<int> departed = session_.fate().departed();
    if (departed.empty()) return;
    throw Fault({Cause::kLeft, departed,
                 concat(describeRanks(departed), " left before the NCCL communicator had formed, ",
                        "which takes every member")});
  }

 private:
  template <typename Body>
  void send(int peer, Topic topic, const Body& body) {
    requireEveryone();
    Letter<Body>::send(host_, peer, topic, body);
  }

  // A receive that stayed posted would break the world as soon as its peer left.
  template <typename Body>
  Body receive(int peer, Topic topic) {
    for (;; pause()) {
      requireEveryone();
      const auto letter = Letter<Body>::expect(host_, peer, topic);
      if (!host_.poll(*letter) && host_.cancel(*letter)) continue;
      host_.wait(*letter, kNever);
      if (!letter->error()) return letter->body;
    }
  }

  const control::Session& session_;
  host::Engine& host_;
  const Time start_ = Clock::now();
};

}  // namespace

void connect(Communicator& communicator, int device, const control::Session& session,
             host::Engine& host) {
  using enum Communicator::State;
  Connector connector(session, host);
  communicator.open(connector.agree(introduce(device)));
  while (communicator.poll() == kBusy) connector.pause();
  if (communicator.poll() == kReady) return;

  const Time limit = deadlineIn(kBlamePatience);
  while (Clock::now() < limit) connector.pause();
  connector.requireEveryone();
  throw std::runtime_error(communicator.error());
}

}  // namespace multiworld::nccl
