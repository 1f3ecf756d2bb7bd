// Device memory is ordinary virtual memory. Pages that nothing writes cost nothing, so an 80 GB card
// fits on a laptop. Copies and fills are carried out only with values; otherwise it reads as zeros.
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <optional>

#include "dry.h"

namespace {

const int PINNED = -1;
const size_t CONTEXT_BYTES = 600 << 20;  // NCCL's own buffers are not counted.

struct Block {
  size_t bytes;
  int device;  // Or PINNED.
};

std::mutex lock;
size_t bytes_in_use = 0;

// Never destroyed, because libraries call in before and after main.
std::map<char *, Block> &blocks() {
  static auto *all = new std::map<char *, Block>;
  return *all;
}

size_t free_bytes() { return (card().mib << 20) - CONTEXT_BYTES - bytes_in_use; }

std::optional<Block> block_of(const void *pointer) {
  std::lock_guard<std::mutex> hold(lock);
  auto found = blocks().upper_bound((char *)pointer);
  if (found == blocks().begin()) return std::nullopt;
  --found;
  if ((char *)pointer >= found->first + found->second.bytes) return std::nullopt;
  return found->second;
}

bool on_device(const void *pointer) {
  auto block = block_of(pointer);
  return block && block->device != PINNED;
}

bool take(size_t bytes) {
  std::lock_guard<std::mutex> hold(lock);
  if (bytes > free_bytes()) return false;
  bytes_in_use += bytes;
  return true;
}

void give_back(size_t bytes) {
  std::lock_guard<std::mutex> hold(lock);
  bytes_in_use -= bytes;
}

// One byte more, so that an empty block has an address too.
cudaError_t reserve(void **out, size_t bytes, int device) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *out = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*out == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  std::lock_guard<std::mutex> hold(lock);
  blocks()[(char *)*out] = {bytes, device};
  return cudaSuccess;
}

// Returns the block's size.
size_t unreserve(void *pointer) {
  std::lock_guard<std::mutex> hold(lock);
  auto entry = blocks().extract((char *)pointer);
  if (!entry) return 0;
  munmap(pointer, entry.mapped().bytes + 1);
  return entry.mapped().bytes;
}

}  // namespace

API(cudaMalloc, void **out, size_t bytes) {
  return take(bytes) ? reserve(out, bytes, current_device()) : fail(cudaErrorMemoryAllocation);
}

API(cudaFree, void *pointer) {
  if (pointer) note("sync free 0");
  give_back(unreserve(pointer));
  return 0;
}

API(cudaHostAlloc, void **out, size_t bytes) { return reserve(out, bytes, PINNED); }

API(cudaFreeHost, void *pointer) {
  unreserve(pointer);
  return 0;
}

IDLE(cudaHostRegister) IDLE(cudaHostUnregister)

API(cudaMemGetInfo, size_t *free, size_t *total) {
  *free = free_bytes();
  *total = card().mib << 20;
  return 0;
}

API(cudaPointerGetAttributes, cudaPointerAttributes *attributes, void *pointer) {
  auto block = block_of(pointer);
  *attributes = {};
  attributes->device = current_device();
  attributes->devicePointer = attributes->hostPointer = pointer;
  if (!block) {
    attributes->type = cudaMemoryTypeUnregistered;
  } else if (block->device == PINNED) {
    attributes->type = cudaMemoryTypeHost;
  } else {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = block->device;
  }
  return 0;
}

API(cuPointerGetAttribute, void **out, int, void *pointer) {
  *out = pointer;
  return block_of(pointer) ? 0 : CUDA_ERROR_INVALID_VALUE;
}

// ---- Copies and fills ----

API(cudaMemcpyAsync, void *to, const void *from, size_t bytes) {
  if (with_values()) memmove(to, from, bytes);
  else if (!on_device(to)) memset(to, 0, bytes);
  return 0;
}

API(cudaMemcpy, void *to, const void *from, size_t bytes) {
  dry_cudaMemcpyAsync(to, from, bytes);
  return host_waits("stream");
}

API(cudaMemcpyPeerAsync, void *to, int, const void *from, int, size_t bytes) {
  return dry_cudaMemcpyAsync(to, from, bytes);
}

API(cudaMemcpy2DAsync, char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t width,
    size_t height) {
  for (size_t row = 0; row < height; row++)
    dry_cudaMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width);
  return 0;
}

API(cudaMemsetAsync, void *to, int value, size_t bytes) {
  if (with_values()) memset(to, value, bytes);
  return 0;
}

API(cudaMemset, void *to, int value, size_t bytes) { return dry_cudaMemsetAsync(to, value, bytes); }

// ---- Virtual memory, for PyTorch's expandable segments. A handle is its own size. ----

API(cuMemGetAllocationGranularity, size_t *bytes) {
  *bytes = 2 << 20;
  return 0;
}

API(cuMemAddressReserve, void **out, size_t bytes) { return reserve(out, bytes, current_device()); }

API(cuMemAddressFree, void *pointer) {
  unreserve(pointer);
  return 0;
}

API(cuMemCreate, size_t *handle, size_t bytes) {
  *handle = bytes;
  return take(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

API(cuMemRelease, size_t handle) {
  give_back(handle);
  return 0;
}

// PyTorch has waited for the segment's stream by now.
API(cuMemUnmap, void *pointer, size_t bytes) { return madvise(pointer, bytes, MADV_DONTNEED); }

IDLE(cuMemMap) IDLE(cuMemSetAccess)
