// The config of NVIDIA's ModelOpt. What it says about activations and the KV
// cache is not read, since they are never quantized its way.

#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/quant/scheme_fields.h"

namespace anyshard::quant {

void ReadModelOpt(const ConfigReader& config, Scheme& scheme) {
  // hf_quant_config.json has the fields one level down.
  const ConfigReader fields = config.Object("quantization").value_or(config);
  // Only the KV cache is quantized.
  if (fields.IsNull("quant_algo")) return;
  if (absl::AsciiStrToUpper(fields.Text("quant_algo", "")) != "FP8") {
    fields.Refuse("quant_algo",
                  "of ModelOpt's formats only FP8 is implemented");
    return;
  }
  scheme.rules.push_back(
      {{.kinds = {Module::Kind::kLinear, Module::Kind::kHead}},
       {.packing = Packing::kBytes,
        .format = WeightFormat::kFp8,
        .group_rows = 0}});
  for (const char* key : {"exclude_modules", "ignore"}) {
    for (const std::string& glob : fields.TextList(key)) {
      AddPattern(
          fields, key,
          absl::StrCat(absl::StrReplaceAll(glob, {{".", "\\."}, {"*", ".*"}}),
                       "($|\\.)"),
          scheme.ignored);
    }
  }
}

}  // namespace anyshard::quant
