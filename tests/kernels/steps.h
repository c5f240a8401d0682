// Cuts sequences into the steps that a scheduler might make.

#ifndef ANYSHARD_TESTS_KERNELS_STEPS_H_
#define ANYSHARD_TESTS_KERNELS_STEPS_H_

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/model/limits.h"
#include "tests/kernels/device.h"

namespace anyshard {

// Tables have a row for each token of each sequence in turn, and views have
// those rows in the order of the steps.
class Steps {
 public:
  struct Step {
    Range rows;
    View chunks;
  };

  // Each step has up to `chunk` tokens of every sequence. Pages and state slots
  // are scattered, and some are not used.
  Steps(Device& device, const std::vector<int32_t>& lengths, int32_t chunk)
      : device_(device) {
    const int64_t total = std::accumulate(lengths.begin(), lengths.end(), 0);
    const std::vector<int32_t> pages = Random(chunk).Permutation(
        total / model::kPageTokens + std::ssize(lengths) + 3);
    std::vector<int32_t> slots;
    for (int32_t position = 0; std::ssize(sources_) < total;
         position += chunk) {
      std::vector<ChunkInfo> chunks;
      int32_t source = 0, table = 0, row = 0,
              slot = static_cast<int32_t>(lengths.size());
      for (const int32_t length : lengths) {
        const int32_t tokens = std::clamp(length - position, 0, chunk);
        if (tokens > 0) chunks.push_back({row, tokens, position, table, slot});
        for (int32_t i = position; i < position + tokens; ++i) {
          sources_.push_back(source + i);
          slots.push_back(pages[table + i / model::kPageTokens] *
                              model::kPageTokens +
                          i % model::kPageTokens);
        }
        row += tokens;
        source += length;
        table += static_cast<int32_t>(CeilDiv(length, model::kPageTokens));
        --slot;
      }
      steps_.push_back({{std::ssize(sources_) - row, std::ssize(sources_)},
                        device.PutRecords(chunks)});
    }
    slots_ = device.PutRecords(slots);
    pages_ =
        View::Dense(device.Blank(1, std::ssize(pages), DType::kI32).address,
                    DType::kI32, std::ssize(pages), 1);
    device->Upload(pages.data(), pages_);
    state_slots_ = std::ssize(lengths) + 1;
  }

  auto begin() const { return steps_.begin(); }
  auto end() const { return steps_.end(); }
  View pages() const { return pages_; }
  View slots() const { return slots_; }  // Of the cache, for each token.
  int64_t state_slots() const { return state_slots_; }

  View Put(const Table& table) const {
    Table moved = table;
    for (int64_t row = 0; row < table.rows; ++row)
      CopyRow(table, sources_[row], moved, row);
    return device_.Put(moved);
  }

  Table Get(View view) const {
    const Table moved = device_.Get(view);
    Table table = moved;
    for (int64_t row = 0; row < table.rows; ++row)
      CopyRow(moved, row, table, sources_[row]);
    return table;
  }

 private:
  static void CopyRow(const Table& from, int64_t from_row, Table& to,
                      int64_t to_row) {
    std::copy_n(from.values.data() + from_row * from.columns, from.columns,
                to.values.data() + to_row * to.columns);
  }

  Device& device_;
  std::vector<Step> steps_;
  std::vector<int32_t> sources_;
  View pages_, slots_;
  int64_t state_slots_ = 0;
};

}  // namespace anyshard

#endif  // ANYSHARD_TESTS_KERNELS_STEPS_H_
