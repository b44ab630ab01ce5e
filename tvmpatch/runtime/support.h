/* What the generated C and CUDA code shares. Everything here is private to one library. */
#pragma once
#include <stdint.h>
#include <stdlib.h>

#define HIDDEN __attribute__((visibility("hidden")))
#define EXPORTED __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum { OK, BAD_ARGUMENT, NO_MEMORY, WRONG_PROCESSOR, DEVICE_ERROR };

/* Keep a message for this thread, and return `status`. */
HIDDEN int tvmpatch_fail(int status, const char* format, ...);
const char* tvmpatch_error(void);

/* The most threads that the running call may use; 0 for OpenMP's number. */
extern HIDDEN __thread int tvmpatch_threads;

#ifdef __cplusplus
}
#endif

/* The arithmetic of `Formula`. A product stops at TOO_MANY, where the checks will find it. */
#define TOO_MANY ((int64_t)1 << 56)

static inline int64_t times(int64_t a, int64_t b) {
  return a != 0 && llabs(b) > TOO_MANY / llabs(a) ? TOO_MANY : a * b;
}

static inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
