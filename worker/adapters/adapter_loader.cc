#include "worker/adapters/adapter_loader.h"

#include <atomic>
#include <cstring>
#include <future>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/json.h"
#include "common/base/units.h"
#include "worker/adapters/factor_reader.h"

namespace anyshard::lora {
namespace {

// Bounds how long steps wait, and the host memory on the way.
constexpr int64_t kPortionBytes = 8 * kMiB;

absl::StatusOr<std::unique_ptr<Matrix>> ToDevice(const HostMatrix& host,
                                                 Backend& backend) {
  const int64_t row_bytes = host.columns * SizeOf(host.dtype);
  return backend.Load({host.rows, host.columns, host.dtype,
                       quant::FormatOf(host.dtype), [&](Range rows, void* out) {
                         std::memcpy(
                             out, host.values.data() + rows.begin * row_bytes,
                             rows.size() * row_bytes);
                         return absl::OkStatus();
                       }});
}

}  // namespace

class AdapterLoader::Job {
 public:
  Job(v1::LoadAdapter request, AdapterBank& bank, const Callbacks& callbacks)
      : request_(std::move(request)),
        bank_(bank),
        callbacks_(callbacks),
        left_(bank.blocks()) {}

  int slot() const { return request_.slot(); }
  bool cancelled() const { return cancelled_; }
  void Cancel() { cancelled_ = true; }

  void StartReading() {
    portion_ = std::async(std::launch::async, [this] {
      absl::StatusOr<std::vector<HostLane>> portion = ReadPortion();
      has_read_ = true;
      callbacks_.wake();
      return portion;
    });
  }
  bool has_read() const { return has_read_; }

  // Takes what has been read. Returns whether the bank now has the adapter.
  absl::StatusOr<bool> Install() {
    has_read_ = false;
    ASSIGN_OR_RETURN(const std::vector<HostLane> portion, portion_.get());
    std::map<const HostMatrix*, std::shared_ptr<const Matrix>> loaded;
    for (const HostLane& lane : portion) {
      for (const HostMatrix* host : {lane.first.get(), lane.second.get()}) {
        if (host == nullptr || loaded.contains(host)) continue;
        ASSIGN_OR_RETURN(loaded[host], ToDevice(*host, bank_.rank().backend));
      }
      std::vector<LaneFactors>& lanes = loaded_[lane.site];
      lanes.resize(bank_.sites().sites.at(lane.site).lanes);
      lanes[lane.lane] = {lane.rank, loaded[lane.first.get()],
                          loaded[lane.second.get()]};
    }
    if (!left_.empty()) return false;
    RETURN_IF_ERROR(bank_.Add(slot(), std::move(loaded_)));
    return true;
  }

 private:
  absl::Status Open() {
    const runner::RankContext& rank = bank_.rank();
    ASSIGN_OR_RETURN(adapter_, callbacks_.open(request_.source(), rank.model));
    const int limit = rank.plan.capacity.adapter_rank;
    if (adapter_.binding.rank > limit) {
      return adapter::RefuseAdapter(
          request_.source().folder(),
          {absl::StrFormat("its r is %d, but --max-lora-rank is %d",
                           adapter_.binding.rank, limit)});
    }
    reader_.emplace(adapter_, rank.plan.float32);
    AnnounceFactors();
    return absl::OkStatus();
  }

  // They are small and many, so a round trip for each would be most of a load.
  void AnnounceFactors() const {
    std::set<std::string> announced;
    for (const loader::LoadedBlock& block : left_) {
      if (block.owned.empty()) continue;
      for (const adapter::LowRankUpdate& update :
           adapter_.binding.updates[block.index]) {
        for (const adapter::Factor* factor : {&update.columns, &update.rows}) {
          if (!announced.insert(factor->tensor).second) continue;
          const std::vector<int64_t>& shape =
              adapter_.weights->tensors().at(factor->tensor).shape;
          adapter_.weights->WillRead(factor->tensor, {0, shape[0]},
                                     {0, shape[1]});
        }
      }
    }
  }

  absl::StatusOr<std::vector<HostLane>> ReadPortion() {
    if (!reader_) RETURN_IF_ERROR(Open());
    std::vector<HostLane> portion;
    const int64_t end = reader_->bytes() + kPortionBytes;
    for (; !left_.empty() && reader_->bytes() < end; left_ = left_.subspan(1))
      RETURN_IF_ERROR(reader_->Read(left_.front(), portion));
    return portion;
  }

  const v1::LoadAdapter request_;
  AdapterBank& bank_;
  const Callbacks& callbacks_;
  bool cancelled_ = false;
  LoadedAdapter loaded_;
  // These three are the reading thread's while it runs.
  adapter::OpenedAdapter adapter_;
  std::optional<FactorReader> reader_;
  std::span<const loader::LoadedBlock> left_;
  std::atomic<bool> has_read_ = false;
  // Last, as its destructor waits for that thread.
  std::future<absl::StatusOr<std::vector<HostLane>>> portion_;
};

AdapterLoader::AdapterLoader(AdapterBank& bank, Callbacks callbacks)
    : bank_(bank), callbacks_(std::move(callbacks)) {}

AdapterLoader::~AdapterLoader() = default;

void AdapterLoader::Report(int slot, const absl::Status& status) const {
  v1::AdapterLoaded report;
  report.set_slot(slot);
  report.set_error(ToValidUtf8(status.message()));
  callbacks_.report(std::move(report));
}

AdapterLoader::Job* AdapterLoader::Find(int slot) const {
  for (const std::unique_ptr<Job>& job : jobs_) {
    if (job->slot() == slot && !job->cancelled()) return job.get();
  }
  return nullptr;
}

absl::Status AdapterLoader::Handle(const v1::CoordinatorMessage& message) {
  if (message.has_unload_adapter())
    return Unload(message.unload_adapter().slot());
  if (message.has_load_adapter()) Load(message.load_adapter());
  return Advance();
}

void AdapterLoader::Load(const v1::LoadAdapter& request) {
  const int slot = request.slot();
  if (!Range{0, bank_.slots()}.Contains(slot) || bank_.Holds(slot) ||
      Find(slot) != nullptr) {
    Report(slot, absl::InternalError(
                     absl::StrFormat("adapter slot %d is not free", slot)));
    return;
  }
  jobs_.push_back(std::make_unique<Job>(request, bank_, callbacks_));
  if (jobs_.size() == 1) jobs_.front()->StartReading();
}

absl::Status AdapterLoader::Unload(int slot) {
  if (Job* job = Find(slot)) {
    job->Cancel();
    Report(slot, absl::CancelledError("the adapter was unloaded meanwhile"));
  }
  return bank_.Remove(slot);
}

absl::Status AdapterLoader::Advance() {
  if (jobs_.empty() || !jobs_.front()->has_read()) return absl::OkStatus();
  Job& job = *jobs_.front();
  const absl::StatusOr<bool> ended = job.cancelled() ? true : job.Install();
  if (absl::IsUnavailable(ended.status())) return ended.status();
  if (!ended.ok() || *ended) {
    if (!job.cancelled()) Report(job.slot(), ended.status());
    do {
      jobs_.pop_front();
    } while (!jobs_.empty() && jobs_.front()->cancelled());
  }
  if (!jobs_.empty()) jobs_.front()->StartReading();
  return absl::OkStatus();
}

}  // namespace anyshard::lora
