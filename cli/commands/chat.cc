// A conversation with a running coordinator. Standard output carries the
// answers and nothing else; prompts, reasoning and notes go to standard error.

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cli/options.h"
#include "common/base/queue.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "coordinator/text/unicode.h"

namespace anyshard::cli {
namespace {

constexpr std::chrono::milliseconds kInterruptPoll{20};
constexpr absl::string_view kNewPrompt = "\n> ";

std::atomic<bool> awaiting_input = false;
std::atomic<bool> interrupted = false;

// The terminal itself discards a half-typed line.
void OnInterruptAtTerminal(int /*signal*/) {
  interrupted = true;
  if (awaiting_input)
    std::ignore = write(STDERR_FILENO, kNewPrompt.data(), kNewPrompt.size());
}

// Piped input cannot be ended with Ctrl-D, so only one Ctrl-C is survived.
void OnInterruptInPipe(int signal) {
  interrupted = true;
  std::signal(signal, SIG_DFL);
  if (awaiting_input) std::raise(signal);
}

// Cancels a stream on Ctrl-C, which a signal handler may not do itself.
class CancelOnInterrupt {
 public:
  explicit CancelOnInterrupt(ResponseStream& stream)
      : watcher_([this, &stream] {
          while (!done_.PopUntil(std::chrono::steady_clock::now() +
                                 kInterruptPoll)) {
            if (interrupted) stream.Cancel();
          }
        }) {}
  ~CancelOnInterrupt() {
    done_.Push(true);
    watcher_.join();
  }

 private:
  Queue<bool> done_;
  std::thread watcher_;
};

// Escapes control characters, but not the tabs that code is indented with.
std::string Harmless(absl::string_view text) {
  return absl::StrJoin(absl::StrSplit(text, '\t'), "\t",
                       [](std::string* out, absl::string_view part) {
                         *out += Printable(part);
                       });
}

// Shows one answer as it arrives.
class AnswerPrinter {
 public:
  void Print(const v1::GenerateResponse& part) {
    if (!part.reasoning().empty()) {
      Enter(Section::kReasoning);
      std::cerr << (dim_ ? "\033[2m" : "") + Harmless(part.reasoning()) +
                       (dim_ ? "\033[0m" : "");
    }
    if (!part.text().empty()) {
      Enter(Section::kAnswer);
      std::cout << Harmless(part.text()) << std::flush;
    }
  }

  void Finish() { Enter(Section::kNone); }

 private:
  enum class Section { kNone, kReasoning, kAnswer };

  static bool CanDim() {
    const char* term = std::getenv("TERM");
    return isatty(STDERR_FILENO) && std::getenv("NO_COLOR") == nullptr &&
           term != nullptr && absl::string_view(term) != "dumb";
  }

  void Enter(Section section) {
    if (section == section_) return;
    if (section_ == Section::kReasoning) std::cerr << "\n[end of reasoning]\n";
    if (section_ == Section::kAnswer) std::cout << '\n' << std::flush;
    if (section == Section::kReasoning) std::cerr << "[reasoning]\n";
    section_ = section;
  }

  const bool dim_ = CanDim();
  Section section_ = Section::kNone;
};

class Conversation {
 public:
  Conversation(Client client, const Options& options)
      : client_(std::move(client)),
        system_(options.system),
        request_(options.request) {
    Clear();
  }

  void Clear() {
    history().Clear();
    if (system_) Add("system", *system_);
  }

  // Prints the answer. The history gets as much of it as was shown, and loses a
  // question that got none.
  absl::Status Ask(const std::string& question) {
    if (text::FindInvalidUtf8(question))
      return absl::InvalidArgumentError(
          "the input is not UTF-8: convert it, or set the terminal to UTF-8");
    Add("user", question);
    std::string answer;
    const absl::Status status = StreamAnswer(answer);
    if (answer.empty()) {
      history().RemoveLast();
    } else {
      Add("assistant", answer);
    }
    return status;
  }

 private:
  google::protobuf::RepeatedPtrField<v1::ChatMessage>& history() {
    return *request_.mutable_prompt()->mutable_chat()->mutable_messages();
  }

  void Add(const std::string& role, const std::string& content) {
    v1::ChatMessage& message = *history().Add();
    message.set_role(role);
    message.set_content(content);
  }

  absl::Status StreamAnswer(std::string& answer) {
    ResponseStream stream = client_.Stream(request_);
    const CancelOnInterrupt canceller(stream);
    AnswerPrinter printer;
    bool cut_off = false;
    while (const std::optional<v1::GenerateResponse> part = stream.Next()) {
      printer.Print(*part);
      if (!std::cout)
        return absl::DataLossError("cannot write to standard output");
      answer += part->text();
      cut_off = part->finish_reason() == v1::FINISH_REASON_LENGTH;
    }
    printer.Finish();
    if (interrupted && absl::IsCancelled(stream.status())) {
      std::cerr << "[stopped]\n";
      return absl::OkStatus();
    }
    if (cut_off)
      std::cerr << "[cut off by --max-tokens or the end of the context]\n";
    return stream.status();
  }

  const Client client_;
  const std::optional<std::string> system_;
  v1::GenerateRequest request_;
};

// Returns the next line that is not blank, or nothing at the end of the input.
std::optional<std::string> ReadMessage(bool at_terminal) {
  awaiting_input = true;
  std::optional<std::string> message;
  for (std::string line; !message;) {
    if (at_terminal) std::cerr << "> ";
    if (!std::getline(std::cin, line)) break;
    // What cannot be decoded is for the conversation to refuse.
    line = DecodeText(line + '\n', "").value_or(line);
    const absl::string_view text = absl::StripSuffix(line, "\n");
    if (!absl::StripAsciiWhitespace(text).empty()) message.emplace(text);
  }
  interrupted = false;
  awaiting_input = false;
  return message;
}

}  // namespace

absl::Status ChatCommand(const Options& options) {
  if (options.system && text::FindInvalidUtf8(*options.system))
    return absl::InvalidArgumentError("--system is not UTF-8");
  ASSIGN_OR_RETURN(const Client client, Client::Create(options.client));
  ASSIGN_OR_RETURN(const v1::ModelInfo model,
                   client.GetModelInfo({.timeout = kQueryTimeout}));
  if (!model.has_chat_template()) {
    return absl::FailedPreconditionError(
        model.name() +
        " has no chat template: start the server with --chat-template FILE");
  }

  const bool at_terminal = isatty(STDIN_FILENO);
  std::signal(SIGINT, at_terminal ? OnInterruptAtTerminal : OnInterruptInPipe);
  if (at_terminal) {
    std::cerr << "Chatting with " << Printable(model.name())
              << ".\nCtrl-C stops an answer, /clear starts afresh, and Ctrl-D "
                 "leaves.\n";
  }
  Conversation conversation(client, options);
  while (const std::optional<std::string> message = ReadMessage(at_terminal)) {
    if (at_terminal && *message == "/clear") {
      conversation.Clear();
    } else if (absl::Status status = conversation.Ask(*message); !status.ok()) {
      // Someone at a terminal can try again, and keeps the history.
      if (!at_terminal || !std::cout) return status;
      std::cerr << "anyshard: " << Printable(status.message()) << '\n';
    }
  }
  if (at_terminal) std::cerr << '\n';
  return absl::OkStatus();
}

}  // namespace anyshard::cli
