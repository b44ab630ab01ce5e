// Calls one library's kernel on the emulated GPU, in a process that can have sanitizers:
//
//   machine LIBRARY OFFSET ARRAYS FILE... SCALAR...
//
// The files are written back, with the results. Each array starts OFFSET bytes into its allocation. For a trace, nothing
// is written, and a size may stand for a file.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "grid.h"

extern "C" int cuDevicePrimaryCtxRetain(void**, int), cuCtxPushCurrent_v2(void*), cuMemAlloc_v2(char**, size_t), cuStreamSynchronize(void*);

int main(int argc, char** argv) {
  void *library = dlopen(argv[1], RTLD_NOW), *context;
  if (!library) fail(dlerror());
  cuDevicePrimaryCtxRetain(&context, 0), cuCtxPushCurrent_v2(context);
  int offset = atoi(argv[2]), arrays = atoi(argv[3]), files = getenv("EMULATOR_TRACE") ? 0 : arrays;
  int64_t w[MOST_WORDS + 2] = {};  // the stream, the device and the scratch memory are 0
  size_t bytes[MOST_WORDS];
  for (int i = 0; 4 + i < argc; i++) w[i] = strtoull(argv[4 + i], nullptr, 10);
  for (int i = 0; i < arrays; i++) {
    FILE* file = w[i] ? nullptr : fopen(argv[4 + i], "rb");
    bytes[i] = file ? (fseek(file, 0, SEEK_END), ftell(file)) : w[i];
    char* memory;
    cuMemAlloc_v2(&memory, offset + bytes[i]);
    w[i] = (int64_t)(memory + offset);
    if (file && (rewind(file), fread((void*)w[i], 1, bytes[i], file) != bytes[i])) fail("cannot read an array");
  }
  auto kernel = (int (*)(...))dlsym(library, "tvmpatch_kernel");
  if (kernel(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13], w[14], w[15], w[16],
             w[17], w[18], w[19], w[20], w[21]))
    fail(((const char* (*)())dlsym(library, "tvmpatch_error"))());
  cuStreamSynchronize(nullptr);
  for (int i = 0; i < files; i++) {
    FILE* file = fopen(argv[4 + i], "wb");
    fwrite((void*)w[i], 1, bytes[i], file);
    fclose(file);
  }
}
