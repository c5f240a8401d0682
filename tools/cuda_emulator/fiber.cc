#include "tools/cuda_emulator/fiber.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

#include "tools/cuda_emulator/red_zones.h"

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void**, const void*, size_t);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void*, const void**,
                                                   size_t*);
}
// NOLINTEND(readability-identifier-naming)

#ifdef __x86_64__
// swapcontext makes a system call, and a block switches at every shuffle. This
// saves only what a call has to preserve.
extern "C" void AnyshardSwitchStack(void** save, void* load);
asm(R"(
  .pushsection .text
  .type AnyshardSwitchStack, @function
AnyshardSwitchStack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  pushq %\register
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  popq %\register
  .endr
  ret
  .size AnyshardSwitchStack, . - AnyshardSwitchStack
  .popsection
)");
#endif

namespace anyshard::emulator {
namespace {

constexpr size_t kStackGuardBytes = 64 << 10;
// A sanitizer prints its report on this stack.
constexpr size_t kStackBytes = 256 << 10;

[[gnu::tls_model("initial-exec")]] thread_local Fiber* running = nullptr;

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry) {
  void* mapping =
      mmap(nullptr, kStackGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (mapping == MAP_FAILED ||
      mprotect(mapping, kStackGuardBytes, PROT_NONE) != 0) {
    std::perror("emulator: no memory for a thread's stack");
    std::abort();
  }
  mapping_ = static_cast<std::byte*>(mapping);
  stack_ = mapping_ + kStackGuardBytes;
  // Tops at one offset in their pages would compete for the same cache sets.
  static thread_local size_t stagger = 0;
  stagger = (stagger + 576) % 4096;
  stack_bytes_ = kStackBytes - stagger;
#ifdef __x86_64__
  // Six zeroed registers, Start, and a null address for Start to return to.
  auto* top =
      reinterpret_cast<void**>(mapping_ + kStackGuardBytes + stack_bytes_);
  top[-2] = reinterpret_cast<void*>(&Start);
  stack_pointer_ = top - 8;
#else
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = mapping_ + kStackGuardBytes,
                       .ss_size = stack_bytes_};
  context_.uc_link = nullptr;
  makecontext(&context_, &Start, 0);
#endif
}

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
  Unpoison(stack_, stack_bytes_);
  munmap(mapping_, kStackGuardBytes + kStackBytes);
}

void Fiber::SwitchTo(Fiber& next) {
  next.previous_ = this;
  running = &next;
  if (__sanitizer_start_switch_fiber != nullptr)
    __sanitizer_start_switch_fiber(&fake_stack_, next.stack_,
                                   next.stack_bytes_);
#ifdef __x86_64__
  AnyshardSwitchStack(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
  Arrive();
}

void Fiber::Start() {
  running->Arrive();
  running->entry_();
}

// This is also how the bounds of the system thread's stack become known.
void Fiber::Arrive() {
  if (__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(fake_stack_, &previous_->stack_,
                                    &previous_->stack_bytes_);
}

}  // namespace anyshard::emulator
