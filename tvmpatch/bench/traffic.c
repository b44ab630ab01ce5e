/* The least that a copying kernel must do: read its input once and write its result once, on all cores. */
#include <omp.h>

#include "support.h"

enum { LINE = 64, STEP = 16, AHEAD = 2048 };
enum { CACHED, PREFETCHED, STREAMED };

#if defined(__AVX512F__)
#define WIDTH 64
#define STREAM(at, value) _mm512_stream_si512((void*)(at), (__m512i)(value))
#elif defined(__AVX__)
#define WIDTH 32
#define STREAM(at, value) _mm256_stream_si256((void*)(at), (__m256i)(value))
#else
#define WIDTH 16
#define STREAM(at, value) (*(at) = (value))
#endif
#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef int64_t Vector __attribute__((vector_size(WIDTH)));

static Vector* first_line(int64_t address) { return (Vector*)((address + LINE - 1) / LINE * LINE); }

static int64_t whole_lines(int64_t bytes) { return bytes > LINE ? bytes / LINE - 1 : 0; }

/* Reads and writes advance together, as the memory system overlaps them. */
static void share(Vector* from, int64_t reads, Vector* to, int64_t writes, int mode) {
  const int64_t steps = (reads > writes ? reads : writes) / STEP + 1, each = LINE / WIDTH;
  const int64_t read_step = (reads << 20) / steps + 1, write_step = (writes << 20) / steps + 1;
  Vector seen = {0}, *read = from, *written = to;
  for (int64_t step = 1; step <= steps; step++) {
    for (Vector* end = from + (step < steps ? step * read_step >> 20 : reads) * each; read < end; read++) {
      if (mode != CACHED) __builtin_prefetch((char*)read + AHEAD, 0, 2);
      seen ^= *read;
    }
    for (Vector* end = to + (step < steps ? step * write_step >> 20 : writes) * each; written < end; written++) {
      if (mode == PREFETCHED) __builtin_prefetch((char*)written + AHEAD, 0, 2);
      if (mode == STREAMED) STREAM(written, seen);
      else *written = seen;
    }
  }
  __asm__ volatile("" : : "m"(seen) : "memory");
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

EXPORTED int tvmpatch_kernel(int64_t input, int64_t read, int64_t result, int64_t written, int64_t mode, int64_t threads) {
#pragma omp parallel num_threads(threads ? threads : omp_get_max_threads())
  {
    int64_t reads = whole_lines(read) / omp_get_num_threads(), writes = whole_lines(written) / omp_get_num_threads();
    int64_t before = omp_get_thread_num() * (LINE / WIDTH);
    share(first_line(input) + before * reads, reads, first_line(result) + before * writes, writes, mode);
  }
  return OK;
}
