// Some quantizers leave config.json as it was, and write one of these files.

#ifndef ANYSHARD_COMMON_QUANT_SCHEME_FILES_H_
#define ANYSHARD_COMMON_QUANT_SCHEME_FILES_H_

namespace anyshard::quant {

inline constexpr char kGptqFile[] = "quantize_config.json";
inline constexpr char kModelOptFile[] = "hf_quant_config.json";
inline constexpr const char* kSchemeFiles[] = {kGptqFile, kModelOptFile};

}  // namespace anyshard::quant

#endif  // ANYSHARD_COMMON_QUANT_SCHEME_FILES_H_
