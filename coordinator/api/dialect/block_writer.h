#ifndef ANYSHARD_COORDINATOR_API_DIALECT_BLOCK_WRITER_H_
#define ANYSHARD_COORDINATOR_API_DIALECT_BLOCK_WRITER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "coordinator/api/dialect/chat_builder.h"
#include "coordinator/api/dialect/reply_writer.h"

namespace anyshard::api {

// One stretch of a reply: an output item of Responses, or a content block of
// Messages.
struct Block {
  enum Kind { kReasoning, kText, kCall };

  Kind kind;
  std::string text;     // Of a call, its arguments.
  std::string call_id;  // These two are a call's.
  std::string name;
  bool cut_off = false;  // The output ended before the model had ended this.
};

// Cuts the output of one choice into blocks, of which one is open at a time. A
// finished reply has at least one.
class BlockWriter : public ReplyWriter {
 public:
  void Add(int prompt, const v1::GenerateResponse& response,
           std::string& events) final;
  int64_t held_bytes() const override { return held_bytes_; }

 protected:
  BlockWriter(const BlockCall& call, ErrorShape errors);

  // These append the events of a stream, about the last of blocks(). It has no
  // text yet when it opens.
  virtual void OnOpen(std::string& events) = 0;
  virtual void OnDelta(absl::string_view text, std::string& events) = 0;
  virtual void OnClose(std::string& events) = 0;

  const std::vector<Block>& blocks() const { return blocks_; }
  bool has_open_block() const { return open_; }
  // The choice's last message, once that has come.
  const v1::GenerateResponse& ending() const { return ending_; }
  // Those up to the last that added to the reasoning.
  int reasoning_tokens() const { return reasoning_tokens_; }

 private:
  void AddText(Block::Kind kind, const std::string& text, std::string& events);
  void AddFragment(const v1::ToolCallDelta& fragment, std::string& events);
  void Open(Block block, std::string& events);
  void Append(const std::string& text, std::string& events);
  void Close(std::string& events);

  const bool shows_reasoning_;
  const bool parallel_calls_;
  std::vector<Block> blocks_;
  bool open_ = false;
  v1::GenerateResponse ending_;
  int reasoning_tokens_ = 0;
  int undecided_tokens_ = 0;  // Since the last that added to anything.
  int64_t held_bytes_ = 0;
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_DIALECT_BLOCK_WRITER_H_
