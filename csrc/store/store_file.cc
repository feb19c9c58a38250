// The log's order decides every race, but torch's FileStore knows nothing of conditions or torn
// writes. So before a writer releases its lock, it writes the right value again after a write that
// did not count, and overwrites the head of a torn entry so that torch skips it.
//
// If the writer is killed just before that, torch's FileStore and release 0.3.0 read the losing
// value until a member next uses the file. If one of their processes dies in a write, the next
// member repairs the file; torch's FileStore, if it comes first, hangs while it holds the lock.

#include "store/store_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <thread>

#include "base/error.h"
#include "base/per_process.h"
#include "base/text.h"
#include "base/timing.h"
#include "io/fd.h"

namespace multiworld::store {
namespace {

// The statfs(2) types of the file systems whose appends are atomic: ext2 to ext4, XFS, Btrfs, ZFS,
// F2FS, bcachefs, tmpfs, ramfs and overlayfs.
constexpr std::array<uint32_t, 9> kLocalFileSystems = {0xef53,     0x58465342, 0x9123683e,
                                                       0x2fc12fc1, 0xf2f52010, 0xca451a4e,
                                                       0x01021994, 0x858458f6, 0x794c7630};

// Shorter than a marker, so that no patch overwrites the tail.
constexpr size_t kTailSize = 16;

auto retryOnEintr(const auto& call) {
  for (;;) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

}  // namespace

// An open store file. A file that is missing, and that `flags` do not create, reads as empty.
class StoreFile::Handle {
 public:
  Handle(const std::string& path, int flags) : path_(path) {
    // open and close may block on a file server, so they are called outside Fd's global lock.
    const int fd = retryOnEintr(
        [&] { return open(path.c_str(), flags | O_RDWR | O_CLOEXEC | O_NONBLOCK, 0666); });
    if (fd < 0 && (errno != ENOENT || (flags & O_CREAT) != 0)) fail("open");
    fd_ = Fd::tryOpen([fd] { return fd; });
  }

  Handle(const std::string& path, int flags, Time deadline) : Handle(path, flags | O_APPEND) {
    if (fd_) lock(deadline);
  }

  Handle(Handle&&) = delete;

  // Unlocks explicitly, because a child that is being spawned briefly shares the descriptor and
  // would keep the lock.
  ~Handle() {
    if (!fd_) return;
    flock(fd_.get(), LOCK_UN);
    close(fd_.release());
  }

  bool exists() const { return static_cast<bool>(fd_); }

  struct stat status() const {
    struct stat result{};
    if (fd_ && fstat(fd_.get(), &result) != 0) fail("examine");
    return result;
  }

  void validate() const {
    if (!fd_) return;
    const bool isFile = S_ISREG(status().st_mode);
    if (isFile && FileLog::isLog(read(0, FileLog::kHeadSize))) return;
    throw std::invalid_argument(concat("cannot use ", quote(path_), " as a store: ",
                                       isFile ? "it holds other data" : "it is no regular file"));
  }

  // Returns fewer than `count` bytes only at the end of the file.
  std::string read(uint64_t offset, size_t count) const {
    std::string bytes(fd_ ? count : 0, '\0');
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t got = retryOnEintr([&] {
        return pread(fd_.get(), &bytes[done], count - done, static_cast<off_t>(offset + done));
      });
      if (got < 0) fail("read");
      if (got == 0) bytes.resize(done);
      done += got;
    }
    return bytes;
  }

  // Returns the offset at which the bytes end. A short write is repeated in full, because another
  // process may have appended after it.
  uint64_t append(std::string_view bytes) const {
    for (ssize_t written = 0; std::cmp_less(written, bytes.size());) {
      written = retryOnEintr([&] { return write(fd_.get(), bytes.data(), bytes.size()); });
      if (written < 0) fail("write to");
    }
    return lseek(fd_.get(), 0, SEEK_CUR);
  }

