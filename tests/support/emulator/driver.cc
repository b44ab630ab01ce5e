// A libcuda.so.1 with two GPUs, an sm_90 and an sm_80, that keeps to NVIDIA's rules for contexts, streams and memory.
//
// Work is only queued, and runs when its stream is synchronised or its graph replayed. A "cubin" is a length, an
// architecture, and a shared library of kernels.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "grid.h"

enum { SUCCESS, INVALID_VALUE, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209,
       NOT_FOUND = 500, ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900 };
enum Kind { ON_DEVICE, MANAGED, PINNED };

namespace {

struct Context;
struct Stream {
  Context* context;
  bool capturing;
  std::vector<std::function<void()>> queue, graph;
};
struct Context {
  int device;
  Stream legacy{this};
};
struct Memory {
  size_t bytes;
  int device;
  Kind kind;
};
struct Library {
  void* handle;
  int64_t architecture;
};
struct Kernel {
  Library* library;
  std::string name;
  unsigned most_shared[2] = {48 * 1024, 48 * 1024};  // on each device
};

const int ARCHITECTURES[] = {90, 80};
bool started;
int captures;
Context* primary[2];
std::map<char*, Memory> allocations;
thread_local std::vector<Context*> contexts;
thread_local int capture_mode;

Memory* memory_at(const void* address) {
  auto next = allocations.upper_bound((char*)address);
  return next != allocations.begin() && (--next, address < next->first + next->second.bytes) ? &next->second : nullptr;
}

// The handles 0, 1 and 2 stand for the current context's own streams.
Stream* resolve(Stream* handle) { return (size_t)handle > 2 ? handle : contexts.empty() ? nullptr : &contexts.back()->legacy; }

int enqueue(Stream* stream, std::function<void()> work) { return (stream->capturing ? stream->graph : stream->queue).push_back(work), SUCCESS; }

int allocate(void** address, size_t bytes, Kind kind) {
  if (contexts.empty()) return INVALID_CONTEXT;
  if (posix_memalign(address, 256, bytes)) fail("no memory");
  if (!getenv("EMULATOR_TRACE")) memset(*address, 0xFF, bytes);
  return allocations[(char*)*address] = {bytes, contexts.back()->device, kind}, SUCCESS;
}

}  // namespace

extern "C" {

// For the tests to set and to read.
int emulator_version = 13000, emulator_pointer_queries, emulator_has_pools = 1;
int emulator_has_context(int device) { return primary[device] != nullptr; }
int emulator_queued(Stream* handle) { return resolve(handle)->queue.size(); }
void emulator_capture(Stream* stream, int on) { stream->capturing = on, captures += on ? 1 : -1; }
void emulator_replay(Stream* stream) { for (auto& work : stream->graph) work(); }

int cuInit(unsigned) { return started = true, SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = emulator_version, SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = "emulated", SUCCESS; }
int cuDeviceGet(int* device, int number) { return !started ? NOT_INITIALIZED : number < 0 || number > 1 ? INVALID_DEVICE : (*device = number, SUCCESS); }
int cuDeviceGetName(char* name, int length, int device) { return snprintf(name, length, "Emulator %d", device), SUCCESS; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = attribute == 75 ? ARCHITECTURES[device] / 10 : 0, SUCCESS; }

int cuCtxCreate_v2(Context** context, unsigned, int device) { return contexts.push_back(*context = new Context{device}), SUCCESS; }
int cuDevicePrimaryCtxRetain(Context** context, int device) { return *context = primary[device] = primary[device] ?: new Context{device}, SUCCESS; }
int cuCtxPushCurrent_v2(Context* context) { return contexts.push_back(context), SUCCESS; }
int cuCtxPopCurrent_v2(Context** context) { return contexts.empty() ? INVALID_CONTEXT : (*context = contexts.back(), contexts.pop_back(), SUCCESS); }
int cuCtxGetCurrent(Context** context) { return *context = contexts.empty() ? nullptr : contexts.back(), SUCCESS; }
int cuCtxGetDevice(int* device) { return contexts.empty() ? INVALID_CONTEXT : (*device = contexts.back()->device, SUCCESS); }

int cuStreamCreate(Stream** stream, unsigned) { return contexts.empty() ? INVALID_CONTEXT : (*stream = new Stream{contexts.back()}, SUCCESS); }
int cuStreamIsCapturing(Stream* handle, int* status) { return resolve(handle) ? (*status = resolve(handle)->capturing, SUCCESS) : INVALID_CONTEXT; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), SUCCESS; }
int cuStreamSynchronize(Stream* handle) {
  Stream* stream = resolve(handle);
  if (!stream || stream->capturing) return stream ? CAPTURE_UNSUPPORTED : INVALID_CONTEXT;
  for (auto& work : stream->queue) work();
  return stream->queue.clear(), SUCCESS;
}

