// Each operation beside MPI's, and beside a memcpy of its size. The two must give the same result.

#include <mpi.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "bench.h"

namespace multiworld::bench {
namespace {

using collectives::Call;
using collectives::Kind;

// As in nccl-tests, the size is that of the larger buffer.
struct Case {
  Case(const Epoch& epoch, size_t bytes, int blocks)
      : epoch(epoch),
        count(static_cast<int>(std::max<size_t>(bytes / sizeof(float) / blocks, 1))),
        input(static_cast<size_t>(count) * blocks),
        output(input.size()) {}

  Bytes block(std::vector<float>& buffer, size_t index = 0) const {
    return std::as_writable_bytes(std::span(buffer).subspan(index * count, count));
  }

  std::vector<Bytes> blocks(std::vector<float>& buffer) const {
    std::vector<Bytes> all(epoch.size());
    for (size_t index = 0; index < all.size(); ++index) all[index] = block(buffer, index);
    return all;
  }

  void run(Kind kind, Reduction reduction, Bytes own, std::vector<Bytes> sent = {},
           std::vector<Bytes> received = {}) const {
    const int root = kind == Kind::kBroadcast ? 0 : -1;
    Call call{kind, DType::kFloat32, reduction, root, own, std::move(sent), std::move(received)};
    await(epoch, epoch.host().run(std::move(call), kForever));
  }

  // The even rank of each pair sends first.
  void roundTrip(const auto& transfer) const {
    const int partner = epoch.rank() ^ 1;
    if (partner >= epoch.size()) return;
    transfer(epoch.rank() < partner, partner);
    transfer(epoch.rank() > partner, partner);
  }

  size_t digestAfter(void (*operation)(Case&)) {
    for (size_t i = 0; i < input.size(); ++i) input[i] = static_cast<float>(i % 251 + epoch.rank());
    std::ranges::fill(output, -1.0F);
    operation(*this);
    const auto hash = [](const std::vector<float>& buffer) {
      return std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(buffer.data()), buffer.size() * sizeof(float)});
    };
    return 31 * hash(input) + hash(output);
  }

  const Epoch& epoch;
  const int count;  // Of one block.
  std::vector<float> input;
  std::vector<float> output;
};

struct Rivals {
  const char* name;
  bool hasBlocks;
  void (*ours)(Case&);
  void (*mpi)(Case&);
};

const Rivals kOperations[] = {
    {"round_trip", false,
     [](Case& c) {
       c.roundTrip([&c](bool outgoing, int peer) {
         const auto message = std::make_shared<transport::Message>(
             outgoing, peer, 0, DType::kFloat32, c.block(c.input));
         c.epoch.host().post(message, kForever);
         await(c.epoch, message);
       });
     },
     [](Case& c) {
       c.roundTrip([&c](bool outgoing, int peer) {
         outgoing ? MPI_Send(c.input.data(), c.count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD)
                  : MPI_Recv(c.input.data(), c.count, MPI_FLOAT, peer, 0, MPI_COMM_WORLD,
                             MPI_STATUS_IGNORE);
       });
     }},
    {"broadcast", false,
     [](Case& c) { c.run(Kind::kBroadcast, Reduction::kNone, c.block(c.input)); },
     [](Case& c) { MPI_Bcast(c.input.data(), c.count, MPI_FLOAT, 0, MPI_COMM_WORLD); }},
    {"all_reduce", false,
     [](Case& c) { c.run(Kind::kAllReduce, Reduction::kSum, c.block(c.input)); },
     [](Case& c) {
       MPI_Allreduce(MPI_IN_PLACE, c.input.data(), c.count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
     }},
    {"all_gather", true,
     [](Case& c) {
       c.run(Kind::kAllGather, Reduction::kNone, c.block(c.input), {}, c.blocks(c.output));
     },
     [](Case& c) {
       MPI_Allgather(c.input.data(), c.count, MPI_FLOAT, c.output.data(), c.count, MPI_FLOAT,
                     MPI_COMM_WORLD);
     }},
    {"reduce_scatter", true,
     [](Case& c) {
       c.run(Kind::kReduceScatter, Reduction::kSum, c.block(c.output), c.blocks(c.input));
     },
     [](Case& c) {
       MPI_Reduce_scatter_block(c.input.data(), c.output.data(), c.count, MPI_FLOAT, MPI_SUM,
                                MPI_COMM_WORLD);
     }},
    {"all_to_all", true,
     [](Case& c) {
       c.run(Kind::kAllToAll, Reduction::kNone, {}, c.blocks(c.input), c.blocks(c.output));
     },
     [](Case& c) {
       MPI_Alltoall(c.input.data(), c.count, MPI_FLOAT, c.output.data(), c.count, MPI_FLOAT,
                    MPI_COMM_WORLD);
     }},
};

}  // namespace

void measureOperations(const Settings& settings) {
  const auto world = makeWorld(settings, "operations");
  const auto epoch = world->epoch();
  if (settings.rank == 0) {
    std::printf("%d ranks, float32, microseconds\n%-15s%11s%12s%12s%12s%12s\n", settings.size,
                "operation", "bytes", "multiworld", "memcpy", "MPI", "MPI / ours");
  }
  for (const auto& [name, hasBlocks, ours, mpi] : kOperations) {
    for (const size_t size : settings.sizes) {
      Case c(*epoch, size, hasBlocks ? settings.size : 1);
      if (c.digestAfter(ours) != c.digestAfter(mpi)) {
        throw std::runtime_error(concat("the results of ", name, " differ at ", size, " bytes"));
      }
      std::ranges::fill(c.input, 0.0F);  // Zeros can be summed again and again.
      const size_t bytes = c.input.size() * sizeof(float);
      std::vector<std::function<void()>> contestants{
          [&] { ours(c); }, [&] { std::memcpy(c.output.data(), c.input.data(), bytes); }};
      if (settings.withMpi) contestants.emplace_back([&] { mpi(c); });
      const std::vector<double> times = race(*epoch, contestants);
      if (settings.rank != 0) continue;
      std::printf("%-15s%11zu", name, bytes);
      for (const double seconds : times) std::printf("%12.2f", seconds * 1e6);
      settings.withMpi ? std::printf("%12.2f\n", times[2] / times[0]) : std::puts("");
      std::fflush(stdout);
    }
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const double peak = largest(*epoch, static_cast<double>(usage.ru_maxrss) / 1024);
  if (settings.rank == 0) std::printf("a rank's peak memory, with MPI's: %.0f MiB\n", peak);
  world->destroy();
}

}  // namespace multiworld::bench
