#ifndef ANYSHARD_TOOLS_CUDA_EMULATOR_FIBER_H_
#define ANYSHARD_TOOLS_CUDA_EMULATOR_FIBER_H_

#include <ucontext.h>

#include <cstddef>

namespace anyshard::emulator {

// A stack and the place where it was left. It stays on one system thread.
class Fiber {
 public:
  // Stands for the system thread's own stack.
  Fiber() = default;
  // Will run `entry`, which must not return. Destroying it unwinds nothing.
  explicit Fiber(void (*entry)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // Leaves this fiber, the running one, until another switches back.
  void SwitchTo(Fiber& next);

 private:
  static void Start();
  void Arrive();

  void (*entry_)() = nullptr;
  std::byte* mapping_ = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void* fake_stack_ = nullptr;  // AddressSanitizer's.
  Fiber* previous_ = nullptr;
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace anyshard::emulator

#endif  // ANYSHARD_TOOLS_CUDA_EMULATOR_FIBER_H_
