#pragma once
#include <string.h>

#include "cuda.h"

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
typedef void* cudaStream_t;
struct cudaLaunchConfig_t { dim3 gridDim, blockDim; cudaStream_t stream; };
struct cudaPointerAttributes { int device; const void* devicePointer; };

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* where, const void* address) {
  return *where = {0, address}, cudaSuccess;
}

inline cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t) {
  return *memory = memset(malloc(bytes), 0xFF, bytes), cudaSuccess;
}
inline cudaError_t cudaFreeAsync(void* memory, cudaStream_t) { return free(memory), cudaSuccess; }

cudaError_t run_grid(const cudaLaunchConfig_t& config, void (*thread)(void*), void* closure);

template <typename... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Parameters... arguments) {
  auto thread = [&] { kernel(arguments...); };
  return run_grid(*config, [](void* closure) { (*(decltype(thread)*)closure)(); }, &thread);
}
