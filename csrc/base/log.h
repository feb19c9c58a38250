#pragma once

#include <cstdint>
#include <string>

namespace multiworld {

// The values match the levels of Python's logging module.
enum class LogLevel : uint8_t { kDebug = 10, kInfo = 20, kWarning = 30 };

// A sink is called on any thread and under any lock, so it must not block.
using LogSink = void (*)(LogLevel level, const std::string& line);

// Until a sink is set, warnings go to stderr and other lines are dropped.
void setLogSink(LogSink sink);

void logLine(LogLevel level, const std::string& line);

// Logs a warning the first time that this process has the `topic`, and with kInfo after that.
void logOnce(const std::string& topic, const std::string& line);

}  // namespace multiworld
