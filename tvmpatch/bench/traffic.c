/* The least that a copying kernel must do: read its input once and write its result once, on all cores. */
#include <omp.h>

#include "support.h"

enum { LINE = 64, STEP = 16, AHEAD = 1024 };
enum { CACHED, PREFETCHED_TO_L2, PREFETCHED_TO_L1, STREAMED };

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

/* So that each way gets a loop of its own, with no tests inside. */
#define INLINE static inline __attribute__((always_inline))

static Vector* first_line(int64_t address) { return (Vector*)((address + LINE - 1) / LINE * LINE); }

static int64_t whole_lines(int64_t bytes) { return bytes > LINE ? bytes / LINE - 1 : 0; }

INLINE void prefetch(Vector* at, int mode) {
  if (mode == PREFETCHED_TO_L2) __builtin_prefetch((char*)at + 2 * AHEAD, 0, 2);
  if (mode == PREFETCHED_TO_L1) __builtin_prefetch((char*)at + AHEAD, 0, 3);
}

INLINE Vector read_line(Vector* at, int mode) {
  Vector seen = at[0];
  prefetch(at, mode);
  for (int i = 1; i < LINE / WIDTH; i++) seen ^= at[i];
  return seen;
}

INLINE void write_line(Vector* at, Vector value, int mode) {
  prefetch(at, mode);
  for (int i = 0; i < LINE / WIDTH; i++)
    if (mode == STREAMED) STREAM(at + i, value);
    else at[i] = value;
}

/* Reads and writes advance together, as the memory system overlaps them. Each array is cut into `streams` pieces that
   advance together too, since a core has more lines in flight from several places than from one. */
INLINE void share(Vector* from, int64_t reads, Vector* to, int64_t writes, int mode, int streams) {
  const int64_t each = LINE / WIDTH, read_piece = reads / streams, write_piece = writes / streams;
  const int64_t steps = (reads > writes ? reads : writes) / STEP + 1;
  const int64_t read_step = (read_piece << 20) / steps + 1, write_step = (write_piece << 20) / steps + 1;
  Vector seen = {0};
  for (int64_t step = 1, read = 0, written = 0; step <= steps; step++) {
    for (; read < least(step * read_step >> 20, read_piece); read++)
      for (int i = 0; i < streams; i++) seen ^= read_line(from + (i * read_piece + read) * each, mode);
    for (; written < least(step * write_step >> 20, write_piece); written++)
      for (int i = 0; i < streams; i++) write_line(to + (i * write_piece + written) * each, (Vector){step}, mode);
  }
  for (int64_t line = streams * read_piece; line < reads; line++) seen ^= read_line(from + line * each, mode);
  for (int64_t line = streams * write_piece; line < writes; line++) write_line(to + line * each, (Vector){0}, mode);
  __asm__ volatile("" : : "m"(seen) : "memory");
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

#define WAY(MODE, STREAMS) \
  if (mode == MODE && streams == STREAMS) share(from, reads, to, writes, MODE, STREAMS);
#define WAYS(MODE) WAY(MODE, 1) WAY(MODE, 4) WAY(MODE, 8)

EXPORTED int tvmpatch_kernel(int64_t input, int64_t read, int64_t result, int64_t written, int64_t mode, int64_t streams,
                             int64_t threads) {
#pragma omp parallel num_threads(threads ? threads : omp_get_max_threads())
  {
    int64_t reads = whole_lines(read) / omp_get_num_threads(), writes = whole_lines(written) / omp_get_num_threads();
    int64_t before = omp_get_thread_num() * (LINE / WIDTH);
    Vector *from = first_line(input) + before * reads, *to = first_line(result) + before * writes;
    WAYS(CACHED) WAYS(PREFETCHED_TO_L2) WAYS(PREFETCHED_TO_L1) WAYS(STREAMED)
  }
  return OK;
}
