#include <dlfcn.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "build_id.h"
#include "worker/device/devices.h"

namespace anyshard::device {
namespace {

namespace fs = std::filesystem;

constexpr char kModuleName[] = "libanyshard_cuda.so";

absl::StatusOr<const CudaModule*> LoadFrom(const fs::path& file) {
  void* const library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot load ", file.string(), ": ", dlerror(),
        ". If cuBLAS or NCCL is missing, add its folder to LD_LIBRARY_PATH"));
  }
  const auto entry = reinterpret_cast<decltype(&AnyshardCudaModule)>(
      dlsym(library, "AnyshardCudaModule"));
  const CudaModule* module =
      entry == nullptr ? nullptr : entry(ANYSHARD_BUILD_ID);
  if (module != nullptr) return module;
  return absl::FailedPreconditionError(
      absl::StrCat(file.string(),
                   " comes from another build than the program: build or "
                   "install them together"));
}

}  // namespace

absl::StatusOr<const CudaModule*> LoadCudaModule() {
  // Asked first, since loading cuBLAS and NCCL takes a while.
  if (dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) == nullptr) {
    return absl::NotFoundError(
        absl::StrCat("there is no NVIDIA driver (", dlerror(), ")"));
  }
  std::error_code error;
  const fs::path folder =
      fs::read_symlink("/proc/self/exe", error).parent_path();
  for (const fs::path& file :
       {folder / kModuleName,
        folder.parent_path() / "lib" / "anyshard" / kModuleName}) {
    if (!folder.empty() && fs::exists(file, error)) return LoadFrom(file);
  }
  return absl::FailedPreconditionError(
      absl::StrCat("there is an NVIDIA driver, but no ", kModuleName, " in ",
                   folder.string(),
                   ": `ANYSHARD_CUDA=ON scripts/build` makes it, and installs "
                   "the CUDA toolkit if need be"));
}

}  // namespace anyshard::device
