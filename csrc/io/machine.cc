#include "io/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <string>

#include "base/crypto.h"

namespace multiworld {

uint64_t hostId() {
  std::string name;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> name)) {
    name.resize(256);
    gethostname(name.data(), name.size());
  }
  uint64_t id = 0;
  std::memcpy(&id, sha256(name).data(), sizeof id);
  return id;
}

size_t descriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

bool isOvercommitDisabled() {
  int policy = 0;
  return !(std::ifstream("/proc/sys/vm/overcommit_memory") >> policy) || policy == 2;
}

int usableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

}  // namespace multiworld
