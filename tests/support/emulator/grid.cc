// Running a grid, a block at a time and with a fiber for each thread. The environment has its settings:
//
//   EMULATOR_REVERSED   the last block and thread go first
//   EMULATOR_TRACE      a file for the accesses of a few blocks, which are then the only ones that run
//   EMULATOR_SAMPLE     so many blocks are traced, from all over the grid; otherwise five, with the first and the last
#include "grid.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <map>
#include <utility>
#include <vector>

Index threadIdx, blockIdx;

namespace {

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Fiber {
  ucontext_t context;
  void* resume[5];
  enum { NEW, AT_SHUFFLE, AT_BARRIER, DONE } state;
  Offer offer;
  int kind;
  std::vector<Copy> copies;
};

const size_t STACK = 128 * 1024;
const unsigned TRACED = 5, WARP = 32;
const Launch* current;
void* scheduler[5];
Offer offers[WARP];
int votes, last_votes;  // at the barrier that is filling, and at the one before
char* pool;
Fiber* running;
std::map<char*, size_t> tiles;
FILE* trace;
uint64_t trips[1024];  // for each thread, a hash of its loops' counters

template <size_t... I> void call_kernel(std::index_sequence<I...>) { current->kernel(current->words[I]...); }

void run_thread() { call_kernel(std::make_index_sequence<MOST_WORDS>()); }

// swapcontext makes a system call, and a warp's product switches thousands of times. So it only starts a fiber.
[[noreturn]] __attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void yield(decltype(Fiber::state) state) {
  running->state = state;
  if (!__builtin_setjmp(running->resume)) jump(scheduler);
}

__attribute__((noinline)) void resume() {
  if (__builtin_setjmp(scheduler)) return;
  if (running->state == Fiber::NEW) setcontext(&running->context);
  jump(running->resume);
}

void enter() {
  run_thread();
  if (!running->copies.empty()) fail("a thread ended with copies under way");
  yield(Fiber::DONE);
}

// Runs a warp's threads up to their next barrier.
void run_warp(std::vector<Fiber>& fibers, const unsigned* threads, size_t count) {
  for (;;) {
    size_t shuffling = 0, alike = 0;
    for (size_t i = 0; i < count; i++) {
      running = &fibers[threadIdx.x = threads[i]];
      resume();
      shuffling += running->state == Fiber::AT_SHUFFLE;
      alike += running->state == Fiber::AT_SHUFFLE && running->kind == fibers[threads[0]].kind;
    }
    if (!shuffling) return;
    if (alike < WARP) fail("a thread of a warp missed a shuffle");
    for (size_t i = 0; i < count; i++) offers[threads[i] % WARP] = fibers[threads[i]].offer;
  }
}

// Each round runs every thread up to its next barrier.
void run_in_fibers(const std::vector<unsigned>& order) {
  static std::vector<char> stacks;
  if (stacks.size() < order.size() * STACK) stacks.resize(order.size() * STACK);
  std::vector<Fiber> fibers(order.size());
  for (size_t i = 0; i < fibers.size(); i++) {
    getcontext(&fibers[i].context);
    fibers[i].context.uc_stack = {&stacks[i * STACK], 0, STACK};
    makecontext(&fibers[i].context, enter, 0);
  }
  for (size_t done = 0; done < fibers.size();) {
    for (size_t first = 0, end = 0; first < order.size(); first = end) {
      while (end < order.size() && order[end] / WARP == order[first] / WARP) end++;
      run_warp(fibers, &order[first], end - first);
    }
    last_votes = votes, votes = 0;
    for (const Fiber& fiber : fibers) done += fiber.state == Fiber::DONE;
    if (done && done < fibers.size()) fail("only some of a block's threads reached a barrier");
  }
}

// As counts.py reads it. Registers are left out: they lie near this function's own frame.
void note(void* site, char* address, int64_t bytes, int64_t stores) {
  char* here = (char*)__builtin_frame_address(0);
  if (!trace || (address >= here && address < here + STACK) || address == (char*)&threadIdx || address == (char*)&blockIdx) return;
  auto tile = tiles.upper_bound(address);
  bool shared = tile != tiles.begin() && (--tile, address < tile->first + tile->second);
  int64_t access[] = {blockIdx.x, (int64_t)trips[threadIdx.x], (int64_t)site, threadIdx.x, shared ? address - tile->first : (int64_t)address, bytes, stores, shared};
  fwrite(access, sizeof access, 1, trace);
}

}  // namespace

