/* What TVM's CUDA source takes for granted. NVRTC comes with no headers. */
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t, uchar;
typedef unsigned short uint16_t, ushort;
typedef unsigned uint32_t, uint;
typedef unsigned long uint64_t;

#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)

/* Told that one block on a multiprocessor will do, the compiler does not spill registers to fit in more. */
#undef __launch_bounds__
#define __launch_bounds__(threads) __attribute__((launch_bounds(threads, 1)))

/* Kernels only store this type: they compute in float. */
struct half {
  unsigned short bits;
  half() = default;
  __device__ half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};
#define __float2half_rn half
struct __align__(4) half2 { half x, y; };
struct __align__(8) half4 { half x, y, z, w; };

#if __CUDA_ARCH__ >= 900
__device__ inline void add_lanes(float* to, const float (&terms)[2]) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)), "f"(terms[0]), "f"(terms[1]));
}
__device__ inline void add_lanes(float* to, const float (&terms)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "f"(terms[0]),
               "f"(terms[1]), "f"(terms[2]), "f"(terms[3]));
}
#else /* an older compiler may build for an earlier GPU than the schedule's */
template <int N> __device__ void add_lanes(float* to, const float (&terms)[N]) {
  for (int i = 0; i < N; i++) atomicAdd(to + i, terms[i]);
}
#endif
