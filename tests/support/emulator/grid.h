// What kernels and the driver need of the emulated GPU.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;
void __syncthreads();
int __syncthreads_or(int holds);
// Waits for the whole warp to come with the same `kind`, and gives what each of its lanes offers.
struct Offer {
  unsigned char bytes[32];
};
const Offer* exchange(const void* offered, size_t bytes, int kind);
// The bytes arrive only when the thread waits for them. Until then their place holds garbage.
void start_copy(void* to, const void* from, size_t bytes);
void wait_for_copies();
void* in_dynamic_shared(int offset);
// A thread has declared this shared memory.
void declare_tile(void* start, size_t bytes);
// Lives for one iteration of a loop. The accesses of a warp go together if they have the same site and iterations.
struct Trip {
  uint64_t outer;
  Trip(int64_t counter);
  ~Trip();
};

enum { MOST_WORDS = 64 };
struct Launch {
  void (*kernel)(...);
  const char* name;
  bool has_barriers;
  unsigned blocks, threads, shared_bytes;
  int64_t words[MOST_WORDS];
};
void run_grid(const Launch& launch);
[[noreturn]] void fail(const char* why);
