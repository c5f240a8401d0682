#include "worker/profile/step_tracer.h"

#include "common/net/conversions.h"

namespace anyshard {

Timeline::Span StepTracer::Trace(const v1::Step& step) {
  if (timeline_ == nullptr) return {nullptr, Timeline::Kind::kStep, ""};
  int64_t tokens = 0;
  int64_t context = 0;
  bool continues = false;
  for (const v1::Chunk& chunk : step.chunks()) {
    int64_t& end = ends_[chunk.slot()];
    continues |= end > 0 && end == chunk.position();
    end = int64_t{chunk.position()} + TokenCount(chunk);
    tokens += TokenCount(chunk);
    context += end;
  }
  return {timeline_,
          Timeline::Kind::kStep,
          tokens == step.chunks_size() ? "decode" : "prefill",
          {{{"tokens", tokens},
            {"sequences", step.chunks_size()},
            {"context", context},
            {"continues", continues ? 1 : 0}}}};
}

const char* SpanNameOf(BlockKind kind) {
  switch (kind) {
    case BlockKind::kEmbedding:
      return "embedding";
    case BlockKind::kAttention:
    case BlockKind::kLatentAttention:
      return "attention";
    case BlockKind::kDeltaNet:
      return "DeltaNet";
    case BlockKind::kMlp:
      return "MLP";
    case BlockKind::kRouter:
    case BlockKind::kExpert:
    case BlockKind::kSharedExpert:
      return "experts";
    case BlockKind::kHead:
      break;
  }
  return "head";
}

}  // namespace anyshard
