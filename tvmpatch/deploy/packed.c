/* A bundle's kernels for tvm_ffi and TVM's RPC server: the arguments are the inputs, then the results.
 * libtvm_ffi is looked up when needed, so the library also loads where there is none. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <tvm/ffi/c_api.h>

#include "bundle.h"

#define REFUSE(why, i) tvmpatch_fail(BAD_ARGUMENT, "%s: %s " why, kernel->name, kernel->arrays[i].name)

static int call(const Kernel* kernel, const TVMFFIAny* arguments, int count) {
  if (count != kernel->array_count)
    return tvmpatch_fail(BAD_ARGUMENT, "%s takes %d tensors, the results last", kernel->name, kernel->array_count);
  const DLTensor* tensors[MOST_ARRAYS];
  void* data[MOST_ARRAYS];
  for (int i = 0; i < count; i++) {
    const Array* array = &kernel->arrays[i];
    int kind = arguments[i].type_index;
    if (kind != kTVMFFITensor && kind != kTVMFFIDLTensorPtr) return REFUSE("must be a tensor", i);
    const DLTensor* t = tensors[i] = (void*)((char*)arguments[i].v_ptr + (kind == kTVMFFITensor ? sizeof(TVMFFIObject) : 0));
    if (t->device.device_type != kernel->device_type) return REFUSE("is on the wrong device", i);
    if (t->dtype.code != array->type_code || t->dtype.bits != array->type_bits || t->dtype.lanes != 1)
      return REFUSE("has the wrong type", i);
    if (t->ndim != array->axes) return REFUSE("has the wrong number of axes", i);
    data[i] = (char*)t->data + t->byte_offset;
  }
  int64_t sizes[MOST_SIZES], shape[MOST_AXES];
  for (int i = 0; i < kernel->size_count; i++) sizes[i] = tensors[kernel->sizes[i].array]->shape[kernel->sizes[i].axis];
  for (int i = 0; i < count; i++) {
    int status = bundle_shape(kernel, i, sizes, shape), dense = 1;
    if (status != OK) return status;
    int64_t stride = 1;
    for (int axis = tensors[i]->ndim - 1; axis >= 0; stride *= shape[axis--]) {
      if (tensors[i]->shape[axis] != shape[axis]) return REFUSE("has the wrong shape", i);
      dense &= !tensors[i]->strides || shape[axis] == 1 || tensors[i]->strides[axis] == stride;
    }
    if (stride && !dense) return REFUSE("must be contiguous", i);
  }
  void* (*current_stream)(int, int) = kernel->has_streams ? dlsym(RTLD_DEFAULT, "TVMFFIEnvGetStream") : NULL;
  void* stream = current_stream ? current_stream(kernel->device_type, tensors[0]->device.device_id) : NULL;
  return bundle_call(kernel, data, sizes, stream);
}

int bundle_call_packed(const Kernel* kernel, const void* arguments, int count, void* result) {
  *(TVMFFIAny*)result = (TVMFFIAny){.type_index = kTVMFFINone};
  int status = call(kernel, arguments, count);
  if (status == OK) return 0;
  void (*raise)(const char*, const char*) = dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr");
  if (raise) raise(status == BAD_ARGUMENT ? "ValueError" : "RuntimeError", tvmpatch_error());
  return -1;
}
