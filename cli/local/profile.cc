#include "cli/local/profile.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <memory>

#include "common/base/log.h"
#include "common/base/status.h"
#include "worker/profile/trace_file.h"

namespace anyshard::cli {
namespace {

constexpr std::chrono::seconds kPatience{5};

std::atomic<profile::TraceFile*> file_to_seal = nullptr;

void SealAndDie(int signal) {
  file_to_seal.load()->Seal();
  if (getpid() == 1) _exit(128 + signal);  // It cannot be killed.
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

absl::Status BeginProfile(const std::string& path) {
  ASSIGN_OR_RETURN(std::unique_ptr<profile::TraceFile> file,
                   profile::TraceFile::Open(path, /*fresh=*/true));
  // Workers die only after this process, and the seal has to hold until then.
  file->Bequeath();
  file_to_seal = file.release();
  // Commands that stop in good order replace these handlers.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(signal, SealAndDie) == SIG_IGN)
      std::signal(signal, SIG_IGN);
  }
  return absl::OkStatus();
}

void AwaitProfile(const std::string& path) {
  // If it cannot be opened, MendProfile says so.
  const auto file = profile::TraceFile::Open(path, /*fresh=*/false);
  if (file.ok()) (*file)->AwaitOthers(kPatience);
}

void MendProfile(const std::string& path) {
  const auto file = profile::TraceFile::Open(path, /*fresh=*/false);
  const auto nothing = [](int64_t /*size*/) { return absl::string_view(); };
  const absl::Status status =
      file.ok() ? (*file)->Append(kPatience, nothing) : file.status();
  if (!status.ok()) LogWarning("%s", status.message());
}

}  // namespace anyshard::cli
