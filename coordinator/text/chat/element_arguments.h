#ifndef ANYSHARD_COORDINATOR_TEXT_CHAT_ELEMENT_ARGUMENTS_H_
#define ANYSHARD_COORDINATOR_TEXT_CHAT_ELEMENT_ARGUMENTS_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "coordinator/text/chat/tool_set.h"

namespace anyshard::chat {

// Translates the arguments of one of MiniMax M3's calls to JSON, as they
// arrive. A token stands before each of these tags:
//
//   <city>Oslo</city><days><item>1</item><item>2</item></days>
//
// Only the schema tells a number from a string, or an empty array from an empty
// object. A tag that stands within text, and does not close it, is text too.
class ElementArguments {
 public:
  // `token` must outlive this. The caller has written the first brace.
  ElementArguments(absl::string_view token, const ValueSchema& parameters);

  // False for text where only a tag may come, and for all that follows a tag
  // which closes nothing.
  bool Takes(absl::string_view unit) const;
  // Takes the next marker or character, and returns the JSON that it decides.
  std::string Push(absl::string_view unit);

  // The rest of the JSON, with all elements closed, unless a tag is broken.
  std::string Close();
  // Or else only what was held back.
  std::string Flush();

  // Whether `unit` is the whole closing tag of the innermost element.
  bool IsClosedBy(absl::string_view unit) const;
  bool in_value() const { return open_.back().closer == 0; }
  bool is_between_arguments() const {
    return open_.size() == 1 && tag_.empty();
  }

 private:
  struct Element {
    std::string name;
    ValueSchema schema;
    ArgumentType type;
    char closer = 0;  // Its bracket in JSON, once it has children.
    size_t children = 0;
  };

  void OnTag();
  void AddText(absl::string_view text);
  void OpenElement(absl::string_view name);
  void CloseElement();

  absl::string_view token_;
  std::vector<Element> open_;  // The first stands for the call.
  std::string tag_;            // From its token on, until it ends.
  std::string text_;           // Of the innermost element, unless streamed.
  std::string json_;
  bool is_broken_ = false;
};

}  // namespace anyshard::chat

#endif  // ANYSHARD_COORDINATOR_TEXT_CHAT_ELEMENT_ARGUMENTS_H_
