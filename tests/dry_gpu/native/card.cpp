// The cards, and what the runtime, the driver and NVML say of them.
#include <dlfcn.h>

#include <atomic>

#include "dry.h"

static const Card CARDS[] = {
    {"h100", "NVIDIA H100 80GB HBM3 (dry)", 9, 0, 132, 232448, 81079},
    {"a100", "NVIDIA A100-SXM4-80GB (dry)", 8, 0, 108, 166912, 81152},
    {"b200", "NVIDIA B200 (dry)", 10, 0, 148, 232448, 182630},
    {"rtx4090", "NVIDIA GeForce RTX 4090 (dry)", 8, 9, 128, 101376, 24080},
};

static thread_local int device_in_use = 0;
static thread_local cudaError_t last_error = cudaSuccess;

static int number(const char *variable, int otherwise) {
  return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}

static int cards_on_node() { return number("DRY_GPU_CARDS", 1); }

static int driver_version() { return number("DRY_GPU_OLD_DRIVER", 0) ? 12040 : CUDA_VERSION; }

static const Card &find_card() {
  const char *key = getenv("DRY_GPU_CARD");
  for (const Card &each : CARDS)
    if (key && !strcmp(each.key, key)) return each;
  return CARDS[0];
}

const Card &card() {
  static const Card &chosen = find_card();
  return chosen;
}

bool with_values() {
  static bool on = number("DRY_GPU_VALUES", 0);
  return on;
}

int current_device() { return device_in_use; }

cudaError_t fail(cudaError_t error) { return last_error = error; }

uintptr_t next_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return last += 16;
}

// The runtime and the driver number the attributes alike.
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card().shared_bytes + 1024;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card().minor == 9 ? 1536 : 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrComputeCapabilityMajor: return card().major;
    case cudaDevAttrComputeCapabilityMinor: return card().minor;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCooperativeLaunch: return 1;
    default: return 0;
  }
}

// A call whose only result is `value`.
#define ANSWER(name, type, value) \
  API(name, type *out) {          \
    *out = value;                 \
    return 0;                     \
  }

// ---- The runtime ----

API(cudaGetDeviceCount, int *count) {
  if (driver_version() < CUDA_VERSION) return fail(cudaErrorInsufficientDriver);
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && (!*visible || *visible == '-')) return fail(cudaErrorNoDevice);
  *count = cards_on_node();
  return 0;
}

API(cudaSetDevice, int device) {
  if (device >= cards_on_node()) return fail(cudaErrorInvalidDevice);
  device_in_use = device;
  return 0;
}

ANSWER(cudaGetDevice, int, device_in_use)
ANSWER(cudaDriverGetVersion, int, driver_version())
ANSWER(cudaRuntimeGetVersion, int, CUDA_VERSION)
ANSWER(cudaDeviceCanAccessPeer, int, 0)

API(cudaDeviceGetAttribute, int *value, int which) {
  *value = attribute(which);
  return 0;
}

API(cudaDeviceGetPCIBusId, char *id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", device);
  return 0;
}

API(cudaGetDeviceProperties, cudaDeviceProp *p, int device) {
  *p = {};
  strcpy(p->name, card().name);
  p->major = card().major;
  p->minor = card().minor;
  p->pciBusID = device;
  p->totalGlobalMem = card().mib << 20;
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->regsPerBlock = p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p->unifiedAddressing = p->cooperativeLaunch = 1;
  for (int axis = 0; axis < 3; axis++) {
    p->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}

API(cudaPeekAtLastError) { return last_error; }

API(cudaGetLastError) {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

API(cudaGetDriverEntryPointByVersion, const char *name, void **out, unsigned, unsigned long long,
    int *status) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *out = dlsym(self, name);
  if (!*out) *out = (void *)+[] { return (int)CUDA_ERROR_NOT_SUPPORTED; };
  if (status) *status = 0;
  return 0;
}

API(cudaGetDriverEntryPoint, const char *name, void **out, unsigned long long, int *status) {
  return dry_cudaGetDriverEntryPointByVersion(name, out, 0, 0, status);
}

IDLE(cudaProfilerStart) IDLE(cudaProfilerStop)

// ---- The driver ----

static void *const CONTEXT = (void *)0x20;

IDLE(cuInit) IDLE(cuCtxSetCurrent) IDLE(cuCtxPushCurrent) IDLE(cuCtxPopCurrent) IDLE(cuCtxSetLimit)
ANSWER(cuDriverGetVersion, int, driver_version())
ANSWER(cuDeviceGetCount, int, cards_on_node())
ANSWER(cuCtxGetDevice, int, device_in_use)
ANSWER(cuCtxGetCurrent, void *, CONTEXT)
ANSWER(cuDevicePrimaryCtxRetain, void *, CONTEXT)
ANSWER(cuCtxGetLimit, size_t, 1 << 20)

// NVRTC asks for this, and then does without.
API(cuGetExportTable) { return CUDA_ERROR_NOT_SUPPORTED; }

API(cuDeviceGet, int *out, int device) {
  *out = device;
  return 0;
}

API(cuDeviceGetAttribute, int *value, int which) { return dry_cudaDeviceGetAttribute(value, which); }

API(cuDevicePrimaryCtxGetState, int, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return 0;
}

API(cuGetErrorString, int, const char **text) {
  *text = "refused by the dry GPU";
  return 0;
}

// ---- NVML, as far as PyTorch asks ----

IDLE(nvmlInit) IDLE(nvmlInit_v2) IDLE(nvmlShutdown)
IDLE(nvmlDeviceGetNvLinkRemoteDeviceType) IDLE(nvmlDeviceGetNvLinkRemotePciInfo_v2)
ANSWER(nvmlDeviceGetCount_v2, unsigned, cards_on_node())
ANSWER(nvmlSystemGetCudaDriverVersion_v2, int, driver_version())

API(nvmlDeviceGetHandleByPciBusId_v2, const char *, void **out) { return new_handle(out); }

API(nvmlDeviceGetComputeRunningProcesses, void *, unsigned *count) {
  *count = 0;
  return 0;
}

// Zeros after the version field say that there is no fabric.
API(nvmlDeviceGetGpuFabricInfoV, void *, char *info) {
  memset(info + 4, 0, 28);
  return 0;
}
