/* Memory for the tiles of TVM's CPU code. Fresh pages would cost more than the work on them, so blocks are kept. */
#define _GNU_SOURCE
#include <sys/mman.h>

#include "openmp.h"
#include "support.h"

enum { HEADER = 64, PAGE = 4096, SLOTS = 512, PER_THREAD = 8, LARGEST = 16 << 20 };

typedef struct { uint64_t bytes; } Block;

static _Alignas(64) Block* own_slots[SLOTS]; /* a cache line for each thread */
/* A process with many libraries points them all at the first one's slots. */
EXPORTED Block** tvmpatch_scratch = own_slots;

static Block** slots(void) { return tvmpatch_scratch + omp_get_thread_num() * PER_THREAD % SLOTS; }

static Block* swap(Block** slot, Block* block) { return __atomic_exchange_n(slot, block, __ATOMIC_ACQ_REL); }

static void* allocate(int device_type, int device, uint64_t bytes, int type_code, int type_bits) {
  (void)device_type, (void)device, (void)type_code, (void)type_bits;
  Block* block = NULL;
  for (int i = 0; i < PER_THREAD && !block; i++) block = swap(slots() + i, NULL);
  if (!block || block->bytes < bytes) {
    free(block);
    if (posix_memalign((void**)&block, HEADER, HEADER + bytes)) return NULL;
    if (bytes > LARGEST) madvise((void*)((uintptr_t)block / PAGE * PAGE), bytes, MADV_HUGEPAGE); /* it is always fresh */
    block->bytes = bytes;
  }
  return (char*)block + HEADER;
}

/* The slots are a stack, so that the same tile gets the same block in the next task. */
static int release(int device_type, int device, void* memory) {
  (void)device_type, (void)device;
  Block* block = (Block*)((char*)memory - HEADER);
  if (block->bytes <= LARGEST)
    for (int i = 0; i < PER_THREAD && block; i++) block = swap(slots() + i, block);
  free(block);
  return 0;
}

/* Generated code calls through these pointers. */
HIDDEN void* __TVMBackendAllocWorkspace = (void*)allocate;
HIDDEN void* __TVMBackendFreeWorkspace = (void*)release;
