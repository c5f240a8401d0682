// Reads the fields of the blocks with state, as config_fields.h does the
// others.

#ifndef ANYSHARD_COMMON_MODEL_RECURRENT_FIELDS_H_
#define ANYSHARD_COMMON_MODEL_RECURRENT_FIELDS_H_

#include "common/model/builder.h"

namespace anyshard::model {

DeltaNet ReadDeltaNet(const ConfigReader& config, const Norm& norm);

// Publishers group these fields, and transformers saves them apart too.
KimiDelta ReadKimiDelta(const ModelBuilder& model, const KimiDelta& defaults);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_RECURRENT_FIELDS_H_
