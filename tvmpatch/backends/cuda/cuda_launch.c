/* The driver is looked up at the first launch, so a library builds and opens where there is none. */
#include "cuda_launch.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_BINARY_FOR_GPU = 209, NOT_SUPPORTED = 801 }; /* the driver's errors */
enum { DEVICE_ORDINAL = 9 };                                                                 /* one of its attributes */
enum { MAX_DYNAMIC_SHARED_SIZE_BYTES = 8 };                                                  /* one of a kernel's */

#define FUNCTIONS(F)                                                                                              \
  F(cuDriverGetVersion, int*)                                                                                     \
  F(cuInit, unsigned)                                                                                             \
  F(cuGetErrorString, int, const char**)                                                                          \
  F(cuDeviceGet, int*, int)                                                                                       \
  F(cuDevicePrimaryCtxRetain, void**, int)                                                                        \
  F(cuCtxGetDevice, int*)                                                                                         \
  F(cuCtxPushCurrent_v2, void*)                                                                                   \
  F(cuCtxPopCurrent_v2, void**)                                                                                   \
  F(cuPointerGetAttribute, void*, int, const void*)                                                               \
  F(cuLibraryLoadData, void**, const void*, void*, void*, unsigned, void*, void*, unsigned)                       \
  F(cuLibraryGetKernel, void**, void*, const char*)                                                               \
  F(cuKernelSetAttribute, int, int, void*, int)                                                                   \
  F(cuMemAlloc_v2, int64_t*, size_t)                                                                              \
  F(cuMemFree_v2, int64_t)                                                                                        \
  F(cuStreamSynchronize, void*)                                                                                   \
  F(cuMemAllocAsync, int64_t*, size_t, void*)                                                                     \
  F(cuMemFreeAsync, int64_t, void*)                                                                               \
  F(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void*)

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
FUNCTIONS(DECLARE)

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static void* driver;

static int status_of(int error, const Image* image) {
  if (!error) return OK;
  if (error == NO_BINARY_FOR_GPU)
    return tvmpatch_fail(WRONG_PROCESSOR, "this kernel is for %s, which this GPU cannot run", image->architecture);
  const char* text = NULL;
  cuGetErrorString(error, &text);
  return tvmpatch_fail(error == OUT_OF_MEMORY ? NO_MEMORY : DEVICE_ERROR, "CUDA error %d: %s", error, text ? text : "unknown");
}

static int load(Image* image) {
  if (!driver) {
    if (!(driver = dlopen("libcuda.so.1", RTLD_NOW)))
      return tvmpatch_fail(DEVICE_ERROR, "no GPU: NVIDIA's driver (libcuda.so.1) is not installed");
#define FIND(name, ...) name = dlsym(driver, #name);
    FUNCTIONS(FIND)
  }
  int version = 0, error = cuDriverGetVersion(&version);
  if (!error && version / 1000 < image->version / 1000) /* machine code runs across minor versions */
    return tvmpatch_fail(DEVICE_ERROR, "NVIDIA's driver is for CUDA %d.%d, and this kernel was built with CUDA %d.%d: update the driver",
                         version / 1000, version % 1000 / 10, image->version / 1000, image->version % 1000 / 10);
  void* library = NULL;
  if (!error) error = cuInit(0);
  if (!error) error = cuLibraryLoadData(&library, image->code, NULL, NULL, 0, NULL, NULL, 0);
  for (int i = 0; i < image->count && !error; i++) error = cuLibraryGetKernel(&image->kernels[i], library, image->names[i]);
  __atomic_store_n(&image->loaded, !error, __ATOMIC_RELEASE);
  return status_of(error, image);
}

/* The context that PyTorch, CuPy and CUDA's runtime use on that device. */
static int push_primary_context(int device) {
  static void* contexts[MOST_DEVICES];
  void* context = __atomic_load_n(&contexts[device], __ATOMIC_ACQUIRE);
  int error = context ? 0 : cuDevicePrimaryCtxRetain(&context, device);
  if (error) return error;
  __atomic_store_n(&contexts[device], context, __ATOMIC_RELEASE);
  return cuCtxPushCurrent_v2(context);
}