int cuLaunchHostFunc(Stream* handle, void (*function)(), void*) { return enqueue(resolve(handle), function); }

int cuMemAlloc_v2(void** address, size_t bytes) { return allocate(address, bytes, ON_DEVICE); }
int cuMemAllocManaged(void** address, size_t bytes, unsigned) { return allocate(address, bytes, MANAGED); }
int cuMemHostAlloc(void** address, size_t bytes, unsigned) { return captures && capture_mode != 2 ? CAPTURE_UNSUPPORTED : allocate(address, bytes, PINNED); }
int cuMemAllocAsync(void** address, size_t bytes, Stream*) { return emulator_has_pools ? allocate(address, bytes, ON_DEVICE) : NOT_SUPPORTED; }
int cuMemFree_v2(char* address) { return allocations.erase(address), free(address), SUCCESS; }
int cuMemFreeAsync(char* address, Stream* handle) { return enqueue(resolve(handle), [=] { allocations.erase(address), free(address); }); }

// Pinned memory is read when the copy runs. The rest is staged at once, which a graph cannot repeat.
int cuMemcpyHtoDAsync_v2(void* to, const char* from, size_t bytes, Stream* handle) {
  if (contexts.empty()) return INVALID_CONTEXT;
  if (!memory_at(to)) return INVALID_VALUE;
  if (memory_at(from)) return enqueue(resolve(handle), [=] { memcpy(to, from, bytes); });
  if (resolve(handle)->capturing) return CAPTURE_UNSUPPORTED;
  return enqueue(resolve(handle), [=, staged = std::string(from, bytes)] { memcpy(to, staged.data(), bytes); });
}

int cuPointerGetAttribute(int* value, int attribute, const void* address) {
  emulator_pointer_queries++;
  return attribute == 9 && memory_at(address) ? (*value = memory_at(address)->device, SUCCESS) : INVALID_VALUE;
}

int cuLibraryLoadData(Library** library, const int64_t* image, void*, void*, unsigned, void*, void*, unsigned) {
  if (!started) return NOT_INITIALIZED;
  int file = memfd_create("kernels", 0);
  if (write(file, image + 2, image[0]) != image[0]) fail("cannot copy the kernels");
  *library = new Library{dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW), image[1]};
  if (!(*library)->handle) fail(dlerror());
  return SUCCESS;
}

int cuLibraryGetKernel(Kernel** kernel, Library* library, const char* name) {
  return dlsym(library->handle, name) ? (*kernel = new Kernel{library, name}, SUCCESS) : NOT_FOUND;
}

int cuKernelSetAttribute(int attribute, int bytes, Kernel* kernel, int device) {
  return attribute == 8 && bytes <= 99 * 1024 ? (kernel->most_shared[device] = bytes, SUCCESS) : INVALID_VALUE;
}

// A kernel that belongs to no context runs in its stream's. The parameters end at a null pointer.
int cuLaunchKernel(Kernel* kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned shared_bytes, Stream* handle, int64_t** parameters, void*) {
  Stream* stream = resolve(handle);
  if (!stream) return INVALID_CONTEXT;
  if (!blocks || !threads || threads > 1024 || shared_bytes > kernel->most_shared[stream->context->device]) return INVALID_VALUE;
  if (kernel->library->architecture != ARCHITECTURES[stream->context->device]) return NO_BINARY_FOR_GPU;
  void *library = kernel->library->handle, *function = dlsym(library, kernel->name.c_str());
  Launch launch = {(void (*)(...))function, kernel->name.c_str(), dlsym(library, "has_barriers") != nullptr, blocks, threads, shared_bytes};
  for (int i = 0; parameters[i]; i++) {
    if (i == MOST_WORDS) fail("too many parameters");
    Memory* memory = memory_at((void*)(launch.words[i] = *parameters[i]));
    if (memory && memory->kind == ON_DEVICE && memory->device != stream->context->device) return ILLEGAL_ADDRESS;
  }
  return enqueue(stream, [=] { run_grid(launch); });
}
}
