#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_VALUE_DELIMITER_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_VALUE_DELIMITER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/string_view.h"
#include "coordinator/text/chat/markers.h"
#include "coordinator/text/chat/tool_set.h"

namespace anyshard::chat {

// Finds the end of each value in the formats that write arguments between tags.
// Their templates escape nothing, so a value may hold any of those tags.
//
// A closing tag ends a value if what the template writes next follows it: a key
// that the call may still take, another call, or the end of the turn. A whole
// call that is quoted within a value stays in it. Text that the template would
// not have written, such as a value that is never closed, is read leniently,
// but only where the strict reading fails or leaves out a required key.
//
// Mostly the next tag decides. Otherwise the verdict waits for the turn's end.
class ValueDelimiter {
 public:
  enum class Verdict { kText, kEnd, kUnknown };

  explicit ValueDelimiter(const CallMarkers& markers) : markers_(markers) {}

  // `parameters` must outlive the call.
  void BeginCall(const ToolParameters& parameters);
  void BeginValue(absl::string_view key, ArgumentType type);
  // The value began on a line of its own, as Qwen's template writes it.
  void ExpectLines() { has_lines_ = true; }

  // Whether the value ends before `ahead`, which is all the text that is not
  // yet judged. `value` is what came before, and may be left empty if only a
  // string is allowed. After kUnknown, ask again with more text.
  Verdict Judge(absl::string_view value, absl::string_view ahead);

  // No text will follow `ahead`, so that no verdict is kUnknown from now on.
  void EndTurn(absl::string_view value, absl::string_view ahead, bool cut_off);

 private:
  struct Seam;
  class Cursor;

  // What is known once the turn has ended. A place is given by the number of
  // bytes that follow it, so a later place is a smaller number.
  struct Survey {
    std::string text;
    bool cut_off = false;
    size_t last_exact_seam = SIZE_MAX;
    absl::flat_hash_map<std::string, size_t> last_exact_key;
    absl::flat_hash_set<size_t> ends_before_a_call;
    absl::flat_hash_map<size_t, size_t> quoted_calls;  // From start to end.
  };

  Seam ReadSeam(Cursor& cursor, bool has_lines, bool at_line_start) const;
  bool MayTake(absl::string_view key) const;
  bool MayEndInALiteral(absl::string_view value);
  void SkipLiteral(size_t start);
  Verdict JudgeEarly(const Seam& seam, Cursor& cursor) const;
  bool EndsValue(const Seam& seam, size_t place) const;

  CallMarkers markers_;
  bool waits_for_the_end_ = false;
  std::optional<Survey> survey_;
  size_t text_until_ = SIZE_MAX;  // The end of a quoted call or a literal.

  const ToolParameters* parameters_ = nullptr;
  absl::flat_hash_set<std::string> keys_;  // Of this call so far.

  // Of the current value.
  ArgumentType type_;
  bool has_lines_ = false;
  bool is_empty_ = true;
  bool tried_literal_ = false;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_VALUE_DELIMITER_H_
