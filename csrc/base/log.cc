#include "base/log.h"

#include <atomic>
#include <cstdio>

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

}  // namespace multiworld
