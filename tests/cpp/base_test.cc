#include <gtest/gtest.h>

#include <iomanip>

#include "base/crypto.h"
#include "base/text.h"
#include "base/wire.h"

namespace multiworld {
namespace {

std::string hex(const Digest& digest) {
  std::ostringstream text;
  for (const int byte : digest) text << std::hex << std::setw(2) << std::setfill('0') << byte;
  return text.str();
}

TEST(Crypto, MatchesThePublishedVectors) {
  EXPECT_EQ(hex(sha256("abc")), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(hex(sha256(std::string(1000000, 'a'))),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
  // RFC 4231, case 2. HMAC pads a short key with zeros.
  EXPECT_EQ(hex(hmacSha256({'J', 'e', 'f', 'e'}, "what do ya want for nothing?")),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

TEST(Text, EscapesAllButPrintableUtf8) {
  EXPECT_EQ(printable("wörld 世界"), "wörld 世界");
  EXPECT_EQ(printable("a\n\x1b[0m\xff\xc2\x9b\xed\xa0\x80\xc3"),
            R"(a\x0a\x1b[0m\xff\xc2\x9b\xed\xa0\x80\xc3)");
  EXPECT_EQ(printable("a\xe2\x80\xa8"), R"(a\xe2\x80\xa8)");
  EXPECT_EQ(printable("abcdef", 3), "abc...");
}

TEST(Text, ListsRanks) {
  EXPECT_EQ(describeRanks(std::vector{2}), "rank 2");
  EXPECT_EQ(describeRanks(std::vector{1, 4, 7}), "ranks 1, 4 and 7");
  EXPECT_TRUE(describeRanks(std::vector<int>(100)).ends_with("0, 0 and 84 more"));
}

TEST(Wire, RejectsTruncatedMessagesAndFalseLengths) {
  const std::string message = encode(Cause::kLeft, std::string("text"), std::vector{1, 2});
  const auto read = [](std::string_view bytes) {
    Reader in(bytes);
    return std::tuple{in.get<Cause>(), in.get<std::string>(), in.get<std::vector<int>>()};
  };
  EXPECT_EQ(read(message), std::tuple(Cause::kLeft, "text", std::vector{1, 2}));
  for (size_t size = 0; size < message.size(); ++size) {
    EXPECT_THROW(read(message.substr(0, size)), ProtocolError);
  }
  EXPECT_THROW(read(encode(Cause::kCount) + message.substr(1)), ProtocolError);
  EXPECT_THROW(Reader("\xff\xff\xff\xff").get<std::vector<int>>(), ProtocolError);
}

}  // namespace
}  // namespace multiworld
