#include "host/flight_recorder.h"

namespace multiworld::host {
namespace {

const char* outcomeOf(const Operation& operation) {
  if (!operation.done()) return "pending";
  try {
    if (operation.error()) std::rethrow_exception(operation.error());
    return "done";
  } catch (const Cancelled&) {
    return "cancelled";
  } catch (...) {
    return "failed";
  }
}

}  // namespace

uint64_t FlightRecorder::count() const {
  const std::lock_guard lock(mutex_);
  return count_;
}

std::vector<std::string> FlightRecorder::recent() const {
  std::vector<std::string> lines;
  const std::lock_guard lock(mutex_);
  for (size_t age = 0; age < entries_.size(); ++age) {
    const OperationPtr& operation = entries_[(count_ + age) % entries_.size()];
    if (operation) lines.push_back(operation->describe() + ": " + outcomeOf(*operation));
  }
  return lines;
}

}  // namespace multiworld::host
