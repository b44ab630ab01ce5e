#include "bundle.h"

#include <string.h>

#define LARGEST_SIZE ((int64_t)1 << 40)
#define REFUSE(format, ...) tvmpatch_fail(BAD_ARGUMENT, "%s: " format, kernel->name, ##__VA_ARGS__)

static int threads;

static int64_t bytes_of(const Kernel* kernel, const Shapes* shapes, int array) {
  int64_t bytes = kernel->arrays[array].type_bits / 8;
  for (int axis = 0; axis < kernel->arrays[array].axes; axis++) bytes = times(bytes, shapes->shapes[array][axis]);
  return bytes;
}

static int describe(const Kernel* kernel, const int64_t* sizes, Shapes* shapes) {
  for (int i = 0; i < kernel->size_count; i++)
    if (sizes[i] < 0 || sizes[i] > LARGEST_SIZE) return REFUSE("a dynamic size must be from 0 to 2^40, got %lld", (long long)sizes[i]);
  *shapes = kernel->describe(sizes);
  if (shapes->refusal) return REFUSE("%s", shapes->refusal);
  for (int i = 0; i < kernel->array_count; i++)
    if (bytes_of(kernel, shapes, i) >= TOO_MANY) return REFUSE("%s would be too large", kernel->arrays[i].name);
  return OK;
}

int bundle_shape(const Kernel* kernel, int array, const int64_t* sizes, int64_t* shape) {
  Shapes shapes;
  if (array < 0 || array >= kernel->array_count) return REFUSE("there is no such array");
  if (!shape) return REFUSE("shape is a null pointer");
  int status = describe(kernel, sizes, &shapes);
  if (status == OK) memcpy(shape, shapes.shapes[array], kernel->arrays[array].axes * sizeof *shape);
  return status;
}

int bundle_call(const Kernel* kernel, void* const* arrays, const int64_t* sizes, void* stream) {
  Shapes shapes;
  int status = describe(kernel, sizes, &shapes);
  if (status != OK || bytes_of(kernel, &shapes, kernel->input_count) == 0) return status;
  for (int i = 0; i < kernel->array_count; i++) {
    const Array* array = &kernel->arrays[i];
    uintptr_t start = (uintptr_t)arrays[i], end = start + bytes_of(kernel, &shapes, i);
    if (!start) return REFUSE("%s is a null pointer", array->name);
    if (start % array->alignment) return REFUSE("%s must be aligned to %d bytes", array->name, array->alignment);
    for (int j = 0; i >= kernel->input_count && j < i; j++)
      if ((uintptr_t)arrays[j] < end && start < (uintptr_t)arrays[j] + bytes_of(kernel, &shapes, j))
        return REFUSE("%s overlaps %s", array->name, kernel->arrays[j].name);
  }
  return kernel->run(arrays, sizes, kernel->has_streams ? (int64_t)stream : __atomic_load_n(&threads, __ATOMIC_RELAXED));
}

int bundle_set_threads(int count) {
  if (count < 0 || count > 4096) return tvmpatch_fail(BAD_ARGUMENT, "the thread count must be from 0 to 4096, got %d", count);
  __atomic_store_n(&threads, count, __ATOMIC_RELAXED);
  return OK;
}
