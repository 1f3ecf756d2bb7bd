// Streams, events, the host's waits, and graph capture.
#include <atomic>
#include <mutex>
#include <unordered_set>

#include "dry.h"

// Capture is one flag for the process, which is enough to refuse a wait inside it.
static std::atomic<bool> capturing{false};
static std::atomic<unsigned long long> captures{0};

// Events usually complete at once. For the check of stream order the device lags as far as it can:
// an event is pending until the host next waits. Otherwise every query would order all work before it.
static std::mutex lock;
static std::unordered_set<void *> &pending_events() {
  static auto *events = new std::unordered_set<void *>;
  return *events;
}

// A query counts as a wait only on a thread that launches work. NCCL's watchdog polls at its own pace.
static thread_local bool launches_work = false;

static bool lags() {
  static bool on = getenv("DRY_GPU_TRACES");
  return on;
}

cudaError_t host_waits(const char *kind, void *handle) {
  note("sync %s %zu", kind, (size_t)handle);
  std::lock_guard<std::mutex> hold(lock);
  pending_events().clear();
  return capturing ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

API(cudaStreamSynchronize, void *stream) { return host_waits("stream", stream); }
API(cudaEventSynchronize, void *event) { return host_waits("event", event); }
API(cudaDeviceSynchronize) { return host_waits("device"); }

API(cudaStreamCreate, void **out) { return new_handle(out); }
API(cudaStreamCreateWithFlags, void **out) { return new_handle(out); }
API(cudaStreamCreateWithPriority, void **out) { return new_handle(out); }
API(cudaEventCreate, void **out) { return new_handle(out); }
API(cudaEventCreateWithFlags, void **out) { return new_handle(out); }
IDLE(cudaStreamDestroy) IDLE(cudaStreamQuery) IDLE(cudaEventDestroy)

API(cudaDeviceGetStreamPriorityRange, int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

API(cudaStreamGetPriority, void *, int *priority) {
  *priority = 0;
  return 0;
}

API(cudaEventRecord, void *event, void *stream) {
  launches_work = true;
  note("record %zu %zu", (size_t)event, (size_t)stream);
  std::lock_guard<std::mutex> hold(lock);
  if (lags()) pending_events().insert(event);
  return 0;
}

API(cudaEventRecordWithFlags, void *event, void *stream) { return dry_cudaEventRecord(event, stream); }

API(cudaStreamWaitEvent, void *stream, void *event) {
  note("await %zu %zu", (size_t)event, (size_t)stream);
  return 0;
}

API(cudaEventQuery, void *event) {
  std::lock_guard<std::mutex> hold(lock);
  if (pending_events().count(event)) return cudaErrorNotReady;
  if (lags() && launches_work) note("done %zu", (size_t)event);
  return 0;
}

API(cudaEventElapsedTime, float *milliseconds) {
  *milliseconds = 10;
  return 0;
}

// ---- Graphs. A replay computes nothing. ----

API(cudaStreamBeginCapture) {
  capturing = true;
  captures++;
  return 0;
}

API(cudaStreamEndCapture, void *, void **graph) {
  capturing = false;
  return new_handle(graph);
}

API(cudaStreamIsCapturing, void *stream, int *status) {
  *status = capturing && stream;
  return 0;
}

API(cudaStreamGetCaptureInfo, void *stream, int *status, unsigned long long *id, void **graph) {
  if (id) *id = captures;
  if (graph) *graph = (void *)0x10;
  return dry_cudaStreamIsCapturing(stream, status);
}

API(cudaGraphGetNodes, void *, void *, size_t *count) {
  *count = 1;
  return 0;
}

API(cudaGraphInstantiateWithFlags, void **out) { return new_handle(out); }

API(cudaGraphLaunch) {
  note("replay");
  return 0;
}

IDLE(cudaGraphDestroy) IDLE(cudaGraphExecDestroy) IDLE(cudaThreadExchangeStreamCaptureMode)
