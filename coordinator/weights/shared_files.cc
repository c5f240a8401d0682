#include "coordinator/weights/shared_files.h"

#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/net/manifest.h"

namespace anyshard::weights {
namespace {

// The number of bytes.
absl::StatusOr<int64_t> CheckRuns(std::span<const checkpoint::Runs> runs,
                                  int64_t size) {
  int64_t total = 0;
  for (const checkpoint::Runs& some : runs) {
    if (!some.LieWithin(size)) {
      return absl::OutOfRangeError(absl::StrFormat(
          "%d runs of %d bytes, %d apart from byte %d on, are empty, overlap "
          "or lie outside the file, which has %d bytes",
          some.count, some.bytes, some.pitch, some.offset, size));
    }
    total += some.total();
    if (total > checkpoint::kMaxFileRequestBytes) {
      return absl::InvalidArgumentError(
          absl::StrFormat("a request may ask for %d bytes at most",
                          checkpoint::kMaxFileRequestBytes));
    }
  }
  return total;
}

}  // namespace

// Opened anew for each read, so that no descriptor is held, and so that a
// network file system shows what other hosts have written.
class SharedFiles::File {
 public:
  File(const std::shared_ptr<const void>& owner, const std::string& folder,
       v1::WeightsFile entry)
      : owner_(owner),
        entry_(std::move(entry)),
        path_(std::filesystem::path(folder) / entry_.name()),
        identity_(net::IdentityOf(entry_)) {}

  bool expired() const { return owner_.expired(); }
  bool Is(const v1::WeightsFile& entry) const {
    return entry.hash() == entry_.hash() && entry.size() == entry_.size() &&
           entry.name() == entry_.name();
  }

  absl::StatusOr<std::string> Read(std::span<const checkpoint::Runs> runs,
                                   int64_t total) {
    // A stamp also moves when a file is only touched, or linked to.
    constexpr int kAttempts = 3;
    std::string bytes(total, '\0');
    absl::Status status;
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      const absl::StatusOr<std::unique_ptr<checkpoint::HashedFile>> file =
          Open();
      status = file.ok() ? (*file)->Read(runs, bytes.data()) : file.status();
      if (status.ok()) return bytes;
      if (!absl::IsUnavailable(status)) break;
    }
    return absl::FailedPreconditionError(absl::StrCat(
        status.message(),
        ": put it back, or have the coordinator load the new one"));
  }

 private:
  // One at a time, so that a file that has been touched is hashed once.
  absl::StatusOr<std::unique_ptr<checkpoint::HashedFile>> Open() {
    const std::lock_guard lock(mutex_);
    ASSIGN_OR_RETURN(std::unique_ptr<checkpoint::HashedFile> file,
                     checkpoint::HashedFile::OpenAs(path_, identity_));
    identity_ = file->identity();
    return file;
  }

  const std::weak_ptr<const void> owner_;
  const v1::WeightsFile entry_;
  const std::string path_;
  std::mutex mutex_;
  // With the last stamp that was found to match.
  checkpoint::FileIdentity identity_;
};

void SharedFiles::Add(const ModelRef& model) {
  for (const v1::WeightsFile& entry : model->source.files())
    Add(model, model->folder, entry);
  for (const v1::WeightsFile& entry : model->source.draft_model().files())
    Add(model, model->draft_folder, entry);
}

void SharedFiles::Add(const AdapterRef& adapter) {
  for (const v1::WeightsFile& entry : adapter->source.files())
    Add(adapter, adapter->source.folder(), entry);
}

void SharedFiles::Add(const std::shared_ptr<const void>& owner,
                      const std::string& folder, const v1::WeightsFile& entry) {
  const std::lock_guard lock(mutex_);
  std::erase_if(files_, [](const auto& file) { return file->expired(); });
  files_.push_back(std::make_shared<File>(owner, folder, entry));
}

absl::StatusOr<std::string> SharedFiles::Read(
    const v1::WeightsFile& entry,
    std::span<const checkpoint::Runs> runs) const {
  std::vector<std::shared_ptr<File>> copies;
  {
    const std::lock_guard lock(mutex_);
    for (const std::shared_ptr<File>& file : files_) {
      if (file->Is(entry) && !file->expired()) copies.push_back(file);
    }
  }
  if (copies.empty()) {
    return absl::NotFoundError(
        "neither the model nor an adapter has a file of this name, size and "
        "hash");
  }
  ASSIGN_OR_RETURN(const int64_t total, CheckRuns(runs, entry.size()));
  absl::Status failure;
  for (auto copy = copies.rbegin(); copy != copies.rend(); ++copy) {
    absl::StatusOr<std::string> bytes = (*copy)->Read(runs, total);
    if (bytes.ok()) return bytes;
    failure.Update(bytes.status());
  }
  return absl::FailedPreconditionError(failure.message());
}

}  // namespace anyshard::weights
