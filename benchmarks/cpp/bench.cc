#include "bench.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace multiworld::bench {
namespace {

// A file per key, under a lock on the folder.
class FolderStore final : public store::Store {
 public:
  explicit FolderStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::string read(const std::string& key) override {
    const Fd held = lock();
    return contents(key);
  }

  void replace(const std::string& key, const std::string& expected,
               const std::string& desired) override {
    const Fd held = lock();
    if (contents(key) == expected) std::ofstream(pathOf(key), std::ios::binary) << desired;
  }

  void erase(const std::string& key) override {
    const Fd held = lock();
    std::filesystem::remove(pathOf(key));
  }

 private:
  Fd lock() const {
    Fd folder = Fd::open("open the store", [this] { return open(folder_.c_str(), O_RDONLY); });
    flock(folder.get(), LOCK_EX);
    return folder;
  }

  std::filesystem::path pathOf(std::string key) const {
    std::ranges::replace(key, '/', '.');
    return folder_ / key;
  }

  std::string contents(const std::string& key) const {
    std::ifstream file(pathOf(key), std::ios::binary);
    return {std::istreambuf_iterator(file), {}};
  }

  const std::filesystem::path folder_;
};

}  // namespace

size_t parseCount(const std::string& word) {
  size_t count = 0;
  const char* const end = word.data() + word.size();
  if (std::from_chars(word.data(), end, count).ptr == end && count > 0) return count;
  throw std::invalid_argument(quote(word) + " is not a positive number");
}

std::string makeFolder() {
  std::string folder = std::filesystem::temp_directory_path() / "multiworld-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) throw std::runtime_error("cannot make " + folder);
  return folder;
}

std::shared_ptr<World> makeWorld(const Settings& settings, const std::string& name) {
  return World::create({.name = name, .rank = settings.rank, .size = settings.size},
                       std::make_shared<FolderStore>(settings.folder));
}

void await(const Epoch& epoch, const OperationPtr& operation) {
  epoch.host().wait(operation, kNever);
  if (operation->error()) std::rethrow_exception(operation->error());
}

double largest(const Epoch& epoch, double value) {
  const collectives::Call call{collectives::Kind::kAllReduce, DType::kFloat64, Reduction::kMax, -1,
                               bytesOf(value)};
  await(epoch, epoch.host().run(call, kForever));
  return value;
}

std::vector<double> race(const Epoch& epoch,
                         const std::vector<std::function<void()>>& contestants) {
  constexpr int kRounds = 7;
  constexpr double kSecondsPerLap = 0.02;
  const auto lap = [&epoch](const std::function<void()>& call, long count) {
    call();
    const Time start = Clock::now();
    for (long i = 0; i < count; ++i) call();
    return largest(epoch, std::chrono::duration<double>(Clock::now() - start).count()) / count;
  };

  std::vector<long> counts;
  for (const auto& call : contestants)
    counts.push_back(1 + static_cast<long>(kSecondsPerLap / lap(call, 2)));
  std::vector<std::vector<double>> laps(contestants.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < laps.size(); ++i) laps[i].push_back(lap(contestants[i], counts[i]));
  }
  std::vector<double> medians;
  for (std::vector<double>& times : laps) {
    std::ranges::sort(times);
    medians.push_back(times[kRounds / 2]);
  }
  return medians;
}

}  // namespace multiworld::bench
