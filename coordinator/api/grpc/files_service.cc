#include "coordinator/api/grpc/files_service.h"

#include <xxhash.h>

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "anyshard/v1/files.grpc.pb.h"
#include "common/base/executor.h"
#include "common/base/json.h"
#include "common/base/status.h"

namespace anyshard::api {
namespace {

constexpr int kThreads = 8;
// Replies that are being read or sent. The first bounds memory, and the second
// keeps a worker that has stopped receiving from holding up the others.
constexpr int kMaxReplies = 256;
constexpr int kMaxRepliesPerPeer = 16;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          ToValidUtf8(status.message())};
}

class FilesService final : public v1::Files::CallbackService {
 public:
  using Authorizer =
      std::function<absl::Status(const grpc::ServerContextBase&)>;

  FilesService(const weights::SharedFiles& files, Authorizer authorize)
      : files_(files), authorize_(std::move(authorize)) {}

  grpc::ServerUnaryReactor* Read(grpc::CallbackServerContext* context,
                                 const v1::FileRequest* request,
                                 v1::FileBytes* reply) override {
    if (const absl::Status status = Admit(*context, *request); !status.ok()) {
      grpc::ServerUnaryReactor* refusal = context->DefaultReactor();
      refusal->Finish(ToGrpc(status));
      return refusal;
    }
    auto* call = new Call(*this, context->peer(), *request, *reply);
    const std::lock_guard lock(mutex_);
    waiting_.push_back(call);
    AnswerNext();
    return call;
  }

 private:
  // Deletes itself.
  struct Call final : grpc::ServerUnaryReactor {
    Call(FilesService& owner, std::string caller, const v1::FileRequest& in,
         v1::FileBytes& out)
        : service(owner), peer(std::move(caller)), request(in), reply(out) {}

    void OnCancel() override {
      if (service.Withdraw(this)) Finish(grpc::Status::CANCELLED);
    }
    void OnDone() override {
      service.Release(*this);
      delete this;
    }

    FilesService& service;
    const std::string peer;
    const v1::FileRequest& request;
    v1::FileBytes& reply;
    bool taken = false;  // Guarded by the service's mutex.
  };

  absl::Status Admit(const grpc::ServerContextBase& context,
                     const v1::FileRequest& request) const {
    RETURN_IF_ERROR(authorize_(context));
    if (request.runs_size() > 0 &&
        request.runs_size() <= checkpoint::kMaxFileRequestRuns)
      return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrFormat("a request must have 1 to %d entries in runs",
                        checkpoint::kMaxFileRequestRuns));
  }

  // False if a thread has taken it.
  bool Withdraw(Call* call) {
    const std::lock_guard lock(mutex_);
    return waiting_.remove(call) > 0;
  }

  void Release(const Call& call) {
    const std::lock_guard lock(mutex_);
    if (!call.taken) return;
    --replies_;
    if (--replies_to_[call.peer] == 0) replies_to_.erase(call.peer);
    AnswerNext();
  }

  // Null if no call waits for which there is room.
  Call* Take() {
    const std::lock_guard lock(mutex_);
    const auto next = std::ranges::find_if(waiting_, [this](const Call* call) {
      const auto replies = replies_to_.find(call->peer);
      return replies == replies_to_.end() ||
             replies->second < kMaxRepliesPerPeer;
    });
    if (replies_ == kMaxReplies || next == waiting_.end()) return nullptr;
    Call* const call = *next;
    waiting_.erase(next);
    call->taken = true;
    ++replies_;
    ++replies_to_[call->peer];
    return call;
  }

  // Each call that comes, and each reply that ends, lets at most one more
  // begin.
  void AnswerNext() {
    readers_.Post([this] {
      if (Call* call = Take())
        call->Finish(ToGrpc(Answer(call->request, call->reply)));
    });
  }

  absl::Status Answer(const v1::FileRequest& request,
                      v1::FileBytes& reply) const {
    std::vector<checkpoint::Runs> runs;
    for (const v1::FileRuns& some : request.runs()) {
      runs.push_back({.offset = some.offset(),
                      .bytes = some.bytes(),
                      .count = some.count(),
                      .pitch = some.pitch()});
    }
    ASSIGN_OR_RETURN(std::string bytes, files_.Read(request.file(), runs));
    reply.set_checksum(XXH3_64bits(bytes.data(), bytes.size()));
    reply.set_data(std::move(bytes));
    return absl::OkStatus();
  }

  const weights::SharedFiles& files_;
  const Authorizer authorize_;
  std::mutex mutex_;
  std::list<Call*> waiting_;
  int replies_ = 0;
  std::map<std::string, int> replies_to_;  // By peer.
  Executor readers_{kThreads};  // Last, since its tasks use the rest.
};

}  // namespace

std::unique_ptr<grpc::Service> MakeFilesService(
    const weights::SharedFiles& files,
    std::function<absl::Status(const grpc::ServerContextBase&)> authorize) {
  return std::make_unique<FilesService>(files, std::move(authorize));
}

}  // namespace anyshard::api
