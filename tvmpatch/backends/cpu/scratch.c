/* Memory for the tiles of TVM's CPU code. Fresh pages would cost more than the work on them, so blocks are kept. */
#define _GNU_SOURCE
#include <sys/mman.h>

#include "openmp.h"
#include "support.h"

enum { HEADER = 64, PAGE = 4096, SLOTS = 512, PER_THREAD = 4, PER_LINE = 8, LARGEST = 16 << 20 };

typedef struct { uint64_t bytes; void* allocated; } Block;

static _Alignas(64) Block* own_slots[SLOTS]; /* a cache line for each thread */
/* A process with many libraries, released bundles among them, points them all at the first one's slots.
 * So a change to `Block` needs a new name here. */
EXPORTED Block** tvmpatch_blocks = own_slots;

static Block** slots(void) { return tvmpatch_blocks + omp_get_thread_num() * PER_LINE % SLOTS; }

static Block* swap(Block** slot, Block* block) { return __atomic_exchange_n(slot, block, __ATOMIC_ACQ_REL); }

static void* allocate(int device_type, int device, uint64_t bytes, int type_code, int type_bits) {
  (void)device_type, (void)device, (void)type_code, (void)type_bits;
  Block* block = NULL;
  for (int i = 0; i < PER_THREAD && !block; i++) block = swap(slots() + i, NULL);
  if (!block || block->bytes < bytes) {
    if (block) free(block->allocated);
    char* fresh = malloc(2 * HEADER + bytes); /* what memalign frees is too short for it to use again */
    if (!fresh) return NULL;
    block = (Block*)(fresh + -(uintptr_t)fresh % HEADER);
    *block = (Block){bytes, fresh};
    if (bytes > LARGEST) madvise((void*)((uintptr_t)block / PAGE * PAGE), bytes, MADV_HUGEPAGE); /* it is never kept */
  }
  return (char*)block + HEADER;
}

/* The slots are a stack, so that the same tile gets the same block in the next task. */
static int release(int device_type, int device, void* memory) {
  (void)device_type, (void)device;
  Block* block = (Block*)((char*)memory - HEADER);
  if (block->bytes <= LARGEST)
    for (int i = 0; i < PER_THREAD && block; i++) block = swap(slots() + i, block);
  if (block) free(block->allocated);
  return 0;
}

/* Generated code calls through these pointers. */
HIDDEN void* __TVMBackendAllocWorkspace = (void*)allocate;
HIDDEN void* __TVMBackendFreeWorkspace = (void*)release;
