// A manifest lists the weights files of a model or an adapter.

#ifndef ANYSHARD_COMMON_NET_MANIFEST_H_
#define ANYSHARD_COMMON_NET_MANIFEST_H_

#include <string>

#include "anyshard/v1/cluster.pb.h"
#include "common/checkpoint/hashed_file.h"

namespace anyshard::net {

inline v1::WeightsFile ManifestEntry(const std::string& name,
                                     const checkpoint::FileIdentity& identity) {
  v1::WeightsFile entry;
  entry.set_name(name);
  entry.set_size(identity.size);
  entry.set_hash(identity.hash);
  entry.set_stamp(identity.stamp);
  entry.set_modified_ns(identity.modified_ns);
  return entry;
}

inline checkpoint::FileIdentity IdentityOf(const v1::WeightsFile& entry) {
  return {.size = entry.size(), .hash = entry.hash(), .stamp = entry.stamp()};
}

}  // namespace anyshard::net

#endif  // ANYSHARD_COMMON_NET_MANIFEST_H_
