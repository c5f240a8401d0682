// The operations that reference_backend.cc leaves to other files.

#ifndef ANYSHARD_KERNELS_REFERENCE_REFERENCE_OPS_H_
#define ANYSHARD_KERNELS_REFERENCE_REFERENCE_OPS_H_

#include "kernels/ops.h"

namespace anyshard::reference {

void Execute(const ops::Route& args);
void Execute(const ops::RopeAndCache& args);
void Execute(const ops::Attention& args);
void Execute(const ops::LayerNorm& args);
void Execute(const ops::Rotate& args);
void Execute(const ops::Store& args);
void Execute(const ops::Select& args);
void Execute(const ops::LatentAttention& args);
void Execute(const ops::ReadStreams& args);
void Execute(const ops::WriteStreams& args);
void Execute(const ops::SumStreams& args);
void Execute(const ops::AddToStreams& args);
void Execute(const ops::MatchStreams& args);
void Execute(const ops::AttendToStreams& args);
void Execute(const ops::PoolKeys& args);
void Execute(const ops::Decay& args);
void Execute(const ops::Convolve& args);
void Execute(const ops::DeltaRule& args);
void Execute(const ops::Adjust& args);
void Execute(const ops::FindLists& args);
void Execute(const ops::MergeLists& args);
void Execute(const ops::TallyUp& args);
void Execute(const ops::StartFilters& args);
void Execute(const ops::FillHistograms& args);
void Execute(const ops::ChooseDigits& args);
void Execute(const ops::FindCandidates& args);
void Execute(const ops::PickTokens& args);

}  // namespace anyshard::reference

#endif  // ANYSHARD_KERNELS_REFERENCE_REFERENCE_OPS_H_
