// Shared by the readers of quantization configs.

#ifndef ANYSHARD_COMMON_QUANT_SCHEME_FIELDS_H_
#define ANYSHARD_COMMON_QUANT_SCHEME_FIELDS_H_

#include <string>

#include "common/base/config_reader.h"
#include "common/quant/scheme.h"

namespace anyshard::quant {

// A number of inputs that share a scale, where zero stands for all of them.
int64_t ReadGroupSize(const ConfigReader& config, const std::string& key,
                      int64_t fallback);

// Sets the groups of `coding` from [rows, columns] or "ROWSxCOLUMNS".
void ReadBlockSize(const ConfigReader& config, const std::string& key,
                   Coding& coding);

// Adds `pattern`, which was found under `key`, to `selector`.
void AddPattern(const ConfigReader& config, const std::string& key,
                absl::string_view pattern, Selector& selector);

void ReadCompressedTensors(const ConfigReader& config, Scheme& scheme);
void ReadModelOpt(const ConfigReader& config, Scheme& scheme);

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_SCHEME_FIELDS_H_
