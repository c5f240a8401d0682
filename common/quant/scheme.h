// What a model's quantization config says, in one form for all methods.

#ifndef ANYSHARD_COMMON_QUANT_SCHEME_H_
#define ANYSHARD_COMMON_QUANT_SCHEME_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/json.h"
#include "common/quant/selector.h"
#include "common/quant/stored_layout.h"

namespace anyshard::quant {

struct Scheme {
  struct Rule {
    Selector targets;
    Coding coding;
  };

  // The targets of the rule with `coding`, which is added if there is none.
  Selector& TargetsOf(const Coding& coding);

  // The coding that the config gives `module`. Null if it stays float.
  const Coding* Expected(const Module& module) const;

  // The codings that `module` may have if it is stored quantized: those of the
  // rules that target it most closely, or of all if none does. The tensors
  // decide among them, since configs may name modules as they are called in
  // memory, and the order of overlapping rules is often lost when they are
  // saved.
  std::vector<const Coding*> Candidates(const Module& module) const;

  // The type that writers give the scales of `coding` in a model of `floats`,
  // where it leaves them a choice.
  Element UsualScales(const Coding& coding, DType floats) const;

  // Whether --quantization `name` means this scheme in vLLM or SGLang.
  bool IsCalled(absl::string_view name) const;
  static std::vector<std::string> AllNames();

  std::string method;  // Empty for a float checkpoint.
  std::vector<Rule> rules;
  Selector ignored;
};

// Reads the scheme from config.json or, failing that, from `quantize_config`:
// the first of kSchemeFiles that exists, or null. Refuses, by name, what is not
// implemented.
absl::StatusOr<Scheme> ReadScheme(const Json& config,
                                  const Json* quantize_config);

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_SCHEME_H_
