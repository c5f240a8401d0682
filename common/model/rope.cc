#include "common/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"

namespace anyshard::model {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

// Moves `frequency` a share `t` of the way to `frequency / factor`.
float Stretch(float frequency, double factor, double t) {
  t = std::clamp(t, 0.0, 1.0);
  return static_cast<float>((1 - t) * frequency + t * frequency / factor);
}

void ApplyLlama3(const ConfigReader& rope, double factor, double trained,
                 RopeSpec& spec) {
  const double low = rope.Number("low_freq_factor");
  const double high = rope.Number("high_freq_factor");
  for (float& frequency : spec.frequencies) {
    const double turns = trained * frequency / kTwoPi;
    frequency = Stretch(frequency, factor,
                        turns <= low    ? 1
                        : turns >= high ? 0
                                        : (high - turns) / (high - low));
  }
}

double YarnGain(double factor, double weight) {
  return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
}

void ApplyYarn(const ConfigReader& rope, double theta, double factor,
               double trained, RopeSpec& spec) {
  const auto channels = static_cast<double>(2 * spec.frequencies.size());
  // The pair that makes `key` turns over the trained context.
  const auto pair_turning = [&](const std::string& key, double fallback) {
    const double turns = rope.Number(key, 0);
    return channels *
           std::log(trained / ((turns > 0 ? turns : fallback) * kTwoPi)) /
           (2 * std::log(theta));
  };
  double low = pair_turning("beta_fast", 32);
  double high = pair_turning("beta_slow", 1);
  if (rope.Flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, channels - 1);
  if (low == high) high += 0.001;
  for (size_t i = 0; i < spec.frequencies.size(); ++i) {
    spec.frequencies[i] =
        Stretch(spec.frequencies[i], factor,
                (static_cast<double>(i) - low) / (high - low));
  }

  const auto gain = [&](double weight) { return YarnGain(factor, weight); };
  const double mscale = rope.Number("mscale", 0);
  const double mscale_all = rope.Number("mscale_all_dim", 0);
  spec.magnitude = static_cast<float>(
      rope.Number("attention_factor", mscale > 0 && mscale_all > 0
                                          ? gain(mscale) / gain(mscale_all)
                                          : gain(1)));
}

// Returns the factor.
double ApplyScaling(const ConfigReader& config, const ConfigReader& rope,
                    double theta, ModelSpec& model) {
  const std::string type_key = rope.Has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.Text(type_key, "default");
  // Dynamic scaling changes nothing up to max_position_embeddings, which stays
  // the limit: beyond it a token's keys would depend on what follows them.
  if (type == "default" || type == "dynamic") return 1;
  if (type != "linear" && type != "llama3" && type != "yarn") {
    rope.Refuse(
        type_key,
        "only default, dynamic, linear, llama3 and yarn are implemented");
    return 1;
  }

  const std::string trained_key = "original_max_position_embeddings";
  const auto trained = static_cast<double>(
      (config.Has(trained_key) ? config : rope)
          .Integer(trained_key, 1, kMaxPositions, model.max_positions));
  const double factor =
      type == "yarn"
          ? rope.Number("factor",
                        static_cast<double>(model.max_positions) / trained)
          : rope.Number("factor");
  if (factor == 0) {
    rope.Refuse("factor", "must be above 0");
    return 1;
  }

  if (type == "llama3") {
    ApplyLlama3(rope, factor, trained, model.rope);
    return factor;
  }
  if (type == "yarn") {
    ApplyYarn(rope, theta, factor, trained, model.rope);
  } else {
    for (float& frequency : model.rope.frequencies)
      frequency = Stretch(frequency, factor, 1);
  }
  model.max_positions = static_cast<int64_t>(
      std::clamp<double>(trained * factor, model.max_positions, kMaxPositions));
  return factor;
}

// How many of a head's channels are turned.
int64_t ReadChannels(const ConfigReader& config, const ConfigReader& holder,
                     const Family& family, int64_t head_dim) {
  const std::string key = "partial_rotary_factor";
  if (family.has_rotary_dim && !holder.Has(key)) {
    const int64_t dim = config.Integer("rotary_dim", 2, head_dim, head_dim);
    if (dim % 2 != 0) config.Refuse("rotary_dim", "must be even");
    return dim;
  }
  const double share =
      holder.Number(key, family.rotary_share > 0 ? family.rotary_share : 1);
  const auto channels = static_cast<int64_t>(static_cast<double>(head_dim) *
                                             std::min(share, 1.0));
  if (share != 1 && family.rotary_share == 0) {
    holder.Refuse(key, "this architecture rotates whole heads");
  } else if (share != 1 && (share > 1 || channels == 0 || channels % 2 != 0)) {
    holder.Refuse(key, absl::StrCat("must select an even number of a head's ",
                                    head_dim, " channels"));
  }
  if (config.Integer("rotary_dim", 1, kMaxHeadDim, channels) != channels) {
    config.Refuse("rotary_dim", absl::StrCat(key, " makes it ", channels));
  }
  return channels;
}

}  // namespace

double ReadRope(const ConfigReader& config, const Family& family,
                int64_t head_dim, ModelSpec& model) {
  std::optional<ConfigReader> rope = config.Object("rope_scaling");
  const std::optional<ConfigReader> parameters =
      config.Object("rope_parameters");
  // transformers would quietly drop that theta, and run with the default.
  if (rope && parameters && parameters->Has("rope_theta") &&
      !rope->Has("rope_theta") && !config.Has("rope_theta")) {
    config.Refuse("rope_scaling",
                  "it would hide rope_parameters.rope_theta: move its fields "
                  "into rope_parameters");
  }
  if (!rope) rope = parameters;
  const auto holder_of = [&](const std::string& key) -> const ConfigReader& {
    return rope && rope->Has(key) ? *rope : config;
  };

  const double theta =
      holder_of("rope_theta").Number("rope_theta", family.rope_theta);
  if (theta <= 1) {
    holder_of("rope_theta").Refuse("rope_theta", "must be above 1");
    return 1;
  }
  const int64_t channels = ReadChannels(
      config, holder_of("partial_rotary_factor"), family, head_dim);
  const auto refuse_if_given = [&](const char* key) {
    if (rope && rope->Has(key))
      rope->Refuse(
          key, "only one plain rotary embedding for all layers is implemented");
  };
  refuse_if_given("full_attention");
  refuse_if_given("sliding_attention");
  // Its sections turn by time, height and width, which are all the same in
  // text.
  if (family.mixer != Mixer::kHybrid) refuse_if_given("mrope_section");

  model.rope.interleaved = family.interleaved_rope.Holds(config);
  if (!model.rope.interleaved && config.Flag("rope_interleaved", false)) {
    config.Refuse("rope_interleaved",
                  "this architecture pairs the halves of a head");
  }

  // Each step is rounded to F32, as it was in training: at large positions the
  // last bit of a frequency shows.
  for (int64_t i = 0; i < channels; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(channels);
    model.rope.frequencies.push_back(
        1 / static_cast<float>(std::pow(theta, double{exponent})));
  }
  if (!rope) return 1;
  const double factor = ApplyScaling(config, *rope, theta, model);
  return YarnGain(factor, rope->Number("mscale_all_dim", 0));
}

}  // namespace anyshard::model
