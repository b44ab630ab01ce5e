/* XLA's foreign function for every kernel. Its one attribute holds the kernel's digest, and then its scalars. */
#define _GNU_SOURCE
#include <sys/mman.h>

#include "c_api.h"
#include "support.h"

enum { MOST_WORDS = 32, PAGE = 4096, HUGE_RESULT = 4 << 20 };

/* A kernel ignores the words after its own. */
#define EIGHT(w) w, w, w, w, w, w, w, w
#define FROM(w) (w)[0], (w)[1], (w)[2], (w)[3], (w)[4], (w)[5], (w)[6], (w)[7]
typedef int (*Kernel)(EIGHT(int64_t), EIGHT(int64_t), EIGHT(int64_t), EIGHT(int64_t));

typedef struct Entry { int64_t digest; Kernel kernel; struct Entry* next; } Entry;
static Entry* entries;

static Kernel find(int64_t digest) {
  Entry* entry = __atomic_load_n(&entries, __ATOMIC_ACQUIRE);
  while (entry && entry->digest != digest) entry = entry->next;
  return entry ? entry->kernel : NULL;
}

EXPORTED int tvmpatch_add_kernel(int64_t digest, Kernel kernel) {
  if (find(digest) == kernel) return OK;
  Entry* entry = malloc(sizeof *entry);
  if (!entry) return tvmpatch_fail(NO_MEMORY, "no memory for a kernel's entry");
  *entry = (Entry){digest, kernel, entries};
  while (!__atomic_compare_exchange_n(&entries, &entry->next, entry, 0, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) continue;
  return OK;
}

static XLA_FFI_Error* fail(const XLA_FFI_Api* api, const char* message) {
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, message, XLA_FFI_Error_Code_INTERNAL};
  return api->XLA_FFI_Error_Create(&error);
}

/* Fresh memory then takes a 512th of the page faults. Every element has at least this many bytes. */
static void ask_for_huge_pages(const XLA_FFI_Buffer* result) {
  int narrow = result->dtype == XLA_FFI_DataType_F16 || result->dtype == XLA_FFI_DataType_BF16;
  int64_t bytes = result->dtype == XLA_FFI_DataType_F64 ? 8 : result->dtype == XLA_FFI_DataType_F32 ? 4 : 1 + narrow;
  for (int64_t i = 0; i < result->rank; i++) bytes *= result->dims[i];
  if (bytes >= HUGE_RESULT) madvise((char*)result->data + -(uintptr_t)result->data % PAGE, bytes - PAGE, MADV_HUGEPAGE);
}

EXPORTED XLA_FFI_Error* tvmpatch_xla(XLA_FFI_CallFrame* call) {
  if (call->extension_start && call->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)call->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  const XLA_FFI_Array* attribute = call->attrs.attrs[0];
  const int64_t* given = attribute->data;
  Kernel kernel = find(given[0]);
  if (!kernel) return fail(call->api, "tvmpatch: this program was traced in another process; trace it again here");
  if (call->args.size + call->rets.size + attribute->size > MOST_WORDS) return fail(call->api, "tvmpatch: too many arguments");

  int64_t words[MOST_WORDS] = {0}, *word = words; /* the 0 after the last is for OpenMP's number of threads */
  for (int64_t i = 0; i < call->args.size; i++) *word++ = (int64_t)((XLA_FFI_Buffer*)call->args.args[i])->data;
  for (int64_t i = 0; i < call->rets.size; i++) {
    ask_for_huge_pages(call->rets.rets[i]);
    *word++ = (int64_t)((XLA_FFI_Buffer*)call->rets.rets[i])->data;
  }
  for (size_t i = 1; i < attribute->size; i++) *word++ = given[i];
  int status = kernel(FROM(words), FROM(words + 8), FROM(words + 16), FROM(words + 24));
  return status ? fail(call->api, "tvmpatch: no memory for a thread's tile") : NULL;
}
