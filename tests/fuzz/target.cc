// multiworld_fuzz                                 lists the targets
// multiworld_fuzz --target=NAME CORPUS [-flag...] adds the seeds to that folder, and fuzzes
// multiworld_fuzz --target=NAME FILE              replays one input

#include "target.h"

#include <poll.h>
#include <sys/socket.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>

#include "base/log.h"
#include "base/text.h"
#include "io/socket.h"

namespace multiworld::fuzz {
namespace {

constexpr std::string_view kSeparator = "\n--\n";

const Target* chosen = nullptr;

std::map<std::string, const Target*>& targets() {
  static std::map<std::string, const Target*> all;
  return all;
}

void awaitEvent(const Fd& socket, int16_t event) {
  pollfd watched{socket.get(), event, 0};
  poll(&watched, 1, -1);
}

// Any warning is a failure, except the two that are the right response to bad input: that the world
// broke, and that it refused another release.
void failOnWarning(LogLevel level, const std::string& line) {
  if (level < LogLevel::kWarning || line.starts_with("world 'w' broke")) return;
  if (line.starts_with("world 'w' refused a process that runs an incompatible release")) return;
  std::cerr << line << '\n';
  std::abort();
}

void start(std::span<char*> arguments) {
  for (const auto& [name, target] : targets()) {
    if (arguments.empty()) std::cout << name << '\n';
    if (arguments.size() >= 2 && arguments[0] == "--target=" + name) chosen = target;
  }
  if (chosen == nullptr) std::exit(arguments.empty() ? 0 : 2);
  setLogSink(failOnWarning);
  const std::filesystem::path corpus = arguments[1];
  if (is_regular_file(corpus)) return;
  create_directories(corpus);
  int number = 0;
  for (const std::string& seed : chosen->seeds()) {
    std::ofstream(corpus / concat("seed-", number++), std::ios::binary) << seed;
  }
}

}  // namespace

Target::Target(const char* name, std::function<Inputs()> seeds, void (*run)(std::string_view))
    : seeds(std::move(seeds)), run(run) {
  targets()[name] = this;
}

std::string joined(const Inputs& pieces) {
  std::string input;
  for (const std::string& piece : pieces) input.append(piece).append(kSeparator);
  return input;
}

std::vector<std::string_view> piecesOf(std::string_view input) {
  std::vector<std::string_view> pieces;
  while (!input.empty()) {
    pieces.push_back(input.substr(0, input.find(kSeparator)));
    input.remove_prefix(std::min(input.size(), pieces.back().size() + kSeparator.size()));
  }
  return pieces;
}

std::pair<Fd, Fd> socketPair() {
  int ends[2];
  MULTIWORLD_ASSERT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
  return {Fd::tryOpen([&] { return ends[0]; }), Fd::tryOpen([&] { return ends[1]; })};
}

void sendAndFinish(const Fd& socket, std::string_view bytes) {
  while (!bytes.empty()) {
    awaitEvent(socket, POLLOUT);
    const IoResult sent = sendSome(socket, std::array{std::as_bytes(std::span(bytes))});
    bytes.remove_prefix(sent.value_or(bytes.size()));
  }
  shutdown(socket.get(), SHUT_WR);
}

void awaitClose(const Fd& socket) {
  std::array<std::byte, 4096> ignored{};
  while (receiveSome(socket, ignored)) awaitEvent(socket, POLLIN);
}

View viewOfSize(int size, Arbiter arbiter) {
  View view{3, {}, {7, arbiter}};
  while (view.size() < size) view.members.push_back({.id = view.members.size() + 1});
  return view;
}

}  // namespace multiworld::fuzz

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  multiworld::fuzz::start(std::span(*arguments, *count).subspan(1));
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  multiworld::fuzz::chosen->run({data, size});
  return 0;
}
