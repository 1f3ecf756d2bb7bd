// Kernel launches, through the runtime (PyTorch's own) and the driver (Triton's and Inductor's).
// A launch is held to the card's limits on grids, threads and shared memory.
#include <unordered_map>

#include "dry.h"

namespace {

struct Launch {
  dim3 grid, block;
  size_t shared_bytes;
  void *stream;
};

thread_local Launch pushed;

// Never destroyed, because libraries call in before and after main.
std::unordered_map<const void *, const char *> &kernel_names() {
  static auto *names = new std::unordered_map<const void *, const char *>;
  return *names;
}

const char *name_of(const void *function) {
  auto found = kernel_names().find(function);
  return found == kernel_names().end() ? "unknown" : found->second;
}

cudaError_t launch(const char *name, const Launch &at) {
  note("launch %zu %s", (size_t)at.stream, name);
  size_t threads = (size_t)at.block.x * at.block.y * at.block.z;
  bool empty = !at.grid.x || !at.grid.y || !at.grid.z || !threads;
  bool too_large = at.grid.x >> 31 || at.grid.y > 65535 || at.grid.z > 65535 || threads > 1024;
  if (empty || too_large) return fail(cudaErrorInvalidConfiguration);
  return at.shared_bytes > (size_t)card().shared_bytes ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

}  // namespace

#define TWO_BLOCKS_FIT(name) \
  API(name, int *blocks) {   \
    *blocks = 2;             \
    return 0;                \
  }

// ---- The runtime ----

extern "C" void **__cudaRegisterFatBinary(void *) {
  static void *module;
  return &module;
}

IDLE(__cudaRegisterFatBinaryEnd) IDLE(__cudaUnregisterFatBinary)
IDLE(__cudaRegisterVar) IDLE(__cudaInitModule)

API(__cudaRegisterFunction, void *, const void *function, char *, const char *name) {
  kernel_names()[function] = name;
  return 0;
}

API(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

API(__cudaPopCallConfiguration, dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return 0;
}

API(__cudaGetKernel, const void **out, const void *function) {
  *out = function;
  return 0;
}

#define LAUNCHES(name)                                                                         \
  API(name, const void *function, dim3 grid, dim3 block, void **, size_t shared, void *stream) { \
    return launch(name_of(function), {grid, block, shared, stream});                           \
  }
LAUNCHES(__cudaLaunchKernel) LAUNCHES(cudaLaunchKernel) LAUNCHES(cudaLaunchCooperativeKernel)

API(cudaLaunchKernelExC, const cudaLaunchConfig_t *at, const void *function) {
  return launch(name_of(function), {at->gridDim, at->blockDim, at->dynamicSmemBytes, at->stream});
}

API(cudaLaunchHostFunc, void *, void (*function)(void *), void *data) {
  function(data);
  return 0;
}

API(cudaFuncGetAttributes, cudaFuncAttributes *attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->maxDynamicSharedSizeBytes = card().shared_bytes;
  attributes->ptxVersion = attributes->binaryVersion = 10 * card().major + card().minor;
  return 0;
}

API(cudaFuncSetAttribute, const void *, int which, int value) {
  bool too_much = which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > card().shared_bytes;
  return too_much ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

TWO_BLOCKS_FIT(cudaOccupancyMaxActiveBlocksPerMultiprocessor)
TWO_BLOCKS_FIT(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)

// ---- The driver. A function's handle is its name. ----

API(cuModuleLoad, void **out) { return new_handle(out); }
API(cuModuleLoadData, void **out) { return new_handle(out); }
API(cuModuleLoadDataEx, void **out) { return new_handle(out); }
IDLE(cuModuleUnload) IDLE(cuFuncSetAttribute) IDLE(cuFuncSetCacheConfig) IDLE(cuTensorMapEncodeIm2col)
IDLE(cuLinkAddData_v2) IDLE(cuLinkComplete) IDLE(cuLinkCreate_v2) IDLE(cuLaunchCooperativeKernel)
TWO_BLOCKS_FIT(cuOccupancyMaxActiveBlocksPerMultiprocessor)

API(cuModuleGetFunction, char **out, void *, const char *name) {
  *out = strdup(name);
  return 0;
}

API(cuFuncGetAttribute, int *value, int which) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return 0;
}

API(cuOccupancyMaxActiveClusters, int *clusters) {
  *clusters = card().multiprocessors / 2;
  return 0;
}

// The tensor memory accelerator wants addresses and strides at multiples of 16 bytes.
API(cuTensorMapEncodeTiled, void *, int, unsigned dimensions, uintptr_t address, const uint64_t *,
    const uint64_t *strides) {
  for (unsigned i = 0; i + 1 < dimensions; i++)
    if (strides[i] % 16) return CUDA_ERROR_INVALID_VALUE;
  return address % 16 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

API(cuLaunchKernel, const char *name, unsigned grid_x, unsigned grid_y, unsigned grid_z,
    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream) {
  return launch(name, {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream});
}

API(cuLaunchKernelEx, const CUlaunchConfig *at, const char *name) {
  return dry_cuLaunchKernel(name, at->gridDimX, at->gridDimY, at->gridDimZ, at->blockDimX,
                            at->blockDimY, at->blockDimZ, at->sharedMemBytes, at->hStream);
}
