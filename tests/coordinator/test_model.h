#ifndef ANYSHARD_TESTS_COORDINATOR_TEST_MODEL_H_
#define ANYSHARD_TESTS_COORDINATOR_TEST_MODEL_H_

#include <cstdint>
#include <string>

#include "anyshard/v1/cluster.pb.h"
#include "common/base/json.h"
#include "common/base/units.h"
#include "common/model/architectures.h"
#include "nlohmann/json.hpp"

namespace anyshard {

// 7.5 GiB of BF16 weights, and 64 KiB of F16 KV cache for each token.
inline model::ModelSpec TestModel() {
  return model::DescribeModel({{"model_type", "llama"},
                               {"num_hidden_layers", 16},
                               {"hidden_size", 4096},
                               {"num_attention_heads", 32},
                               {"num_key_value_heads", 8},
                               {"intermediate_size", 15360},
                               {"vocab_size", 40960},
                               {"max_position_embeddings", 32768}})
      .value();
}

inline v1::Registration WorkerOn(const std::string& host, int cores = 8,
                                 int64_t memory_bytes = 64 * kGiB) {
  v1::Registration worker;
  worker.set_protocol(v1::PROTOCOL_CURRENT);
  worker.set_version(ANYSHARD_VERSION);
  worker.set_host(host);
  worker.set_machine_id(host);
  worker.set_cpus(cores);
  worker.set_cores(cores);
  worker.set_memory_bytes(memory_bytes);
  return worker;
}

}  // namespace anyshard

#endif  // ANYSHARD_TESTS_COORDINATOR_TEST_MODEL_H_
