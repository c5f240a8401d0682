// Stand-in for CUDA's header of this name.

#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_CUDA_RUNTIME_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_CUDA_RUNTIME_H_

#include <cuda_runtime_api.h>
#include <device_functions.h>

#include <initializer_list>
#include <type_traits>
#include <utility>

namespace anyshard::emulator {

struct KernelCall {
  const void* kernel;
  void (*run)(const void* closure);  // Runs one thread.
  const void* closure;               // Copied before the launch returns.
  size_t closure_bytes;
  std::initializer_list<const void*> pointers;  // Those among the arguments.
};
cudaError_t LaunchKernel(const cudaLaunchConfig_t* config,
                         const KernelCall& call);

template <typename T>
const void* PointerIn(const T& argument) {
  if constexpr (std::is_convertible_v<T, const void*>) return argument;
  return nullptr;
}

}  // namespace anyshard::emulator

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config,
                               void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...));
  static_assert((sizeof(Parameters) + ... + 0) <= 4096);
  return [&](Parameters... parameters) {
    const auto closure = [=] { kernel(parameters...); };
    return anyshard::emulator::LaunchKernel(
        config,
        {reinterpret_cast<const void*>(kernel),
         [](const void* copy) { (*static_cast<decltype(closure)*>(copy))(); },
         &closure,
         sizeof(closure),
         {anyshard::emulator::PointerIn(parameters)...}});
  }(std::forward<Arguments>(arguments)...);
}

template <typename... Parameters>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes,
                                  void (*kernel)(Parameters...)) {
  return cudaFuncGetAttributes(attributes,
                               reinterpret_cast<const void*>(kernel));
}

template <typename... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...),
                                 cudaFuncAttribute attribute, int value) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute,
                              value);
}

template <typename T>
cudaError_t cudaMalloc(T** address, size_t bytes) {
  return cudaMalloc(reinterpret_cast<void**>(address), bytes);
}

template <typename T>
cudaError_t cudaMallocHost(T** address, size_t bytes) {
  return cudaMallocHost(reinterpret_cast<void**>(address), bytes);
}

template <typename T>
cudaError_t cudaHostAlloc(T** address, size_t bytes, unsigned flags) {
  return cudaHostAlloc(reinterpret_cast<void**>(address), bytes, flags);
}

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_INCLUDE_CUDA_RUNTIME_H_
