// What kernels and the driver need of the emulated GPU.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx;
void __syncthreads();
// Waits for the whole warp, and gives the value of the thread whose number differs by `step`.
double shuffle(double value, int step);
// A thread has declared this shared memory.
void declare_tile(void* start, size_t bytes);
// Lives for one iteration of a loop. The accesses of a warp go together if they have the same site and iterations.
struct Trip {
  uint64_t outer;
  Trip(int64_t counter);
  ~Trip();
};

enum { MOST_WORDS = 28 };
struct Launch {
  void (*kernel)(...);
  const char* name;
  bool has_barriers;
  unsigned blocks, threads;
  int64_t words[MOST_WORDS];
};
void run_grid(const Launch& launch);
[[noreturn]] void fail(const char* why);