// g++ calls these at each access, if it is asked for ThreadSanitizer.
#define HOOKS(bytes)                                                                                     \
  extern "C" void __tsan_read##bytes(char* at) { note(__builtin_return_address(0), at, bytes, false); } \
  extern "C" void __tsan_write##bytes(char* at) { note(__builtin_return_address(0), at, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __tsan_read_range(char* at, size_t bytes) { note(__builtin_return_address(0), at, bytes, false); }
extern "C" void __tsan_write_range(char* at, size_t bytes) { note(__builtin_return_address(0), at, bytes, true); }
extern "C" void __tsan_init() {}

Trip::Trip(int64_t counter) : outer(trips[threadIdx.x]) { trips[threadIdx.x] = outer * 65599 + counter + 1; }
Trip::~Trip() { trips[threadIdx.x] = outer; }

void fail(const char* why) {
  fprintf(stderr, "emulator: %s\n", why);
  exit(1);
}

void __syncthreads() { yield(Fiber::AT_BARRIER); }

int __syncthreads_or(int holds) {
  votes += holds != 0;
  __syncthreads();
  return last_votes > 0;
}

const Offer* exchange(const void* offered, size_t bytes, int kind) {
  memcpy(&running->offer, offered, bytes);
  running->kind = kind;
  yield(Fiber::AT_SHUFFLE);
  return offers;
}

void start_copy(void* to, const void* from, size_t bytes) {
  memset(to, 0xFF, bytes);
  running->copies.push_back({to, from, bytes});
}

void wait_for_copies() {
  for (Copy copy : running->copies) memcpy(copy.to, copy.from, copy.bytes);
  running->copies.clear();
}

void* in_dynamic_shared(int offset) {
  if (tiles.emplace(pool, current->shared_bytes).second) memset(pool, 0xFF, current->shared_bytes);
  return pool + offset;
}

void declare_tile(void* start, size_t bytes) {
  if (!tiles.emplace((char*)start, bytes).second) return;
  memset(start, 0xFF, bytes);
  size_t total = 0;
  for (auto [_, size] : tiles) total += (size + 15) / 16 * 16;
  if (total > 48 * 1024) fail("a block needs more than 48 KiB of shared memory");
}

void run_grid(const Launch& launch) {
  bool reversed = getenv("EMULATOR_REVERSED");
  const char* file = getenv("EMULATOR_TRACE");
  trace = file ? fopen(file, "wb") : nullptr;
  if (trace) printf("%s %u %u\n", launch.name, launch.blocks, launch.threads);
  std::vector<unsigned> order(launch.threads);
  for (unsigned i = 0; i < launch.threads; i++) order[reversed ? launch.threads - 1 - i : i] = i;
  current = &launch;
  pool = (char*)malloc(launch.shared_bytes);
  const char* sample = getenv("EMULATOR_SAMPLE");
  const unsigned traced = sample ? atoi(sample) : TRACED;
  for (unsigned i = 0; i < launch.blocks && !(trace && i == traced); i++) {
    blockIdx.x = reversed ? launch.blocks - 1 - i : i;
    if (trace && launch.blocks > traced)  // steps of the golden ratio fall in with no axis of the grid
      blockIdx.x = sample ? fmod((i + 1) * 0.6180339887, 1) * launch.blocks : (launch.blocks - 1ul) * i / (traced - 1);
    tiles.clear();
    if (launch.has_barriers) run_in_fibers(order);
    else for (unsigned thread : order) threadIdx.x = thread, run_thread();
  }
  free(pool);
  if (trace) fclose(trace);
  trace = nullptr;
}
