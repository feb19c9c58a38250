#include "cuda/knobs.h"

#include <pthread.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ios>
#include <map>
#include <mutex>
#include <sstream>
#include <string_view>

namespace virtual_gpu {

constinit Knobs knobs;
constinit Signal changes;

namespace {

// These are never destroyed, since streams run on while the process exits.
std::mutex tables;
auto& calls = *new std::map<std::string, std::atomic<long>>;
std::string& netName = *new std::string;
std::string& complaints = *new std::string;
std::string& reportFile = *new std::string;

std::atomic<long>* find(std::string_view name) {
#define VIRTUAL_GPU_FIND(knob, initial) \
  if (name == #knob) return &knobs.knob;
  VIRTUAL_GPU_KNOBS(VIRTUAL_GPU_FIND)
  constexpr std::string_view kPrefix = "calls.";
  return name.starts_with(kPrefix) ? &callsOf(name.data() + kPrefix.size()) : nullptr;
}

void setFromEnvironment() {
  const char* const settings = std::getenv("VIRTUAL_GPU_KNOBS");
  std::istringstream text(settings != nullptr ? settings : "");
  for (std::string setting; std::getline(text, setting, ',');) {
    const size_t equals = setting.find('=');
    std::atomic<long>* const knob = find(setting.substr(0, equals));
    long value = 0;
    if (knob != nullptr && std::istringstream(setting.substr(equals + 1)) >> value) {
      *knob = value;
    } else {
      complain("VIRTUAL_GPU_KNOBS has \"" + setting + "\", which is not KNOB=NUMBER");
    }
  }
}

const std::ios_base::Init streamsOfText;
const bool loaded = [] {
  pthread_atfork([] { tables.lock(); }, [] { tables.unlock(); },
                 [] {
                   complaints.clear();
                   reportFile.clear();
                   tables.unlock();
                 });
  setFromEnvironment();
  return true;
}();

}  // namespace

std::atomic<long>& callsOf(const char* function) {
  const std::lock_guard lock(tables);
  return calls[function];
}

void setNetName(const char* name) {
  const std::lock_guard lock(tables);
  netName = name != nullptr ? name : "";
}

// The report goes to a file at once, so that it outlives a process that is killed.
void complain(const std::string& what) {
  const std::lock_guard lock(tables);
  if (complaints.find(what + "\n") != std::string::npos) return;
  complaints += what + "\n";
  std::fprintf(stderr, "virtual GPU, process %d: %s\n", getpid(), what.c_str());
  const char* const folder = std::getenv("VIRTUAL_GPU_REPORTS");
  if (folder == nullptr) return;
  if (reportFile.empty()) {
    const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
    reportFile = std::string(folder) + "/" + std::to_string(now) + "-" + std::to_string(getpid());
  }
  if (FILE* const file = std::fopen(reportFile.c_str(), "ae")) {
    const char* const test = std::getenv("PYTEST_CURRENT_TEST");
    std::fprintf(file, "process %d%s%s: %s\n", getpid(), test != nullptr ? " in " : "",
                 test != nullptr ? test : "", what.c_str());
    std::fclose(file);
  }
}

extern "C" {

bool virtualGpuGet(const char* name, long* value) {
  const std::atomic<long>* const knob = find(name);
  if (knob != nullptr) *value = *knob;
  return knob != nullptr;
}

bool virtualGpuSet(const char* name, long value) {
  std::atomic<long>* const knob = find(name);
  if (knob != nullptr) *knob = value;
  changes.notify();
  return knob != nullptr;
}

const char* virtualGpuNetName() {
  thread_local std::string copy;
  const std::lock_guard lock(tables);
  return (copy = netName).c_str();
}

const char* virtualGpuTakeComplaints() {
  thread_local std::string taken;
  const std::lock_guard lock(tables);
  taken = complaints;
  complaints.clear();
  if (!reportFile.empty()) unlink(reportFile.c_str());
  return taken.c_str();
}

}  // extern "C"

}  // namespace virtual_gpu
