#pragma once

// The encoding of handshakes, control messages and store records: fixed-width little-endian
// integers, and length-prefixed text and lists.

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace multiworld {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

template <typename T>
concept Scalar = std::is_integral_v<T> || std::is_enum_v<T>;

class Writer {
 public:
  template <typename... Fields>
  Writer& put(const Fields&... fields) {
    (append(fields), ...);
    return *this;
  }

  std::string take() { return std::move(bytes_); }

 private:
  void append(const Scalar auto& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void append(std::string_view text) {
    append(static_cast<uint32_t>(text.size()));
    bytes_ += text;
  }

  template <Scalar T>
  void append(const std::vector<T>& list) {
    append(static_cast<uint32_t>(list.size()));
    for (const T& value : list) append(value);
  }

  template <size_t N>
  void append(const std::array<uint8_t, N>& block) {
    bytes_.append(block.begin(), block.end());
  }

  std::string bytes_;
};

template <typename... Fields>
std::string encode(const Fields&... fields) {
  return Writer().put(fields...).take();
}

// Decodes untrusted bytes, and throws ProtocolError if they are malformed. Every enum that it reads
// must end with kCount.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }

  template <typename... Fields>
  Reader& into(Fields&... fields) {
    (extract(fields), ...);
    return *this;
  }

  template <typename T>
  T get() {
    T value{};
    extract(value);
    return value;
  }

 private:
  std::string_view next(size_t count) {
    if (count > bytes_.size()) throw ProtocolError("a message is cut short");
    const std::string_view front = bytes_.substr(0, count);
    bytes_.remove_prefix(count);
    return front;
  }

  template <Scalar T>
  void extract(T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = get<uint8_t>() != 0;
    } else {
      next(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    }
    if constexpr (std::is_enum_v<T>) {
      if (value >= T::kCount) throw ProtocolError("a message holds an unknown code");
    }
  }

  void extract(std::string& text) { text = next(get<uint32_t>()); }

  template <Scalar T>
  void extract(std::vector<T>& list) {
    const size_t count = get<uint32_t>();
    Reader items(next(count * sizeof(T)));
    list.resize(count);
    for (T& value : list) items.extract(value);
  }

  template <size_t N>
  void extract(std::array<uint8_t, N>& block) {
    next(N).copy(reinterpret_cast<char*>(block.data()), N);
  }

  std::string_view bytes_;
};

}  // namespace multiworld
