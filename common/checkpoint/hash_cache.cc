#include "common/checkpoint/hash_cache.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <tuple>

#include "common/base/random.h"

namespace anyshard::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kEntries = 1 << 20;

struct Entry {
  uint64_t hash = 0;
  // Ties the hash to its stamp. A torn write fails it too, so no lock is
  // needed.
  uint64_t check = 0;
};

uint64_t CheckOf(uint64_t stamp, uint64_t hash) {
  return Mix64(Mix64(hash + 1) ^ stamp);
}

off_t OffsetOf(uint64_t stamp) {
  return static_cast<off_t>(stamp % kEntries * sizeof(Entry));
}

// Empty if there is none.
fs::path CacheHome() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache == '/') return cache;
  const char* home = std::getenv("HOME");
  return home != nullptr && *home == '/' ? fs::path(home) / ".cache"
                                         : fs::path();
}

int OpenTable() {
  if (const fs::path home = CacheHome(); !home.empty()) {
    const fs::path path = home / "anyshard" / "file-hashes-v1";
    std::error_code error;
    fs::create_directories(path.parent_path(), error);
    const int table = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (table >= 0) return table;
  }
  return memfd_create("file-hashes", MFD_CLOEXEC);
}

int Table() {
  static const int kTable = OpenTable();
  return kTable;
}

}  // namespace

std::optional<uint64_t> FindCachedHash(uint64_t stamp) {
  Entry entry;
  if (pread(Table(), &entry, sizeof(entry), OffsetOf(stamp)) != sizeof(entry) ||
      entry.check != CheckOf(stamp, entry.hash))
    return std::nullopt;
  return entry.hash;
}

void CacheHash(uint64_t stamp, uint64_t hash) {
  const Entry entry = {hash, CheckOf(stamp, hash)};
  // After a failure the file is merely hashed again.
  std::ignore = pwrite(Table(), &entry, sizeof(entry), OffsetOf(stamp));
}

}  // namespace anyshard::checkpoint
