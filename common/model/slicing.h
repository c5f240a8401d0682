// The one place that turns "these owned units" into rows, columns and bytes.
// The planner and the loader both go through it.

#ifndef ANYSHARD_COMMON_MODEL_SLICING_H_
#define ANYSHARD_COMMON_MODEL_SLICING_H_

#include <cstdint>
#include <string>
#include <vector>

#include "common/base/range.h"
#include "common/model/model_spec.h"

namespace anyshard::model {

// Owned units in one atom of `block`; the last atom may be short. It depends on
// the model and its formats, never on the layout.
int64_t AtomUnits(const BlockSpec& block);

// The runs of BlockSpec::group units of which `owned` has any,
Range GroupsTouched(const BlockSpec& block, Range owned);
// and the units that it has of one.
Range UnitsInGroup(const BlockSpec& block, int64_t group, Range owned);

// The inputs of the block's kOutput.
const Dim& OutputColumns(const BlockSpec& block);

// How many of them one atom has.
int64_t AtomInputs(const BlockSpec& block);

// Where the groups of kOutput's inputs are shuffled, those inputs are counted
// group by group, so that an atom still holds whole groups. For an MLP that
// renumbers the owned units in all its weights, by the ReadOrder of the layout
// returned here. Otherwise null.
const quant::StoredLayout* OrderOfUnits(const BlockSpec& block);

// For a block of heads it means that a rank's part of kOutput needs inputs from
// all ranks.
bool GathersOutputInputs(const BlockSpec& block);

// The shared units needed by the owner of `owned`.
Range SharedUnits(const BlockSpec& block, Range owned);

// The elements of `dim` held by the owner of `owned`.
Range SliceOf(const BlockSpec& block, const Dim& dim, Range owned);

// The rows of `weight`, over all its segments, held by the owner of `owned`.
int64_t RowsHeld(const BlockSpec& block, const WeightSpec& weight, Range owned);

// Likewise its columns. A plain vector has one.
Range ColumnsHeld(const BlockSpec& block, const WeightSpec& weight,
                  Range owned);

// Where `rows` of `segment` lie in its stored tensor.
std::vector<Range> StoredRows(const Segment& segment, Range rows);

// The shape of the float tensor that `segment` of `weight` is part of.
std::vector<int64_t> StoredShape(const WeightSpec& weight,
                                 const Segment& segment);

// Memory for the weights of `block` at the owner of `owned`. With `tie_held`
// the rank has the block that this one is tied to, so the matrix is free. A
// table counts, though it stays in host memory.
int64_t WeightBytes(const BlockSpec& block, Range owned, bool tie_held);

int64_t CacheBytesPerToken(const BlockSpec& block, Range owned, DType cache);

// Recurrent state for one sequence.
int64_t StateBytes(const BlockSpec& block, Range owned);

// Whether any weight comes from quantized tensors.
bool IsStoredQuantized(const ModelSpec& model);

// Distinct values in the model's weights.
int64_t ParameterCount(const ModelSpec& model);

// For people: "layer 3 attention", "embedding".
std::string Describe(const BlockSpec& block);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_SLICING_H_
