// cuBLAS and cuDNN. They accept anything, so only the checks of PyTorch and of cuDNN's front end apply.
#include "dry.h"

#define CREATES(name) \
  API(name, void **out) { return new_handle(out); }
#define MULTIPLIES(name) \
  API(name) {            \
    note("gemm");        \
    return 0;            \
  }

// ---- cuBLAS ----

CREATES(cublasCreate_v2) CREATES(cublasLtMatmulDescCreate) CREATES(cublasLtMatrixLayoutCreate)
CREATES(cublasLtMatmulPreferenceCreate)

IDLE(cublasDestroy_v2) IDLE(cublasSetMathMode) IDLE(cublasSetPointerMode_v2) IDLE(cublasSetStream_v2)
IDLE(cublasSetWorkspace_v2) IDLE(cublasSetSmCountTarget)
IDLE(cublasSgemv_v2) IDLE(cublasSdot_v2) IDLE(cublasDotEx)
IDLE(cublasLtMatmulDescDestroy) IDLE(cublasLtMatmulDescSetAttribute)
IDLE(cublasLtMatrixLayoutDestroy) IDLE(cublasLtMatrixLayoutSetAttribute)
IDLE(cublasLtMatmulPreferenceDestroy) IDLE(cublasLtMatmulPreferenceSetAttribute)

MULTIPLIES(cublasSgemm_v2) MULTIPLIES(cublasDgemm_v2) MULTIPLIES(cublasGemmEx) MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemmStridedBatched) MULTIPLIES(cublasGemmStridedBatchedEx) MULTIPLIES(cublasLtMatmul)

API(cublasGetMathMode, void *, int *mode) {
  *mode = 0;
  return 0;
}

API(cublasGetPointerMode_v2, void *handle, int *mode) { return dry_cublasGetMathMode(handle, mode); }

API(cublasLtMatmulAlgoGetHeuristic, void *, void *, void *, void *, void *, void *, void *, int,
    void *result, int *found) {
  memset(result, 0, 96);  // The size of a cublasLtMatmulHeuristicResult_t.
  *found = 1;
  return 0;
}

// ---- cuDNN, which offers one engine for any graph ----

CREATES(cudnnCreate)
IDLE(cudnnDestroy) IDLE(cudnnSetStream) IDLE(cudnnBackendDestroyDescriptor)
IDLE(cudnnBackendSetAttribute) IDLE(cudnnBackendFinalize)

API(cudnnBackendCreateDescriptor, int, void **out) { return new_handle(out); }

API(cudnnGetStream, void *, void **stream) {
  *stream = nullptr;
  return 0;
}

API(cudnnBackendGetAttribute, void *, int, int type, int64_t wanted, int64_t *found, void *out) {
  const int INT64 = 3, DESCRIPTOR = 15, BEHAVIOR = 19, INT32 = 23, CAN_BE_CAPTURED = 3;
  if (found) *found = type == INT64 || type == DESCRIPTOR || type == BEHAVIOR;
  if (!out || !wanted) return 0;
  if (type == BEHAVIOR) *(int *)out = CAN_BE_CAPTURED;
  if (type == INT64) *(int64_t *)out = 0;
  if (type == INT32) *(int *)out = 0;
  return 0;
}

API(cudnnBackendExecute) {
  note("launch 0 cudnn");
  return 0;
}
