#include "coordinator/membership/vertex_cover.h"

#include <cstdint>

namespace anyshard::membership {
namespace {

// Edge ends to visit once a first cover is known: some tens of milliseconds.
constexpr int64_t kMaxWork = 10'000'000;

// A vertex is in the cover, or else all of its neighbours are.
class Search {
 public:
  Search(int vertices, std::span<const std::pair<int, int>> edges)
      : neighbours_(vertices), degrees_(vertices), marked_(vertices) {
    for (const auto& [a, b] : edges) {
      neighbours_[a].push_back(b);
      neighbours_[b].push_back(a);
      ++degrees_[a];
      ++degrees_[b];
    }
    Branch();
  }

  std::vector<bool> best() const { return best_; }

 private:
  void Mark(int vertex, bool mark) {
    marked_[vertex] = mark;
    size_ += mark ? 1 : -1;
    for (const int other : neighbours_[vertex])
      degrees_[other] += mark ? -1 : 1;
    work_ += std::ssize(neighbours_[vertex]);
  }

  void Branch() {
    if (best_size_ >= 0 && (size_ >= best_size_ || work_ > kMaxWork)) return;
    int busiest = -1;
    for (int vertex = 0; vertex < std::ssize(marked_); ++vertex) {
      if (!marked_[vertex] && degrees_[vertex] > 0 &&
          (busiest < 0 || degrees_[vertex] >= degrees_[busiest]))
        busiest = vertex;
    }
    work_ += std::ssize(marked_);
    if (busiest < 0) {
      if (best_size_ < 0) work_ = 0;
      best_ = marked_;
      best_size_ = size_;
      return;
    }
    Mark(busiest, true);
    Branch();
    Mark(busiest, false);
    // Then all that is left are separate edges, of which either end will do.
    if (degrees_[busiest] == 1 || work_ > kMaxWork) return;

    std::vector<int> others;
    for (const int other : neighbours_[busiest]) {
      if (marked_[other]) continue;
      Mark(other, true);
      others.push_back(other);
    }
    Branch();
    for (const int other : others) Mark(other, false);
  }

  std::vector<std::vector<int>> neighbours_;
  std::vector<int> degrees_;  // Neighbours that are not marked.
  std::vector<bool> marked_;
  int size_ = 0;
  std::vector<bool> best_;
  int best_size_ = -1;
  int64_t work_ = 0;
};

}  // namespace

std::vector<bool> SmallestVertexCover(
    int vertices, std::span<const std::pair<int, int>> edges) {
  return Search(vertices, edges).best();
}

}  // namespace anyshard::membership
