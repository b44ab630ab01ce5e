/* The checks between a bundle's functions and its kernels. Private to one library. */
#pragma once
#include "support.h"

enum { MOST_ARRAYS = 12, MOST_AXES = 12, MOST_SIZES = 16 };

typedef struct {
  const char* name;
  int axes, type_code, type_bits, alignment; /* DLPack's code and bits; the alignment in bytes */
} Array;

typedef struct {
  int64_t shapes[MOST_ARRAYS][MOST_AXES];
  const char* refusal; /* why the planner refuses these sizes, if it does */
} Shapes;

typedef struct {
  const char* name;
  int device_type, has_streams; /* the first is DLPack's number */
  int array_count, input_count, size_count; /* the results follow the inputs */
  Array arrays[MOST_ARRAYS];
  struct { int array, axis; } sizes[MOST_SIZES]; /* where each dynamic size can be read off */
  Shapes (*describe)(const int64_t* sizes);
  int (*run)(void* const* arrays, const int64_t* sizes, int64_t context);
} Kernel;

HIDDEN int bundle_shape(const Kernel* kernel, int array, const int64_t* sizes, int64_t* shape);
HIDDEN int bundle_call(const Kernel* kernel, void* const* arrays, const int64_t* sizes, void* stream);
HIDDEN int bundle_set_threads(int threads);
HIDDEN int bundle_call_packed(const Kernel* kernel, const void* arguments, int count, void* result);
