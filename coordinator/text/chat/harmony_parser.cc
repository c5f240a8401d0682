#include "coordinator/text/chat/harmony_parser.h"

#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "coordinator/text/chat/markers.h"

namespace anyshard::chat {
namespace {

// Text is no header once it is past either of these.
constexpr size_t kMaxHeaderBytes = 384;
constexpr int kMaxOtherWords = 2;

// The one way in which a turn can begin without a marker.
constexpr absl::string_view kRecipient = " to=";

bool EndsMessage(absl::string_view unit) {
  return unit == harmony::kEnd || unit == harmony::kCall ||
         unit == harmony::kReturn;
}

// The model sometimes leaves out the markers that should come first.
bool BeginsHeader(absl::string_view unit) {
  return EndsMessage(unit) || unit == harmony::kStart ||
         unit == harmony::kChannel;
}

}  // namespace

struct HarmonyParser::Header {
  bool has_role = false;
  std::string channel;
  std::string recipient;
  int other_words = 0;  // Such as the content type.
};

HarmonyParser::HarmonyParser(CallParser calls, bool splits_reasoning,
                             absl::string_view prompt)
    : calls_(std::move(calls)), splits_reasoning_(splits_reasoning) {
  // The prompt may have begun the body as well.
  const size_t start = prompt.rfind(harmony::kStart);
  const size_t end = prompt.find(harmony::kMessage, start);
  if (end == prompt.npos) return;
  header_ = std::string(prompt.substr(start, end - start));
  BeginBody({.channel = ReadHeader().channel});
}

void HarmonyParser::Push(absl::string_view unit) {
  if (in_header_) return OnHeader(unit);
  if (!BeginsHeader(unit) || calls_.in_value()) return OnBody(unit);
  EndBody();
  in_header_ = true;
  header_ = std::string(unit);
}

OutputDelta HarmonyParser::Take() {
  OutputDelta delta = calls_.Take();
  delta.reasoning = std::exchange(reasoning_, "");
  return delta;
}

OutputDelta HarmonyParser::Finish(bool cut_off) {
  // The last word of a header that was cut off may be unfinished.
  if (in_header_ && ReadHeader().other_words > (cut_off ? kMaxOtherWords : 0))
    ReleaseHeader();
  if (!cut_off) EndBody();
  calls_.Finish(cut_off);
  return Take();
}

HarmonyParser::Header HarmonyParser::ReadHeader() const {
  std::vector<std::pair<absl::string_view, absl::string_view>> to_spaces;
  for (const absl::string_view marker : harmony::kMarkers)
    to_spaces.emplace_back(marker, " ");
  const std::string words = absl::StrReplaceAll(header_, to_spaces);
  Header header = {.has_role = in_first_header_};
  for (absl::string_view word :
       absl::StrSplit(words, absl::ByAnyChar(" \n"), absl::SkipEmpty())) {
    if (word == "assistant") {
      header.has_role = true;
    } else if (word == "analysis" || word == "commentary" || word == "final") {
      header.channel = std::string(word);
    } else if (absl::ConsumePrefix(&word, "to=")) {
      header.recipient = std::string(word);
    } else {
      ++header.other_words;
    }
  }
  return header;
}

void HarmonyParser::OnHeader(absl::string_view unit) {
  bool fits = header_.size() < kMaxHeaderBytes;
  if (unit == harmony::kMessage) {
    const Header header = ReadHeader();
    if (header.other_words <= kMaxOtherWords &&
        (header.has_role || !header.channel.empty() ||
         !header.recipient.empty()))
      return BeginBody(header);
    fits = false;
  } else if (unit == harmony::kStart) {
    fits = header_.empty() || EndsMessage(header_);
  } else if (EndsMessage(unit)) {
    fits = false;
  } else if (header_.size() < kRecipient.size()) {
    fits = (header_.empty() && unit == harmony::kChannel) ||
           absl::StartsWith(kRecipient, absl::StrCat(header_, unit));
  } else if (unit == " ") {
    fits &= ReadHeader().other_words <= kMaxOtherWords;
  }
  if (fits) return absl::StrAppend(&header_, unit);
  ReleaseHeader();
  Push(unit);
}

void HarmonyParser::BeginBody(const Header& header) {
  absl::string_view name = header.recipient;
  const bool is_function =
      absl::ConsumePrefix(&name, "functions.") || calls_.tools().Has(name);
  // No client answers the tools that the model was trained with, such as its
  // browser, so a message to one of them is only a thought.
  const bool is_thought =
      header.channel == "analysis" ||
      (header.channel == "commentary" && !name.empty() && !is_function);
  body_ = is_thought && splits_reasoning_ ? Body::kReasoning : Body::kContent;
  if (is_function && calls_.TakesCallTo(name)) {
    body_ = Body::kBeforeArguments;
    callee_ = std::string(name);
  }
  header_.clear();
  in_header_ = in_first_header_ = false;
  at_body_start_ = true;
}

void HarmonyParser::OnBody(absl::string_view text) {
  if (body_ == Body::kBeforeArguments) {
    if (absl::ascii_isspace(text[0])) return;
    body_ = text == "{" ? Body::kArguments : Body::kContent;
    if (body_ == Body::kArguments) calls_.OpenCall(callee_);
  }
  const bool at_start = std::exchange(at_body_start_, false);
  if (body_ == Body::kReasoning) {
    if (std::exchange(has_reasoning_, true) && at_start) reasoning_ += '\n';
    return absl::StrAppend(&reasoning_, text);
  }
  if (body_ == Body::kContent && std::exchange(has_content_, true) && at_start)
    calls_.Push("\n");
  calls_.Push(text);
}

void HarmonyParser::EndBody() {
  if (body_ == Body::kBeforeArguments) {
    OnBody("{");
    OnBody("}");
  }
  if (body_ != Body::kArguments) return;
  calls_.CloseCall();
  body_ = Body::kContent;
}

void HarmonyParser::ReleaseHeader() {
  in_header_ = in_first_header_ = false;
  if (!header_.empty()) OnBody(std::exchange(header_, ""));
}

}  // namespace anyshard::chat
