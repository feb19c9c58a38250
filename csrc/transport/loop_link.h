#pragma once

#include <algorithm>
#include <vector>

#include "transport/link.h"

namespace multiworld::transport {

// A member's link to itself, which reads back what was written to it.
class LoopLink final : public Link {
 public:
  std::string_view kind() const override { return "self"; }

  size_t write(ConstBytes head, ConstBytes body) override {
    constexpr size_t kCapacity = 64 * kKiB;
    if (pending_.size() >= kCapacity) return 0;
    body = body.first(std::min(body.size(), kCapacity));
    for (const ConstBytes part : {head, body}) {
      pending_.insert(pending_.end(), part.begin(), part.end());
    }
    written_ += head.size() + body.size();
    return head.size() + body.size();
  }

  size_t read(Bytes into) override {
    const size_t count = std::min(into.size(), pending_.size());
    std::copy_n(pending_.begin(), count, into.begin());
    consume(count);
    return count;
  }

  ConstBytes peek(size_t element) override {
    return pending_.size() < element ? ConstBytes() : pending_;
  }

  void consume(size_t count) override {
    pending_.erase(pending_.begin(), pending_.begin() + static_cast<ptrdiff_t>(count));
    read_ += count;
  }

 private:
  std::vector<std::byte> pending_;
};

}  // namespace multiworld::transport