  void overwrite(uint64_t offset, std::string_view bytes) const {
    fcntl(fd_.get(), F_SETFL, 0);  // With O_APPEND, Linux ignores the offset.
    const ssize_t written = retryOnEintr(
        [&] { return pwrite(fd_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
    if (written < 0 || fcntl(fd_.get(), F_SETFL, O_APPEND) != 0) fail("write to");
  }

 private:
  void lock(Time deadline) const {
    struct statfs system{};
    const bool isLocal =
        fstatfs(fd_.get(), &system) == 0 &&
        std::ranges::count(kLocalFileSystems, static_cast<uint32_t>(system.f_type)) > 0;
    for (Duration backoff = kMinStorePollInterval;;
         backoff = std::min(2 * backoff, kFileStorePollInterval)) {
      if (flock(fd_.get(), (isLocal ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0) return;
      if (errno != EWOULDBLOCK && errno != EINTR) fail("lock");
      if (Clock::now() >= deadline) {
        throw Locked(concat("the store ", quote(path_), " is locked by another process",
                            isLocal ? ", which uses torch's FileStore or multiworld 0.3" : ""));
      }
      std::this_thread::sleep_for(backoff);
    }
  }

  [[noreturn]] void fail(std::string_view verb) const {
    const int error = errno;
    throw systemError(error, concat(verb, " the store ", quote(path_)));
  }

  const std::string& path_;
  Fd fd_;
};

std::shared_ptr<StoreFile> StoreFile::at(const std::string& path) {
  struct Table {
    std::mutex mutex;
    std::map<std::string, std::weak_ptr<StoreFile>> files;
  };
  Table* const table = perProcess<Table>;
  const std::string absolute = std::filesystem::absolute(path);
  const std::lock_guard lock(table->mutex);
  if (auto file = table->files[absolute].lock()) return file;
  std::erase_if(table->files, [](const auto& entry) { return entry.second.expired(); });
  auto file = std::make_shared<StoreFile>(absolute);
  table->files[absolute] = file;
  return file;
}

void StoreFile::validate() const {
  Handle(path_, 0).validate();
}

StoreFile::Value StoreFile::update(const std::string& key,
                                   const std::function<Value(const Value&)>& change,
                                   Time deadline) {
  for (int flags = 0;; flags = O_CREAT) {
    const Handle file(path_, flags, deadline);
    const std::lock_guard lock(mutex_);
    catchUp(file);
    for (;;) {
      const Value current = log_.find(key);
      Value desired = change(current);
      if (desired != current && !file.exists()) break;
      // A write fails only when another process has just changed the key.
      if (desired != current && !append(file, FileLog::write(key, current, desired))) continue;
      repair(file);
      return desired;
    }
  }
}

StoreFile::Value StoreFile::read(const std::string& key, Time deadline) {
  return update(key, std::identity(), deadline);
}

StoreFile::Value StoreFile::peek(const std::string& key, Time deadline) {
  {
    const Handle file(path_, 0);
    const std::lock_guard lock(mutex_);
    const struct stat status = file.status();
    if (std::cmp_equal(status.st_size, log_.end()) && continuesLog(file, status.st_ino)) {
      return log_.find(key);
    }
  }
  return read(key, deadline);
}

std::vector<std::string> StoreFile::keys(Time deadline) {
  const Handle file(path_, 0, deadline);
  const std::lock_guard lock(mutex_);
  catchUp(file);
  return log_.keys();
}

// False if the file has been deleted, truncated or replaced since the last replay.
bool StoreFile::continuesLog(const Handle& file, uint64_t inode) const {
  const FileLog::Fingerprint& known = log_.fingerprint();
  return inode == inode_ && file.read(known.offset, known.bytes.size()) == known.bytes &&
         file.read(log_.end() - tail_.size(), tail_.size()) == tail_;
}

void StoreFile::catchUp(const Handle& file) {
  const struct stat status = file.status();
  if (!continuesLog(file, status.st_ino)) {
    inode_ = status.st_ino;
    log_ = {};
    tail_.clear();
  }
  if (log_.end() == 0) file.validate();
  replayTo(file, status.st_size);

  // The last entry is incomplete: it is still being appended, or its writer has died. A marker
  // lands after the entry in the first case, and terminates it in the second.
  if (std::cmp_less(log_.end(), status.st_size)) append(file, FileLog::marker());
}

void StoreFile::replayTo(const Handle& file, uint64_t end) {
  const uint64_t start = log_.end();
  if (end <= start) return;
  const std::string bytes = file.read(start, end - start);
  log_.replay(bytes);
  const size_t used = log_.end() - start;
  const size_t kept = std::min(used, kTailSize);
  if (used > 0) tail_ = bytes.substr(used - kept, kept);
}

bool StoreFile::append(const Handle& file, const std::string& bytes) {
  const uint64_t end = file.append(bytes);
  replayTo(file, end);
  if (log_.end() != end) {
    throw std::runtime_error(concat("the store ", quote(path_), " was truncated during a write"));
  }
  return log_.lastWriteApplied();
}

// Makes torch's FileStore read the same values as we do. Our lock keeps torch out until then.
void StoreFile::repair(const Handle& file) {
  while (!log_.keysToRepair().empty()) {
    const std::string key = *log_.keysToRepair().begin();
    append(file, FileLog::write(key, log_.find(key), log_.find(key)));
  }
  for (const auto& [offset, bytes] : log_.takePatches()) file.overwrite(offset, bytes);
}

}  // namespace multiworld::store
