#include "base/log.h"

#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>

#include "base/per_process.h"

namespace multiworld {
namespace {

std::atomic<LogSink> currentSink = nullptr;

}  // namespace

void setLogSink(LogSink sink) {
  currentSink = sink;
}

void logLine(LogLevel level, const std::string& line) {
  if (const LogSink sink = currentSink.load()) {
    sink(level, line);
  } else if (level >= LogLevel::kWarning) {
    (void)std::fprintf(stderr, "multiworld: %s\n", line.c_str());
  }
}

void logOnce(const std::string& topic, const std::string& line) {
  struct Topics {
    std::mutex mutex;
    std::set<std::string> seen;
  };
  Topics* const topics = perProcess<Topics>;
  std::unique_lock lock(topics->mutex);
  const bool isNew = topics->seen.insert(topic).second;
  lock.unlock();
  logLine(isNew ? LogLevel::kWarning : LogLevel::kInfo, line);
}

}  // namespace multiworld
