#pragma once

#include <algorithm>

#include "base/timing.h"
#include "io/socket.h"

namespace multiworld::transport {

// Decides from samples of the kernel's counters whether a TCP link is dead. It does no I/O.
//
// The peer's kernel answers probes and retransmissions even while its process is stopped or does
// not read. So a link is dead once nothing at all has arrived for most of the timeout, although
// this end has asked several times. TCP_USER_TIMEOUT is no substitute: it also ends a connection
// whose receive window stays full, as it does while a rank waits for a late one.
//
// The detector counts checks instead of time, so a pause of this process does not count.
class DeadLinkDetector {
 public:
  // How many keepalive probes an idle link must send per timeout.
  static constexpr int kProbesPerTimeout = 5;

  // Call it kChecksPerLinkTimeout times per timeout. Returns whether the link is alive.
  bool check(const TcpStatus& status) {
    if (status.isAborted) {
      // A reset may answer a probe, so the link may have died one probe period earlier. The rest of
      // the timeout leaves time for gossip, which explains a reset by a peer that exits or leaves.
      if (!lastHeard_.isAborted) restart(status, kChecksPerLinkTimeout / kProbesPerTimeout);
      return ++silentChecks_ < kFatalChecks;
    }
    if (status.segmentsReceived != lastHeard_.segmentsReceived) {
      restart(status, 0);
      return true;
    }
    silentChecks_ = std::min(silentChecks_ + 1, kFatalChecks);
    return silentChecks_ < kFatalChecks || unanswered(status) < kFatalAttempts;
  }

 private:
  // The silence may begin one check before it is first seen, and one more is left for delays.
  static constexpr int kFatalChecks = kChecksPerLinkTimeout - 2;

  // On a slow link, or after a long backoff, one lost segment can mean a long silence.
  static constexpr int64_t kFatalAttempts = 3;

  void restart(const TcpStatus& status, int silentChecks) {
    lastHeard_ = status;
    silentChecks_ = silentChecks;
  }

  // Neither count of retransmissions is complete. The total omits those that have no route, and the
  // timeouts omit those into a window that the peer has shrunk.
  int64_t unanswered(const TcpStatus& status) const {
    return status.unansweredProbes +
           std::max<int64_t>(status.segmentsRetransmitted - lastHeard_.segmentsRetransmitted,
                             status.timeouts - lastHeard_.timeouts);
  }

  TcpStatus lastHeard_;
  int silentChecks_ = 0;
};

}  // namespace multiworld::transport
