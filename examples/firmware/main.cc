// Runs the model's self-test in the arena that `export` reported.
#include <stdio.h>

#include "model.h"

alignas(16) static uint8_t arena[model_tflite_arena_bytes];

int main() {
  const bool passed = model_tflite_self_test(arena, sizeof arena) == kTfLiteOk;
  printf("self-test %s in %u bytes\n", passed ? "passed" : "FAILED", unsigned{sizeof arena});
  return !passed;
}

#if __ARM_ARCH_PROFILE == 'M'
// All that QEMU's board needs to boot: a stack, and newlib's entry point.
extern "C" void _start();
struct Vectors {
  uint32_t stack;
  void (*reset)();
};
extern "C" __attribute__((section(".vectors"))) const Vectors vectors = {0x20400000, _start};
#endif
