#include "tests/common/model/small_model.h"

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace anyshard::model {

absl::StatusOr<ModelSpec> SmallModel(absl::string_view changes) {
  Json config = Json::parse(R"({
      "model_type": "llama", "num_hidden_layers": 3, "hidden_size": 48,
      "num_attention_heads": 6, "num_key_value_heads": 2,
      "intermediate_size": 37, "vocab_size": 101,
      "max_position_embeddings": 512})");
  config.update(Json::parse(absl::StrCat("{", changes, "}")));
  return DescribeModel(config);
}

}  // namespace anyshard::model
