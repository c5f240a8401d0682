#include "worker/profile/traced_collective.h"

#include <utility>

namespace anyshard::profile {

TracedBackend::Operation TracedCollective::Exchange(const char* name,
                                                    Timeline::Arg with,
                                                    int64_t bytes) {
  return TracedBackend::Operation(backend_, Timeline::Kind::kCollective, name,
                                  {{with, {"bytes", bytes}}});
}

absl::Status TracedCollective::AllReduce(Range group, DType dtype, void* data,
                                         int64_t count) {
  if (group.size() == 1) return inner_.AllReduce(group, dtype, data, count);
  const auto span =
      Exchange("AllReduce", {"ranks", group.size()}, count * SizeOf(dtype));
  return inner_.AllReduce(group, dtype, data, count);
}

bool TracedCollective::CanOverlap(Range group) const {
  return inner_.CanOverlap(group);
}

absl::Status TracedCollective::StartAllReduce(Range group, DType dtype,
                                              void* data, int64_t count) {
  const auto span = Exchange("StartAllReduce", {"ranks", group.size()},
                             count * SizeOf(dtype));
  return inner_.StartAllReduce(group, dtype, data, count);
}

absl::Status TracedCollective::AwaitAllReduces(int64_t spared) {
  const TracedBackend::Operation span(backend_, Timeline::Kind::kCollective,
                                      "AwaitAllReduces",
                                      {{{"spared", spared}}});
  return inner_.AwaitAllReduces(spared);
}

absl::Status TracedCollective::AllGather(Range group, const void* mine,
                                         int64_t bytes, void* all) {
  if (group.size() == 1) return inner_.AllGather(group, mine, bytes, all);
  const auto span = Exchange("AllGather", {"ranks", group.size()}, bytes);
  return inner_.AllGather(group, mine, bytes, all);
}

absl::Status TracedCollective::Send(int peer, const void* data, int64_t bytes) {
  const auto span = Exchange("Send", {"peer", peer}, bytes);
  return inner_.Send(peer, data, bytes);
}

absl::Status TracedCollective::Receive(int peer, void* data, int64_t bytes) {
  const auto span = Exchange("Receive", {"peer", peer}, bytes);
  return inner_.Receive(peer, data, bytes);
}

void TracedCollective::Abort(absl::Status reason) {
  inner_.Abort(std::move(reason));
}

}  // namespace anyshard::profile
