#include "common/quant/stored_layout.h"

#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace anyshard::quant {
namespace {

struct ElementType {
  absl::string_view name;
  int64_t size;
  DType held = DType::kF32;  // The type that holds a scale exactly.
};

// In the order of Element.
constexpr ElementType kElementTypes[] = {{"F32", 4, DType::kF32},
                                         {"F16", 2, DType::kF16},
                                         {"BF16", 2, DType::kBF16},
                                         {"F8_E8M0", 1, DType::kBF16},
                                         {"F8_E4M3", 1},
                                         {"I8", 1},
                                         {"I16", 2},
                                         {"I32", 4}};

const ElementType& TypeOf(Element element) {
  return kElementTypes[static_cast<int>(element)];
}

// ParoQuant gives the gate and up projections of all experts of a layer one
// rotation, and the down projections another. Empty for other modules.
std::string SharedRotation(absl::string_view module) {
  constexpr absl::string_view kExperts = ".experts.";
  const size_t at = module.rfind(kExperts);
  if (at == absl::string_view::npos) return "";
  const bool down =
      absl::EndsWith(module, ".down_proj") || absl::EndsWith(module, ".w2");
  return absl::StrCat(module.substr(0, at), kExperts, down ? "down" : "gate_up",
                      "_weight_");
}

}  // namespace

absl::string_view Name(Element element) { return TypeOf(element).name; }

int64_t SizeOf(Element element) { return TypeOf(element).size; }

void ToFloat(Element element, const void* in, int64_t count, float* out) {
  if (element != Element::kE8M0)
    return ToFloat(TypeOf(element).held, in, count, out);
  const auto* exponents = static_cast<const uint8_t*>(in);
  for (int64_t i = 0; i < count; ++i) {
    out[i] = exponents[i] == 0xFF ? std::numeric_limits<float>::quiet_NaN()
                                  : std::ldexp(1.0F, exponents[i] - 127);
  }
}

absl::Status StoredPart::Read(const checkpoint::TensorSource& source,
                              Range down, Range across, void* out) const {
  const int64_t size = SizeOf(element);
  return source.ReadBytes(tensor, width * size, down, across.Scaled(size), out);
}

void StoredPart::WillRead(const checkpoint::TensorSource& source, Range down,
                          Range across) const {
  const int64_t size = SizeOf(element);
  source.WillReadBytes(tensor, width * size, down, across.Scaled(size));
}

absl::string_view CodesName(Packing packing) {
  if (packing == Packing::kWords) return "weight_packed";
  return packing == Packing::kBytes ? "weight" : "qweight";
}

absl::string_view GroupsName(Packing packing) {
  return packing == Packing::kGptq ? "g_idx" : "weight_g_idx";
}

StoredLayout::StoredLayout(const Coding& linear_coding,
                           absl::string_view module, int64_t linear_rows,
                           int64_t linear_columns, Element scale_type)
    : coding(linear_coding), rows(linear_rows), columns(linear_columns) {
  // One group can be cut anywhere, and has no order.
  if (coding.group >= columns && coding.rounds == 0) coding.group = 0;
  if (coding.group == 0) coding.shuffled = false;

  const auto part = [&](absl::string_view name, Element element,
                        int64_t along_rows, int64_t along_columns) {
    if (coding.columns_first()) std::swap(along_rows, along_columns);
    return StoredPart{absl::StrCat(module, ".", name), element, along_rows,
                      along_columns};
  };
  const int64_t per_word = coding.per_word();
  const absl::string_view codes_name = CodesName(coding.packing);
  if (coding.packing == Packing::kBytes) {
    codes = part(
        codes_name,
        coding.format == WeightFormat::kFp8 ? Element::kE4M3 : Element::kI8,
        rows, columns);
  } else if (coding.packing == Packing::kAwq) {
    codes = part(codes_name, Element::kI32, CeilDiv(rows, per_word), columns);
  } else {
    codes = part(codes_name, Element::kI32, rows, CeilDiv(columns, per_word));
  }

  const int64_t row_groups = Scaling{coding.group_rows}.Groups(rows);
  const int64_t column_groups = Scaling{coding.group}.Groups(columns);
  scales = part(coding.scale_name, scale_type, row_groups, column_groups);
  if (coding.zeros) {
    const char* name = coding.columns_first() ? "qzeros" : "weight_zero_point";
    zeros =
        coding.packing == Packing::kBytes || coding.group_rows != 1
            ? part(name, Element::kI8, row_groups, column_groups)
            : part(name, Element::kI32, CeilDiv(rows, per_word), column_groups);
  }
  if (coding.shuffled) {
    groups = {absl::StrCat(module, ".", GroupsName(coding.packing)),
              Element::kI32, 1, columns};
    transform = groups.tensor;
  }
  if (coding.rounds > 0) {
    const std::string shared = SharedRotation(module);
    shares_rotation = !shared.empty();
    NameRotation(shares_rotation ? shared : absl::StrCat(module, "."));
  }
}

void StoredLayout::NameRotation(absl::string_view prefix) {
  pairs = {absl::StrCat(prefix, "pairs"), Element::kI16, coding.rounds,
           columns};
  angles = {absl::StrCat(prefix, "theta"), Element::kF16, coding.rounds,
            columns / 2};
  input_scales = {absl::StrCat(prefix, "channel_scales"), Element::kF16, 1,
                  columns};
  transform = pairs.tensor;
}

std::vector<const StoredPart*> StoredLayout::Parts() const {
  std::vector<const StoredPart*> parts = {
      &codes, &scales, &zeros, &groups, &pairs, &angles, &input_scales};
  std::erase_if(parts, [](const StoredPart* part) { return !*part; });
  return parts;
}

Scaling StoredLayout::scaling() const {
  return {coding.group, TypeOf(scales.element).held, static_cast<bool>(zeros)};
}

}  // namespace anyshard::quant
