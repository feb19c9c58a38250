// Fuzzes links through the whole host engine, without knowing the layout of frames or rings.

#include <algorithm>
#include <list>

#include "io/socket.h"
#include "target.h"
#include "transport/shm/shm_link.h"
#include "transport/tcp/tcp_link.h"
#include "world/world.h"

namespace multiworld::fuzz {
namespace {

using control::Lane;

// One member of a world of two. The fuzzer supplies its links, in place of the control plane.
class Member {
 public:
  explicit Member(int rank)
      : rank_(rank), world_(World::createFake({.name = "w", .rank = rank, .size = 2})) {}
  ~Member() {
    world_->abort("");
    world_->destroy();
  }

  // Gives the member a link over `socket`: through `memory` if there is any, or else TCP's.
  void link(Lane lane, Fd socket, SharedMemory memory = {}) {
    const auto makeLink = [&](Fd own) -> std::unique_ptr<transport::Link> {
      if (!memory) return std::make_unique<transport::TcpLink>(std::move(own));
      return std::make_unique<transport::ShmLink>(1 - rank_, std::move(own), std::move(memory),
                                                  rank_ == 0);
    };
    auto lock = Runtime::get().plane.loop.lock();
    engine().onLink({1 - rank_, lane, std::move(socket), makeLink});
    lock.unlock();
    // Any call makes the engine build the link. Otherwise its first operation would ask for
    // another.
    transport::Message unposted(false, 1 - rank_, 0, DType::kUInt8, {});
    engine().cancel(unposted);
  }

  // Starts operations of each kind, on buffers of `size` bytes. Tag 3 is never received.
  void start(size_t size) {
    using enum collectives::Kind;
    for (const int tag : {3, 2, 1}) message(true, 1 - rank_, tag, buffer(size));
    message(false, 1 - rank_, 1, buffer(size));
    message(false, kAnySource, 2, buffer(size));
    run({kAllReduce, DType::kFloat64, Reduction::kSum, -1, buffer(size)});
    run({kBroadcast, DType::kUInt8, {}, 1, buffer(size)});
    run({kAllToAll,
         DType::kUInt8,
         {},
         -1,
         {},
         {buffer(size), buffer(size)},
         {buffer(size), buffer(size)}});
    run({kBarrier});
  }

  // A send and a receive that are too large for the eager protocol.
  void startLarge() {
    static std::array<std::array<std::byte, 2 * transport::kEagerLimit>, 3> buffers;
    message(false, 1 - rank_, 4, buffers[rank_]);
    message(true, 1 - rank_, 4, buffers[2]);
  }

  // Returns whether all operations have finished. The only error allowed is BrokenWorld.
  bool advance() {
    std::erase_if(pending_, [this](const auto& operation) {
      if (!engine().poll(*operation)) return false;
      try {
        if (operation->error()) std::rethrow_exception(operation->error());
      } catch (const BrokenWorld& broken) {
        MULTIWORLD_ASSERT(broken.failure.detail.find("a bug in") == std::string::npos);
      }
      return true;
    });
    return pending_.empty();
  }

 private:
  host::Engine& engine() { return world_->epoch()->host(); }
  Bytes buffer(size_t size) { return buffers_.emplace_back(size); }
  void run(collectives::Call call) { pending_.push_back(engine().run(std::move(call), kForever)); }

  void message(bool outgoing, int peer, int tag, Bytes bytes) {
    const auto made =
        std::make_shared<transport::Message>(outgoing, peer, tag, DType::kUInt8, bytes);
    engine().post(made, kForever);
    pending_.push_back(made);
  }

