/* Launching a kernel on the device that holds its arrays, with no synchronisation. */
#pragma once
#include <cuda_runtime.h>

#include "support.h"

static int cuda_status(cudaError_t error) {
  if (error == cudaSuccess) return OK;
  cudaGetLastError();
  return tvmpatch_fail(DEVICE_ERROR, "CUDA: %s", cudaGetErrorString(error));
}

/* Memory between two launches of one call. It comes and goes in the stream's order. */
struct Scratch {
  void *memory = nullptr, *stream;
  int status;
  Scratch(int64_t bytes, void* stream) : stream(stream), status(cuda_status(cudaMallocAsync(&memory, bytes, (cudaStream_t)stream))) {}
  ~Scratch() {
    if (memory) cudaFreeAsync(memory, (cudaStream_t)stream);
  }
};

/* The first `count` arguments are the arrays. */
template <typename... Parameters, typename... Arguments>
static int launch(void (*kernel)(Parameters...), int64_t blocks, dim3 threads, void* stream, int count,
                  Arguments... arguments) {
  if (blocks == 0) return OK;
  if (blocks > INT32_MAX) return tvmpatch_fail(BAD_ARGUMENT, "the result needs more blocks than a CUDA grid has");
  const void* arrays[] = {(const void*)arguments...};
  int device = 0, current = 0;
  for (int i = 0; i < count; i++) {
    cudaPointerAttributes where;
    if (int status = cuda_status(cudaPointerGetAttributes(&where, arrays[i]))) return status;
    if (!where.devicePointer) return tvmpatch_fail(BAD_ARGUMENT, "an array is not in GPU memory");
    if (i > 0 && where.device != device) return tvmpatch_fail(BAD_ARGUMENT, "the arrays are on different GPUs");
    device = where.device;
  }
  if (int status = cuda_status(cudaGetDevice(&current))) return status;
  if (int status = device == current ? OK : cuda_status(cudaSetDevice(device))) return status;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3((unsigned)blocks);
  config.blockDim = threads;
  config.stream = (cudaStream_t)stream;
  int status = cuda_status(cudaLaunchKernelEx(&config, kernel, (Parameters)arguments...));
  if (device != current) cudaSetDevice(current);
  return status;
}
