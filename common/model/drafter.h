// A drafter is a small model that guesses the next tokens: the checkpoint's
// multi-token-prediction layer, or another checkpoint with the same vocabulary.
//
// Its blocks join the last layer of the model that it serves. So they are
// planned, loaded and cached like any other, and share that model's pages.

#ifndef ANYSHARD_COMMON_MODEL_DRAFTER_H_
#define ANYSHARD_COMMON_MODEL_DRAFTER_H_

#include "common/model/model_spec.h"

namespace anyshard::model {

// Both must have their final encodings. The copies of the drafter's blocks have
// room for two states of each sequence, since guessing must be undone.
void AttachDrafter(ModelSpec drafter, ModelSpec& model);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_DRAFTER_H_
