// copy_box FOLDER TENSOR ROW_BEGIN ROW_END COLUMN_BEGIN COLUMN_END OUT
//
// Copies a box of a checkpoint's tensor to a new safetensors file, as F32.

#include <iostream>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/checkpoint/checkpoint.h"
#include "common/checkpoint/safetensors_writer.h"

namespace anyshard::checkpoint {
namespace {

absl::Status CopyBox(const std::vector<std::string>& args) {
  const Range rows = {std::stoll(args.at(3)), std::stoll(args.at(4))};
  const Range columns = {std::stoll(args.at(5)), std::stoll(args.at(6))};
  ASSIGN_OR_RETURN(const auto checkpoint, Checkpoint::Open(args[1]));
  std::vector<float> box(rows.size() * columns.size());
  RETURN_IF_ERROR(
      checkpoint->Read(args[2], rows, columns, DType::kF32, box.data()));
  ASSIGN_OR_RETURN(const auto writer, SafetensorsWriter::Create(
                                          args.at(7), args[2], columns.size()));
  for (int64_t row = 0; row < rows.size(); ++row) {
    RETURN_IF_ERROR(writer->Append(
        std::span(box).subspan(row * columns.size(), columns.size())));
  }
  return writer->Finish();
}

}  // namespace
}  // namespace anyshard::checkpoint

int main(int argc, char** argv) {
  const absl::Status status =
      anyshard::checkpoint::CopyBox({argv, argv + argc});
  std::cerr << status.message();
  return status.ok() ? 0 : 1;
}
