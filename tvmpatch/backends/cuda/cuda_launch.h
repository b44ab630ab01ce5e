/* Launching compiled kernels through NVIDIA's driver, with no synchronisation. */
#pragma once
#include "support.h"

enum { MOST_WORDS = 64, MOST_DEVICES = 256 };

/* Machine code from NVRTC. Once loaded, it serves every context. */
typedef struct {
  const char *code, *architecture;
  int version, count; /* of CUDA, as the driver gives it; of the kernels */
  const char* const* names;
  void** kernels;
  char (*is_allowed)[MOST_DEVICES]; /* whether a kernel may have its dynamic shared memory on a device */
  int loaded;
} Image;

typedef struct {
  int kernel, threads, shared_bytes;
  int64_t blocks;
} Pass;

/* One call of an operator. Each pass takes the words, and then the address of each piece of scratch memory. */
typedef struct {
  int pass_count, word_count, scratch_count;
  const Pass* passes;
  const int64_t *words, *scratch_bytes;
  int64_t scratch; /* where the pieces lie end to end; if it is 0, the driver is asked for memory */
} Work;

/* The room that a piece of scratch memory takes, so that the next one is aligned. */
static inline int64_t padded(int64_t bytes) { return (bytes / 256 + 1) * 256; }

/* `device` holds the arrays. If it is negative, the driver is asked where `result` lies. */
HIDDEN int tvmpatch_launch(Image* image, Work work, void* stream, int device, const void* result);
