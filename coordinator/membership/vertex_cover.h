#ifndef ANYSHARD_COORDINATOR_MEMBERSHIP_VERTEX_COVER_H_
#define ANYSHARD_COORDINATOR_MEMBERSHIP_VERTEX_COVER_H_

#include <span>
#include <utility>
#include <vector>

namespace anyshard::membership {

// Marks the fewest of the vertices such that every edge has a marked end. Of
// two that would do equally well, it tends to mark the higher.
//
// The problem is hard, so the search is bounded. That is never reached by up to
// 16 vertices, or by a network that has split into two; beyond it the result
// covers every edge, but may not be the smallest.
std::vector<bool> SmallestVertexCover(
    int vertices, std::span<const std::pair<int, int>> edges);

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_VERTEX_COVER_H_
