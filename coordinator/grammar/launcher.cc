#include "coordinator/grammar/launcher.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "coordinator/grammar/helper.h"

namespace anyshard::grammar {

// A process first says that it exists, so that a later death is its form's
// fault.
absl::StatusOr<Channel> Launcher::Launch() {
  // A helper that has just been killed may still take a request.
  for (int attempt = 0; attempt < 2; ++attempt) {
    ASSIGN_OR_RETURN(Channel process, AskHelper());
    if (Answer greeting; process.Receive(greeting)) return process;
  }
  return absl::UnavailableError(
      "constraints cannot be compiled now: no process could be started");
}

absl::StatusOr<Channel> Launcher::AskHelper() {
  const auto unavailable = [](const absl::Status& why) {
    return absl::UnavailableError(
        absl::StrCat("constraints cannot be compiled now: ", why.message()));
  };
  auto ends = Channel::Pair();
  if (!ends.ok()) return unavailable(ends.status());
  const std::lock_guard lock(mutex_);
  if (!helper_ || !helper_->SendChannel(ends->second)) {
    StopHelper();
    if (const absl::Status started = StartHelper(); !started.ok())
      return unavailable(started);
    if (!helper_->Send(vocabulary_()) || !helper_->SendChannel(ends->second))
      return unavailable(absl::InternalError("the helper process has ended"));
  }
  return std::move(ends->first);
}

absl::Status Launcher::StartHelper() {
  ASSIGN_OR_RETURN(auto ends, Channel::Pair());
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  const absl::Cleanup cleanup = [&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  };
  posix_spawn_file_actions_adddup2(&actions, ends.second.descriptor(),
                                   STDIN_FILENO);
  // XGrammar's warnings quote users' text, which the log must not hold.
  for (const int output : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_addopen(&actions, output, "/dev/null", O_WRONLY,
                                     0);
  // A client's socket would otherwise stay open for as long as the helper runs.
  posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  std::string name = "anyshard";
  std::string command = kHelperCommand;
  char* const arguments[] = {name.data(), command.data(), nullptr};
  // This is the running build, even if an upgrade has replaced its file.
  if (const int failure = posix_spawn(&pid_, "/proc/self/exe", &actions,
                                      &attributes, arguments, environ);
      failure != 0)
    return absl::ErrnoToStatus(failure, "cannot start the helper process");
  helper_ = std::move(ends.first);
  return absl::OkStatus();
}

void Launcher::StopHelper() {
  if (!helper_) return;
  helper_.reset();
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

}  // namespace anyshard::grammar
