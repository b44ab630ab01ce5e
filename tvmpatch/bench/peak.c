/* The cores' peak rate of float32 multiply-adds: the widest vectors, in registers, with no sum waiting for another. */
#include <omp.h>

#include "support.h"

#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, SUMS = 24 };
#else
enum { LANES = 4, SUMS = 12 };
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));

static void multiply_and_add(int64_t steps) {
  volatile float unknown = 0.5f; /* so that the compiler cannot work the sums out */
  Vector sums[SUMS], factor = (Vector){0} + unknown, term = (Vector){0} + unknown;
  for (int i = 0; i < SUMS; i++) sums[i] = (Vector){0} + unknown;
  for (int64_t step = 0; step < steps; step++)
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + term;
  for (int i = 0; i < SUMS; i++)
    for (int lane = 0; lane < LANES; lane++) unknown += sums[i][lane];
}

/* Does that many multiply-adds, shared among the threads. */
EXPORTED int tvmpatch_kernel(int64_t products, int64_t threads) {
#pragma omp parallel num_threads(threads ? threads : omp_get_max_threads())
  multiply_and_add(products / (LANES * SUMS * omp_get_num_threads()));
  return OK;
}
