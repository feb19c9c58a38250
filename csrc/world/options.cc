#include "world/options.h"

#include <algorithm>
#include <stdexcept>

#include "base/text.h"
#include "membership/view.h"

namespace multiworld {

void Options::validate() const {
  const auto require = [](bool condition, const auto&... message) {
    if (!condition) throw std::invalid_argument(concat(message...));
  };
  require(!name.empty() && name.size() <= kMaxNameSize, "a world's name must be 1 to ",
          kMaxNameSize, " bytes long, not ", name.size());
  const bool open = rank == rendezvous::kAnyRank;
  require(minSize >= 1 && (size == 0 || minSize <= size), "min_size must be 1 to ", size, ", not ",
          minSize);
  require(size >= (open ? 0 : 1) && size <= kMaxMembers, "size must be 1 to ", kMaxMembers,
          ", not ", size);
  require(stated.maxSize == 0 ||
              (open && stated.maxSize >= std::max(size, 1) && stated.maxSize <= kMaxMembers),
          "max_size needs a join with any rank, and must be ", std::max(size, 1), " to ",
          kMaxMembers, ", not ", stated.maxSize);
  require(settle == kForever || open, "settle needs a join with any rank");
  require(open || (rank >= 0 && rank < size), "rank must be 0 to ", size - 1, ", not ", rank);
  require(metadata.size() <= kMaxMetadataSize, "metadata must not exceed ", kMaxMetadataSize,
          " bytes");
  require(isValidLabel(label), "label must be printable text of at most ", kMaxLabelSize,
          " bytes, not ", quote(label));
  require(timeout > Duration::zero() && joinTimeout > Duration::zero() &&
              heartbeatTimeout > Duration::zero(),
          "timeouts must be positive");
}

}  // namespace multiworld
