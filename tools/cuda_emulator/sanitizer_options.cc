// NOLINTBEGIN(readability-identifier-naming)

// Checking uses after return would give each of a block's threads a second
// stack of megabytes. Leaks are left to scripts/sanitize, which has their
// suppressions.
extern "C" const char* __asan_default_options() {
  return "detect_stack_use_after_return=0:detect_leaks=0";
}

extern "C" const char* __ubsan_default_options() {
  return "print_stacktrace=1";
}

// NOLINTEND(readability-identifier-naming)
