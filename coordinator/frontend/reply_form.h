// What a request demands of its reply, as a grammar is asked for it. Pure.

#ifndef ANYSHARD_COORDINATOR_FRONTEND_REPLY_FORM_H_
#define ANYSHARD_COORDINATOR_FRONTEND_REPLY_FORM_H_

#include <optional>

#include "absl/status/statusor.h"
#include "anyshard/v1/inference.pb.h"
#include "coordinator/frontend/prompt_encoder.h"
#include "coordinator/grammar/helper.pb.h"
#include "coordinator/weights/served_model.h"

namespace anyshard::frontend {

// Nothing if the reply is free. Errors are InvalidArgument. Takes time in
// proportion to the request, and reads no schema.
absl::StatusOr<std::optional<grammar::Form>> FormOf(
    const v1::GenerateRequest& request, const EncodedPrompt& prompt,
    chat::OutputFormat format, const weights::ServedModel& model);

// For a model that has a tokenizer.
grammar::Vocabulary VocabularyOf(const weights::ServedModel& model,
                                 chat::OutputFormat format);

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_REPLY_FORM_H_
