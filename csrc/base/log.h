#pragma once

#include <cstdint>
#include <string>

namespace multiworld {

// The numbers are those of Python's logging module.
enum class LogLevel : uint8_t { kDebug = 10, kInfo = 20, kWarning = 30 };

// Called on any thread and under any lock, so it must not block.
using LogSink = void (*)(LogLevel level, const std::string& line);

// Without a sink, warnings go to stderr and the rest is dropped.
void setLogSink(LogSink sink);

void logLine(LogLevel level, const std::string& line);

}  // namespace multiworld
