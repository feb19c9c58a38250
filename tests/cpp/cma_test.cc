#include "transport/shm/cma.h"

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <optional>
#include <thread>

#include "base/error.h"

namespace multiworld::transport {
namespace {

class CmaTest : public ::testing::Test {
 protected:
  void SetUp() override {
    sender->post(bytesOf(value));
    uint64_t got = 0;
    if (receiver.read(bytesOf(got), sizeof got) == 0) GTEST_SKIP() << "process_vm_readv is denied";
    ASSERT_EQ(got, value);
    ASSERT_EQ(sender->collect(), sizeof got);
    ASSERT_FALSE(sender->isPending());
  }

  size_t read(CmaReceiver& reader) {
    uint64_t got = 0;
    return reader.read(bytesOf(got), reader.available());
  }

  CmaHeader header{};
  std::optional<CmaSender> sender{std::in_place, header, 1};
  CmaReceiver receiver{header, getpid()};
  uint64_t value = 42;
};

TEST_F(CmaTest, AWithdrawnBufferCannotBeRead) {
  sender->post(bytesOf(value));
  sender.reset();
  EXPECT_EQ(read(receiver), 0U);
  EXPECT_EQ(receiver.available(), 0U);
}

TEST_F(CmaTest, AReadThatFailsIsARefusal) {
  void* const closed = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  sender->post({static_cast<std::byte*>(closed), sizeof value});
  EXPECT_EQ(read(receiver), 0U);
  EXPECT_EQ(sender->collect(), 0U);
  EXPECT_TRUE(sender->isRefused());
  EXPECT_FALSE(sender->isPending());
  munmap(closed, 4096);
}

// The child has the same addresses, but not the cookie of a sender that was made after the fork.
TEST_F(CmaTest, AnotherProcessWithTheSendersIdIsRejected) {
  const pid_t other = fork();
  if (other == 0) _exit(static_cast<int>(sleep(60)));
  sender.emplace(header, 1);
  sender->post(bytesOf(value));
  CmaReceiver misled(header, other);
  EXPECT_EQ(read(misled), 0U);
  kill(other, SIGKILL);
  waitpid(other, nullptr, 0);
}

// Has the kernel kill the process if the calling thread makes that system call.
void killOn(uint32_t call) {
  std::array<sock_filter, 4> code{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                                   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{code.size(), code.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, intptr_t{SECCOMP_MODE_FILTER}, &program, 0L, 0L), 0);
}

TEST_F(CmaTest, OnlyAFilterThatKillsTheReaderIsARefusal) {
  for (const uint32_t call : {SYS_acct, SYS_process_vm_readv}) {
    sender->post(bytesOf(value));
    std::thread([&] {
      killOn(call);
      read(receiver);
    }).join();
    EXPECT_EQ(sender->collect(), call == SYS_acct ? sizeof value : 0);
    EXPECT_EQ(sender->isRefused(), call != SYS_acct);
  }
}

TEST_F(CmaTest, ReadingMoreThanWasPostedIsAFault) {
  sender->post(bytesOf(value));
  header.taken += sizeof value + 1;
  EXPECT_THROW(sender->collect(), Fault);
}

}  // namespace
}  // namespace multiworld::transport
