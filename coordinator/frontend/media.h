#ifndef ANYSHARD_COORDINATOR_FRONTEND_MEDIA_H_
#define ANYSHARD_COORDINATOR_FRONTEND_MEDIA_H_

#include "absl/status/status.h"
#include "coordinator/text/jinja/value.h"

namespace anyshard::frontend {

// InvalidArgument if a request, or one of its messages, has a field in which
// some other server takes images, video or audio. Ignoring it would have the
// model answer about what it never saw. Parts of a message's content are the
// chat template's to refuse.
absl::Status RefuseMedia(jinja::Value request);

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_MEDIA_H_
