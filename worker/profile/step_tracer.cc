#include "worker/profile/step_tracer.h"

namespace anyshard::profile {

Timeline::Span StepTracer::Trace(const runner::Step& step) {
  if (timeline_ == nullptr) return {nullptr, Timeline::Kind::kStep, ""};
  int64_t tokens = 0;
  int64_t context = 0;
  bool continues = false;
  bool speculates = false;
  for (const runner::Chunk& chunk : step.chunks) {
    int64_t& end = ends_[chunk.slot];
    continues |= end > 0 && end == chunk.position;
    end = chunk.end();
    speculates |= chunk.draft > 0;
    tokens += chunk.size();
    context += end;
  }
  const char* name = tokens == std::ssize(step.chunks) ? "decode" : "prefill";
  return {timeline_,
          Timeline::Kind::kStep,
          speculates ? "speculate" : name,
          {{{"tokens", tokens},
            {"sequences", std::ssize(step.chunks)},
            {"context", context},
            {"continues", continues ? 1 : 0}}}};
}

const char* SpanNameOf(model::BlockKind kind) {
  switch (kind) {
    case model::BlockKind::kEmbedding:
      return "embedding";
    case model::BlockKind::kAttention:
    case model::BlockKind::kLatentAttention:
    case model::BlockKind::kCompressedAttention:
    case model::BlockKind::kIndexer:
      return "attention";
    case model::BlockKind::kMamba:
      return "Mamba";
    case model::BlockKind::kConnection:
      return "connection";
    case model::BlockKind::kNgrams:
    case model::BlockKind::kNgramTable:
      return "n-grams";
    case model::BlockKind::kDeltaNet:
      return "DeltaNet";
    case model::BlockKind::kMlp:
      return "MLP";
    case model::BlockKind::kRouter:
    case model::BlockKind::kExpert:
    case model::BlockKind::kLatentOutput:
    case model::BlockKind::kSharedExpert:
      return "experts";
    case model::BlockKind::kFusion:
      return "drafter";
    case model::BlockKind::kHead:
      break;
  }
  return "head";
}

}  // namespace anyshard::profile
