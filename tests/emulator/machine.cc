// The emulated GPU, and a program that runs one kernel on it:
//
//   machine REVERSED OFFSET ARRAYS FILE... SIZE...
//
// The files are written back, with the results. Each array starts OFFSET bytes into its allocation.
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <utility>
#include <vector>

#include "cuda_runtime.h"

extern "C" int tvmpatch_kernel(...);
extern "C" const char* tvmpatch_error();
extern char __bss_start[], _end[];

dim3 threadIdx, blockIdx;

namespace {

struct Fiber {
  ucontext_t context;
  dim3 index;
  bool done;
};

const size_t STACK = 64 * 1024;
bool reversed, in_fiber;
ucontext_t scheduler;
Fiber* running;
void (*body)(void*);
void* body_closure;

void fail(const char* why) {
  fprintf(stderr, "emulator: %s\n", why);
  exit(1);
}

void enter() {
  body(body_closure);
  running->done = true;
}

// The sanitizer knows every global by name.
std::vector<std::pair<void*, size_t>> tiles() {
  std::vector<std::pair<void*, size_t>> found;
  for (char* at = __bss_start + -(uintptr_t)__bss_start % 32; at < _end; at += 32) {
    char name[256] = "";
    void* start = nullptr;
    size_t size = 0;
    __asan_locate_address(at, name, sizeof name, &start, &size);
    if (start == at && strstr(name, "_shared")) found.emplace_back(start, size);
  }
  return found;
}

// Each round runs every thread up to its next barrier.
void run_block(std::vector<Fiber>& fibers, std::vector<char>& stacks) {
  for (size_t i = 0; i < fibers.size(); i++) {
    getcontext(&fibers[i].context);
    fibers[i].context.uc_stack = {&stacks[i * STACK], 0, STACK};
    fibers[i].context.uc_link = &scheduler;
    fibers[i].done = false;
    makecontext(&fibers[i].context, enter, 0);
    fibers[i].context.uc_stack = {};  // or the sanitizer would clear the stack's shadow at every switch
  }
  for (size_t done = 0; done < fibers.size();) {
    for (Fiber& fiber : fibers) {
      running = &fiber;
      threadIdx = fiber.index;
      swapcontext(&scheduler, &fiber.context);
      done += fiber.done;
    }
    if (done && done < fibers.size()) fail("only some of a block's threads reached a barrier");
  }
}

}  // namespace

void __syncthreads() {
  if (!in_fiber) fail("a barrier, but no shared memory");
  swapcontext(&running->context, &scheduler);
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, void (*thread)(void*), void* closure) {
  auto shared = tiles();
  size_t bytes = 0, count = config.blockDim.x * config.blockDim.y * config.blockDim.z;
  for (auto [start, size] : shared) bytes = size > bytes ? size : bytes;
  if (!count || count > 1024 || !config.gridDim.x || bytes > 48 * 1024) return cudaErrorInvalidConfiguration;
  std::vector<Fiber> fibers(count);
  for (size_t i = 0; i < count; i++)
    fibers[reversed ? count - 1 - i : i].index = dim3(i % config.blockDim.x, i / config.blockDim.x, 0);
  in_fiber = !shared.empty();
  std::vector<char> stacks(in_fiber ? count * STACK : 0);
  body = thread, body_closure = closure;
  for (unsigned block = 0; block < config.gridDim.x; block++) {
    blockIdx = dim3(reversed ? config.gridDim.x - 1 - block : block, 0, 0);
    for (auto [start, size] : shared) memset(start, 0xFF, size);
    if (in_fiber) run_block(fibers, stacks);
    else for (Fiber& fiber : fibers) threadIdx = fiber.index, thread(closure);
  }
  return cudaSuccess;
}

int main(int argc, char** argv) {
  reversed = atoi(argv[1]);
  int offset = atoi(argv[2]), arrays = atoi(argv[3]);
  int64_t w[16] = {};
  size_t bytes[16];
  for (int i = 0; i < arrays; i++) {
    FILE* file = fopen(argv[4 + i], "rb");
    fseek(file, 0, SEEK_END), bytes[i] = ftell(file), rewind(file);
    w[i] = (int64_t)malloc(offset + bytes[i]) + offset;
    if (fread((void*)w[i], 1, bytes[i], file) != bytes[i]) fail("cannot read an array");
    fclose(file);
  }
  for (int i = arrays; 4 + i < argc; i++) w[i] = atoll(argv[4 + i]);
  if (tvmpatch_kernel(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13], w[14], w[15]))
    fail(tvmpatch_error());
  for (int i = 0; i < arrays; i++) {
    FILE* file = fopen(argv[4 + i], "wb");
    fwrite((void*)w[i], 1, bytes[i], file);
    fclose(file);
  }
}
