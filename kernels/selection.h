#ifndef ANYSHARD_KERNELS_SELECTION_H_
#define ANYSHARD_KERNELS_SELECTION_H_

#include <algorithm>
#include <cstdint>

#include "kernels/attention_ops.h"

namespace anyshard {

// What one token of an ops::Select chooses from, for CPUs and GPUs alike. A
// unit is what is ranked: a scored key, or a block of them.
class Selection {
 public:
  // `among` is the token's row of args.among.
  constexpr Selection(const ops::Select& args, int position,
                      const int32_t* among)
      : among_(among),
        among_block_(static_cast<int>(args.among_block)),
        position_(position),
        span_(args.lists_positions ? static_cast<int>(args.pool * args.block)
                                   : 0),
        pins_newest_(args.block > 1),
        scored_((position + 1) / static_cast<int>(args.pool)) {
    if (among != nullptr) {
      const int64_t left_out =
          CeilDiv(scored_, among_block_) - args.among.columns;
      if (left_out > 0) scored_ -= static_cast<int>(left_out) * among_block_;
    }
    units_ = static_cast<int>(CeilDiv(scored_, args.block));
    chosen_ = std::min(units_, static_cast<int>(args.out.columns) / span());
  }

  // The keys that get a score, and the number of each.
  constexpr int scored() const { return scored_; }
  constexpr int KeyAt(int i) const {
    if (among_ == nullptr) return i;
    return among_[i / among_block_] * among_block_ + i % among_block_;
  }

  constexpr int chosen() const { return chosen_; }
  // Then no score is needed.
  constexpr bool keeps_all() const { return chosen_ == units_; }
  // Otherwise the first units compete for so many places.
  constexpr int contenders() const { return units_ - (pins_newest_ ? 1 : 0); }
  constexpr int places() const { return chosen_ - (pins_newest_ ? 1 : 0); }

  // The entries of the list that one unit has, and one of them.
  constexpr int span() const { return span_ > 0 ? span_ : 1; }
  constexpr int Entry(int unit, int offset) const {
    if (span_ == 0) return KeyAt(unit);
    const int position = unit * span_ + offset;
    return position <= position_ ? position : -1;
  }
  // Entry i of the list, from places() * span() on.
  constexpr int LastEntry(int i) const {
    const bool follows = i / span() == places() && (pins_newest_ || span_ > 0);
    return follows ? Entry(contenders(), i % span()) : -1;
  }
  // Entry i, if it keeps all.
  constexpr int EntryOfAll(int i) const {
    return span_ > 0 || i < units_ ? Entry(i / span(), i % span()) : -1;
  }

 private:
  const int32_t* among_;
  int among_block_;
  int position_;
  int span_;  // Zero if units are listed by their numbers.
  bool pins_newest_;
  int scored_;
  int units_ = 0;
  int chosen_ = 0;
};

}  // namespace anyshard

#endif  // ANYSHARD_KERNELS_SELECTION_H_