/* A kernel must ask once on each device for more than 48 KiB of shared memory. */
static int allow_shared_memory(const Image* image, Work work, int device) {
  for (const Pass* pass = work.passes; pass < work.passes + work.pass_count; pass++) {
    char* is_allowed = &image->is_allowed[pass->kernel][device];
    if (!pass->shared_bytes || __atomic_load_n(is_allowed, __ATOMIC_ACQUIRE)) continue;
    int error = cuKernelSetAttribute(MAX_DYNAMIC_SHARED_SIZE_BYTES, pass->shared_bytes, image->kernels[pass->kernel], device);
    if (error) return error;
    __atomic_store_n(is_allowed, 1, __ATOMIC_RELEASE);
  }
  return 0;
}

static int enqueue_passes(const Image* image, Work work, void* stream) {
  int64_t words[MOST_WORDS];
  void* parameters[MOST_WORDS + 1] = {0}; /* a 32-bit one is the low half of its word */
  int count = work.word_count, error = 0;
  memcpy(words, work.words, count * sizeof *words);
  for (int i = 0; i < work.scratch_count; i++) {
    words[count++] = work.scratch;
    work.scratch += work.scratch_bytes[i];
  }
  for (int i = 0; i < count; i++) parameters[i] = &words[i];
  for (const Pass* pass = work.passes; pass < work.passes + work.pass_count && !error; pass++)
    if (pass->blocks)
      error = cuLaunchKernel(image->kernels[pass->kernel], pass->blocks, 1, 1, pass->threads, 1, 1, pass->shared_bytes,
                             stream, parameters, NULL);
  return error;
}

/* The driver's scratch memory comes and goes in the stream's order. A GPU with no memory pools, such as a fractional
   vGPU, cannot do that, so there the call waits for its work. */
static int enqueue(const Image* image, Work work, void* stream, int device) {
  int error = allow_shared_memory(image, work, device);
  if (error) return error;
  if (work.scratch || !work.scratch_count) return enqueue_passes(image, work, stream);
  int64_t bytes = 0;
  for (int i = 0; i < work.scratch_count; i++) bytes += work.scratch_bytes[i];
  error = cuMemAllocAsync(&work.scratch, bytes, stream);
  const int has_pools = error != NOT_SUPPORTED;
  if (!has_pools) error = cuMemAlloc_v2(&work.scratch, bytes);
  if (error) return error;
  error = enqueue_passes(image, work, stream);
  if (has_pools) {
    cuMemFreeAsync(work.scratch, stream);
    return error;
  }
  const int late_error = cuStreamSynchronize(stream);
  cuMemFree_v2(work.scratch);
  return error ? error : late_error;
}

int tvmpatch_launch(Image* image, Work work, void* stream, int device, const void* result) {
  for (int i = 0; i < work.pass_count; i++)
    if (work.passes[i].blocks > INT32_MAX) return tvmpatch_fail(BAD_ARGUMENT, "the result needs more blocks than a CUDA grid has");
  if (!__atomic_load_n(&image->loaded, __ATOMIC_ACQUIRE)) {
    pthread_mutex_lock(&loading);
    int status = image->loaded ? OK : load(image);
    pthread_mutex_unlock(&loading);
    if (status) return status;
  }
  int error = device < 0 ? cuPointerGetAttribute(&device, DEVICE_ORDINAL, result) : 0, current;
  if (error == INVALID_VALUE || (!error && (device < 0 || device >= MOST_DEVICES)))
    return tvmpatch_fail(BAD_ARGUMENT, "the result is not in GPU memory");
  if (error || (error = cuDeviceGet(&device, device))) return status_of(error, image);
  if (cuCtxGetDevice(&current) == 0 && current == device) return status_of(enqueue(image, work, stream, device), image);
  if ((error = push_primary_context(device))) return status_of(error, image);
  error = enqueue(image, work, stream, device);
  void* ours;
  cuCtxPopCurrent_v2(&ours);
  return status_of(error, image);
}
