#ifndef ANYSHARD_COMMON_QUANT_DUMMY_PARTS_H_
#define ANYSHARD_COMMON_QUANT_DUMMY_PARTS_H_

#include <cstdint>

#include "common/quant/stored_layout.h"

namespace anyshard::quant {

// Makes up the elements `across` of one row of `part`, which belongs to
// `layout`. They depend on names and positions alone, pass every check, and
// give weights that keep activations near unit size.
void MakeUpRow(const StoredLayout& layout, const StoredPart& part, int64_t row,
               Range across, void* out);

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_DUMMY_PARTS_H_
