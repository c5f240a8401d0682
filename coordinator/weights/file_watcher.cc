#include "coordinator/weights/file_watcher.h"

#include <chrono>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/net/manifest.h"

namespace anyshard::weights {
namespace {

// Less than the time for which a worker that joins is kept waiting.
constexpr std::chrono::milliseconds kInterval{400};
// A file that was touched counts as changed until it has been hashed. That
// waits, since it is probably still being written.
constexpr int kQuietLooks = 8;

}  // namespace

FileWatcher::FileWatcher(Callbacks callbacks)
    : callbacks_(std::move(callbacks)) {
  LookAt(Clock::now());
}

void FileWatcher::LookAt(TimePoint time) {
  thread_.PostAt(time, [this] {
    callbacks_.report(Look());
    LookAt(Clock::now() + kInterval);
  });
}

ChangedFiles FileWatcher::Look() {
  const Sightings before = std::exchange(sightings_, {});
  const auto first_changed = [&](const std::string& folder, const auto& files) {
    std::string changed;
    for (const v1::WeightsFile& entry : files) {
      const std::string path = absl::StrCat(folder, "/", entry.name());
      if (!Matches(path, entry, before) && changed.empty()) changed = path;
    }
    return changed;
  };
  ChangedFiles changed = {.model = callbacks_.model()};
  changed.model_file =
      first_changed(changed.model->folder, changed.model->source.files());
  if (changed.model_file.empty()) {
    changed.model_file =
        first_changed(changed.model->draft_folder,
                      changed.model->source.draft_model().files());
  }
  // Copies, since a reference would keep an adapter on the workers.
  std::vector<Adapter> adapters;
  for (const auto all = callbacks_.adapters(); const auto& entry : *all)
    adapters.push_back(*entry.second);
  for (const Adapter& adapter : adapters) {
    if (!first_changed(adapter.source.folder(), adapter.source.files()).empty())
      changed.adapter_digests.insert(adapter.digest);
  }
  return changed;
}

bool FileWatcher::Matches(const std::string& path, const v1::WeightsFile& entry,
                          const Sightings& before) {
  const std::pair key = {path, entry.hash()};
  Sighting sighting = {.local_stamp = checkpoint::LocalStampOf(path),
                       .looks_until_hashed = 1};
  if (const auto last = before.find(key); last != before.end()) {
    if (last->second.local_stamp == sighting.local_stamp) {
      sighting = last->second;
    } else {
      sighting.looks_until_hashed = kQuietLooks;
    }
  }
  if (sighting.looks_until_hashed > 0 && --sighting.looks_until_hashed == 0) {
    const absl::Status status =
        checkpoint::HashedFile::OpenAs(path, net::IdentityOf(entry), [this] {
          return stopping_ ? absl::CancelledError() : absl::OkStatus();
        }).status();
    sighting.matches = status.ok();
    // A read that failed has settled nothing.
    if (!status.ok() && !absl::IsFailedPrecondition(status))
      sighting.looks_until_hashed = kQuietLooks;
  }
  sightings_[key] = sighting;
  return sighting.matches;
}

}  // namespace anyshard::weights