  const int rank_;
  const std::shared_ptr<World> world_;
  std::list<std::vector<std::byte>> buffers_;
  std::vector<std::shared_ptr<Operation>> pending_;
};

constexpr std::array kLanes = {Lane::kCollectives, Lane::kMessages};
constexpr size_t kSmallBuffer = 24;

// Corrupt input may just stall an operation. In real use, its timeout would end it.
constexpr int kMaxTurns = 16;

// Gives `member` links over sockets, and returns their other ends.
std::array<Fd, 2> tap(Member& member) {
  std::array<Fd, 2> taps;
  for (size_t lane = 0; lane < kLanes.size(); ++lane) {
    auto [near, far] = socketPair();
    member.link(kLanes[lane], std::move(near));
    taps[lane] = std::move(far);
  }
  return taps;
}

std::string relay(const Fd& from, const Fd& to) {
  std::string bytes(4096, '\0');
  bytes.resize(receiveSome(from, std::as_writable_bytes(std::span(bytes))).value());
  sendSome(to, std::array{std::as_bytes(std::span(bytes))});
  return bytes;
}

// The seed input: the first bytes that a correct rank 1 sends on each lane.
Inputs validStreams() {
  Member first(0);
  Member second(1);
  const std::array taps = {tap(first), tap(second)};
  first.start(kSmallBuffer);
  second.start(kSmallBuffer);
  first.startLarge();
  second.startLarge();
  Inputs streams(kLanes.size());
  for (int turn = 0; turn < kMaxTurns; ++turn) {
    first.advance();
    for (size_t lane = 0; lane < kLanes.size(); ++lane) {
      relay(taps[0][lane], taps[1][lane]);
      streams[lane] += relay(taps[1][lane], taps[0][lane]);
    }
    second.advance();
  }
  return {joined({streams[0], streams[1].substr(0, 512)})};
}

const Target kFrames("frames", validStreams, [](std::string_view input) {
  auto streams = piecesOf(input);
  streams.resize(kLanes.size());
  Member member(0);
  const std::array<Fd, 2> taps = tap(member);
  member.start(kSmallBuffer);
  member.startLarge();
  for (size_t lane = 0; lane < kLanes.size(); ++lane) sendAndFinish(taps[lane], streams[lane]);
  for (int turn = 0; turn < kMaxTurns && !member.advance(); ++turn) {
  }
});

// Runs two correct members while corrupting their shared memory. The input's first byte chooses the
// size of their buffers. Each further piece holds a turn and a lane, an offset, and the bytes to
// write there.
const Target kRings(
    "rings",
    [] {
      Inputs seeds;
      for (uint32_t offset = 0; offset < 5 * kKiB; offset += offset < kKiB ? 64 : kKiB) {
        const auto turn = static_cast<uint8_t>(seeds.size() % 7);
        seeds.push_back(joined({encode(turn), encode(turn, offset, uint64_t{40})}));
      }
      return seeds;
    },
    [](std::string_view input) {
      constexpr size_t kShared = 4 * kKiB + 2 * 64 * kKiB;
      constexpr std::array kSizes = {kSmallBuffer, kSmallBuffer, 5 * kKiB, 300 * kKiB};
      const auto pieces = piecesOf(input);
      std::array<SharedMemory, 2> shared;
      Member first(0);
      Member second(1);
      for (size_t lane = 0; lane < kLanes.size(); ++lane) {
        const Fd file = SharedMemory::allocate(kShared);
        auto [near, far] = socketPair();
        first.link(kLanes[lane], std::move(near), SharedMemory::map(file, kShared));
        second.link(kLanes[lane], std::move(far), SharedMemory::map(file, kShared));
        shared[lane] = SharedMemory::map(file, kShared);
      }
      const size_t size = kSizes[input.empty() ? 0 : input[0] & 3];
      first.start(size);
      for (int turn = 0; turn < kMaxTurns; ++turn) {
        for (const std::string_view piece : pieces) {
          if (piece.size() <= 5 || (piece[0] >> 1 & 7) != turn) continue;
          const size_t offset = Reader(piece.substr(1)).get<uint32_t>() % kShared;
          const Bytes place = shared[piece[0] & 1].bytes().subspan(offset);
          piece.copy(reinterpret_cast<char*>(place.data()), place.size(), 5);
        }
        if (turn == 0) second.start(size);
        const bool over = first.advance();
        if (second.advance() && over) return;
      }
    });

}  // namespace
}  // namespace multiworld::fuzz
