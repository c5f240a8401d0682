#ifndef ANYSHARD_TESTS_KERNELS_CUDA_DEVICE_ARRAY_H_
#define ANYSHARD_TESTS_KERNELS_CUDA_DEVICE_ARRAY_H_

#include <cuda_runtime.h>

#include <vector>

#include "gtest/gtest.h"

namespace anyshard::cuda {

// A vector in device memory, for tests that launch kernels themselves.
template <typename T>
class DeviceArray {
 public:
  explicit DeviceArray(size_t size) : size_(size) {
    EXPECT_EQ(cudaMalloc(&data_, size * sizeof(T)), cudaSuccess);
  }
  explicit DeviceArray(const std::vector<T>& values)
      : DeviceArray(values.size()) {
    EXPECT_EQ(cudaMemcpy(data_, values.data(), size_ * sizeof(T),
                         cudaMemcpyHostToDevice),
              cudaSuccess);
  }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { static_cast<void>(cudaFree(data_)); }

  T* data() const { return data_; }

  // Waits for the default stream and the blocking ones.
  std::vector<T> Read() const {
    std::vector<T> values(size_);
    EXPECT_EQ(cudaMemcpy(values.data(), data_, size_ * sizeof(T),
                         cudaMemcpyDeviceToHost),
              cudaSuccess);
    return values;
  }

 private:
  size_t size_;
  T* data_ = nullptr;
};

}  // namespace anyshard::cuda

#endif  // ANYSHARD_TESTS_KERNELS_CUDA_DEVICE_ARRAY_H_
