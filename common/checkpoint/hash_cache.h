// The hashes of files by their stamps, shared by all processes of a user.
//
// They are kept in a sparse file of fixed size, anyshard/file-hashes-v1 in
// $XDG_CACHE_HOME or ~/.cache, or in memory if that cannot be opened. An entry
// may be displaced at any time. Thread-safe.

#ifndef ANYSHARD_COMMON_CHECKPOINT_HASH_CACHE_H_
#define ANYSHARD_COMMON_CHECKPOINT_HASH_CACHE_H_

#include <cstdint>
#include <optional>

namespace anyshard::checkpoint {

std::optional<uint64_t> FindCachedHash(uint64_t stamp);
void CacheHash(uint64_t stamp, uint64_t hash);

}  // namespace anyshard::checkpoint

#endif  // ANYSHARD_COMMON_CHECKPOINT_HASH_CACHE_H_
