#include "transport/shm/cma.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <optional>

#include "base/error.h"

namespace multiworld::transport {
namespace {

class LoanTest : public ::testing::Test {
 protected:
  void SetUp() override {
    lender->lend(bytesOf(lent));
    uint64_t got = 0;
    if (borrower.take(bytesOf(got), sizeof got) == 0) GTEST_SKIP() << "process_vm_readv is denied";
    ASSERT_EQ(got, lent);
    ASSERT_EQ(lender->collect(), sizeof got);
    ASSERT_FALSE(lender->isOpen());
  }

  size_t take(CmaReceiver& by) {
    uint64_t got = 0;
    return by.take(bytesOf(got), by.offered());
  }

  CmaHeader desk{};
  std::optional<CmaSender> lender{std::in_place, desk, 1};
  CmaReceiver borrower{desk, getpid()};
  uint64_t lent = 42;
};

TEST_F(LoanTest, WhatWasTakenBackCannotBeRead) {
  lender->lend(bytesOf(lent));
  lender.reset();
  EXPECT_EQ(take(borrower), 0U);
  EXPECT_EQ(borrower.offered(), 0U);
}

TEST_F(LoanTest, AReadThatFailsIsARefusal) {
  void* const closed = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  lender->lend({static_cast<std::byte*>(closed), sizeof lent});
  EXPECT_EQ(take(borrower), 0U);
  EXPECT_EQ(lender->collect(), 0U);
  EXPECT_TRUE(lender->isRefused());
  EXPECT_FALSE(lender->isOpen());
  munmap(closed, 4096);
}

// The child has the same addresses, but not the seal of a lender that was made after the fork.
TEST_F(LoanTest, AnotherProcessWithTheLendersIdIsNotBelieved) {
  const pid_t stranger = fork();
  if (stranger == 0) _exit(static_cast<int>(sleep(60)));
  lender.emplace(desk, 1);
  lender->lend(bytesOf(lent));
  CmaReceiver misled(desk, stranger);
  EXPECT_EQ(take(misled), 0U);
  kill(stranger, SIGKILL);
  waitpid(stranger, nullptr, 0);
}

TEST_F(LoanTest, TakingMoreThanWasLentIsAFault) {
  lender->lend(bytesOf(lent));
  desk.taken += sizeof lent + 1;
  EXPECT_THROW(lender->collect(), Fault);
}

}  // namespace
}  // namespace multiworld::transport
