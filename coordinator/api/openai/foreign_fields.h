// The fields of other servers' requests. One that would change the output is
// either put into our words or refused.

#ifndef ANYSHARD_COORDINATOR_API_OPENAI_FOREIGN_FIELDS_H_
#define ANYSHARD_COORDINATOR_API_OPENAI_FOREIGN_FIELDS_H_

#include <string>

#include "absl/status/status.h"
#include "common/base/json.h"

namespace anyshard::api {

// `body` is the object that `text` spells. Both get the fields that others
// stand for. The text is only added to, since the order of its keys shows in a
// prompt; of two equal keys the later counts.
//
// Errors name the field. They are InvalidArgument, or Unimplemented for one
// that has no equal here.
absl::Status TranslateForeignFields(Json& body, std::string& text);

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_OPENAI_FOREIGN_FIELDS_H_
