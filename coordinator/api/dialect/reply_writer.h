#ifndef ANYSHARD_COORDINATOR_API_DIALECT_REPLY_WRITER_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_REPLY_WRITER_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "anyshard/v1/inference.pb.h"
#include "coordinator/api/dialect/errors.h"

namespace anyshard::api {

// Builds the reply to one request in the words of its API, whole or as a stream
// of events. For one thread at a time.
class ReplyWriter {
 public:
  ReplyWriter(bool streamed, ErrorShape error_shape)
      : streamed_(streamed), error_shape_(error_shape) {}
  virtual ~ReplyWriter() = default;

  // A stream's opening events, which are sent once the request is accepted.
  virtual std::string Begin() { return ""; }
  // Takes what is new in a choice of the prompt with this index. If the reply
  // is streamed, appends its events to `events`.
  virtual void Add(int prompt, const v1::GenerateResponse& response,
                   std::string& events) = 0;
  // Once all choices have finished: a stream's closing events, or the whole
  // reply.
  virtual std::string Finish() = 0;
  // The closing events of a stream that has failed.
  virtual std::string Abort(const absl::Status& error) = 0;

  // Roughly how much Finish would have to write.
  virtual int64_t held_bytes() const = 0;

  bool streamed() const { return streamed_; }
  ErrorShape error_shape() const { return error_shape_; }

 private:
  const bool streamed_;
  const ErrorShape error_shape_;
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_REPLY_WRITER_H_
