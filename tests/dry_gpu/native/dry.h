// A CUDA runtime, driver, cuBLAS, cuDNN and NCCL with no card behind them.
//
// Preloaded under a CUDA build of PyTorch, it lets all host code run as on a GPU. Kernels are written
// to the trace and never run. __main__.py sets the DRY_GPU_* variables that are read here.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// A call is defined under its assembler name, so that it need list only the arguments that it uses.
#define API(name, ...)                                    \
  extern "C" int dry_##name(__VA_ARGS__) __asm__(#name); \
  int dry_##name(__VA_ARGS__)
// A call that succeeds and does nothing.
#define IDLE(name) \
  API(name) { return 0; }

struct Card {
  const char *key, *name;
  int major, minor, multiprocessors, shared_bytes;
  size_t mib;
};

// card.cpp
const Card &card();
int current_device();
bool with_values();
cudaError_t fail(cudaError_t error);
uintptr_t next_handle();

template <class T> int new_handle(T *out) {
  *out = (T)next_handle();
  return 0;
}

// trace.cpp. trace.py describes the lines.
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

// streams.cpp. Notes that the host waits for a stream or an event, or else for the whole device.
cudaError_t host_waits(const char *kind, void *handle = nullptr);
