#ifndef ANYSHARD_COORDINATOR_FRONTEND_RESPONSE_SINK_H_
#define ANYSHARD_COORDINATOR_FRONTEND_RESPONSE_SINK_H_

#include "absl/status/status.h"
#include "anyshard/v1/inference.pb.h"

namespace anyshard::frontend {

// Where one request's output goes. Calls come from any thread, one at a time,
// and must not block.
class ResponseSink {
 public:
  virtual ~ResponseSink() = default;
  // The request was accepted. Comes before any Write; a request that is refused
  // goes straight to Finish.
  virtual void Start() {}
  virtual void Write(v1::GenerateResponse response) = 0;
  // The last call, made exactly once.
  virtual void Finish(absl::Status status) = 0;
};

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_RESPONSE_SINK_H_
