#ifndef ANYSHARD_COORDINATOR_WEIGHTS_ADMIN_OPTIONS_H_
#define ANYSHARD_COORDINATOR_WEIGHTS_ADMIN_OPTIONS_H_

#include <string>
#include <vector>

namespace anyshard::weights {

struct NamedAdapter {
  std::string name;
  std::string path;
};

struct AdminOptions {
  std::vector<NamedAdapter> adapters;  // Served from the start.
  // Zero is what those need, and some more if others can be loaded.
  int max_loras = 0;
  int max_lora_rank = 0;
  // The folders within which a call may name an adapter, and a checkpoint.
  // Empty: such calls are refused.
  std::string lora_root;
  std::string weights_root;
};

}  // namespace anyshard::weights

#endif  // ANYSHARD_COORDINATOR_WEIGHTS_ADMIN_OPTIONS_H_
