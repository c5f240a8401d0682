#include "coordinator/weights/folder_history.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

namespace anyshard::weights {
namespace {

constexpr size_t kMaxFolders = 256;

}  // namespace

void FolderHistory::NoteLoaded(const std::string& folder,
                               const v1::ModelSource& source) {
  Load load = {.folder = folder};
  for (const v1::WeightsFile& file : source.files())
    load.files[file.name()] = file;
  const std::lock_guard lock(mutex_);
  std::erase_if(loads_, [&](const Load& old) { return old.folder == folder; });
  if (loads_.size() == kMaxFolders) loads_.pop_front();
  loads_.push_back(std::move(load));
}

absl::Status FolderHistory::CheckWhole(const std::string& folder,
                                       const v1::ModelSource& source) const {
  const std::lock_guard lock(mutex_);
  const auto last = std::ranges::find(loads_, folder, &Load::folder);
  if (last == loads_.end()) return absl::OkStatus();
  std::vector<std::string> untouched;
  bool has_news = false;
  for (const v1::WeightsFile& file : source.files()) {
    const auto old = last->files.find(file.name());
    if (old == last->files.end() || old->second.hash() != file.hash()) {
      has_news = true;
    } else if (old->second.modified_ns() == file.modified_ns()) {
      untouched.push_back(file.name());
    }
  }
  if (untouched.empty() || !has_news) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%d of the %d weights files in %s, such as %s, are untouched since they "
      "were last loaded, and others are new: wait until the checkpoint has "
      "been saved, or set allow_partial if this is meant",
      untouched.size(), source.files_size(), folder, untouched.front()));
}

}  // namespace anyshard::weights
