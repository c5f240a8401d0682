#ifndef ANYSHARD_COMMON_MODEL_ROPE_H_
#define ANYSHARD_COMMON_MODEL_ROPE_H_

#include <optional>
#include <string>
#include <vector>

#include "common/model/builder.h"

namespace anyshard::model {

struct RopeOptions {
  double theta = 1e4;  // If the config has no rope_theta.
  // The channels that are rotated if the config has no partial_rotary_factor.
  // Unset, whole heads are, and a factor is refused.
  std::optional<int64_t> channels;
  bool interleaved = false;  // See RopeSpec.
  // Accepts mrope_section. Its sections turn by time, height and width, which
  // are all the same in text.
  bool multimodal = false;
  // The config must describe it, as the family's default is not a plain rope.
  bool required = false;
  bool queries_grow = false;  // Accepts llama_4_scaling_beta.
  // Further channels of a head, which partial_rotary_factor may count.
  int64_t unrotated = 0;
  // If set, only this entry of rope_parameters is read. Without one, the rope
  // is as given above, but for what HasSharedScaling finds.
  const char* layer_type = nullptr;
  enum class Shared {
    kRefuse,
    kTake,
    kIgnore
  } shared_scaling = Shared::kRefuse;
};

// Whether the config scales its rope without naming a type of layer.
bool HasSharedScaling(const ConfigReader& config);

// Reads the rotary embedding of heads with `head_dim` channels, in its old or
// new spelling. Most families only call ReadRope. One with a kind of scaling of
// its own looks at type(), and adjusts a copy of unscaled() instead.
class RopeReader {
 public:
  RopeReader(ModelBuilder& model, int64_t head_dim,
             const RopeOptions& options = {});

  // Applies one of the usual kinds of scaling, which may raise the model's
  // max_positions, and refuses any other.
  Rope Read();
  // After Read: the gain that latent attention gives its queries and its keys.
  double ReadLatentGain() const;

  const RopeSpec& unscaled() const { return unscaled_; }
  // The kind of scaling, or "default".
  const std::string& type() const { return type_; }
  void RefuseType(absl::string_view reason) const;

  // These three are only for a type other than "default".
  // rope_scaling or rope_parameters, whichever the config uses.
  const ConfigReader& fields() const { return *fields_; }
  // The context that the model was trained with before it was scaled.
  int64_t ReadTrainedPositions() const;
  // The list `key` of those fields, with a positive number for each frequency.
  std::vector<float> ReadFactors(const std::string& key) const;

 private:
  void FindFields();
  void FindFieldsOfLayerType();
  // The fields if they have `key`, or else the config.
  const ConfigReader& HolderOf(const std::string& key) const;
  std::optional<double> NumberOf(const std::string& key) const;
  int64_t ReadChannels(int64_t head_dim) const;
  void ReadGrowth();

  ModelBuilder& model_;
  const RopeOptions options_;
  const char* fields_key_ = "rope_scaling";
  std::optional<ConfigReader> fields_;
  bool only_scaling_ = false;  // The fields give no theta and no channels.
  const char* type_key_ = "type";
  std::string type_ = "default";
  double theta_ = 0;
  double factor_ = 1;
  RopeSpec unscaled_;
};

inline Rope ReadRope(ModelBuilder& model, int64_t head_dim,
                     const RopeOptions& options = {}) {
  return RopeReader(model, head_dim, options).Read();
}

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_ROPE_H_
