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
/* A kernel whose tiles need more than 48 KiB finds them all in here. */
__device__ inline void* in_dynamic_shared(int offset) {
  extern __shared__ __align__(16) char pool[];
  return pool + offset;
}

__device__ inline int thread_number() {
  int number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  return number;
}

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/* The rest need sm_80. Only a copy of 16 bytes can bypass the L1 cache. */
__device__ inline unsigned in_shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <int BYTES> __device__ void start_copy(void* to, const void* from) {
  const size_t source = __cvta_generic_to_global(from);
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(in_shared(to)), "l"(source) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(in_shared(to)), "l"(source), "n"(BYTES) : "memory");
}

#define LOAD_MATRICES(how)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(in_shared(line)))
template <bool TRANSPOSED> __device__ void load_matrices(unsigned (&to)[4], const void* line) {
  if (TRANSPOSED) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
}

#define TENSOR_CORES(T, name)                                                                                          \
  __device__ inline unsigned rounded_pair(float low, float high, const T*) {                                           \
    unsigned word;                                                                                                     \
    asm("cvt.rn." name "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));                                       \
    return word;                                                                                                       \
  }                                                                                                                    \
  __device__ inline void multiply_matrices(float& s0, float& s1, float& s2, float& s3, const unsigned (&a)[4],         \
                                           unsigned b0, unsigned b1, const T*) {                                       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "   \
        "{%0, %1, %2, %3};"                                                                                            \
        : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));      \
  }
TENSOR_CORES(half, "f16")
TENSOR_CORES(ushort, "bf16")

