// Just enough of CUDA to run generated kernels on the CPU. It stands in for the compiler's own prelude.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

#include "grid.h"

#define __global__
#define __device__ static inline __attribute__((always_inline))  // so that each call's accesses have their own site
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // a named section would hide overruns from AddressSanitizer
#define alignas(bytes) __align__(bytes)

typedef unsigned char uchar;
typedef _Float16 half;
#define __float2half_rn (half)
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
inline double __longlong_as_double(int64_t bits) { return __builtin_bit_cast(double, bits); }

// Vectors have CUDA's alignment, which the sanitizer enforces.
#define VECTORS(name, type)                                                \
  struct __align__(2 * sizeof(type)) name##2 { type x, y; };               \
  struct __align__(sizeof(type) > 4 ? 16 : 4 * sizeof(type)) name##4 { type x, y, z, w; }; \
  inline name##2 make_##name##2(type x, type y) { return {x, y}; }         \
  inline name##4 make_##name##4(type x, type y, type z, type w) { return {x, y, z, w}; }
VECTORS(char, signed char)
VECTORS(uchar, unsigned char)
VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(longlong, long long)
VECTORS(ulonglong, unsigned long long)
VECTORS(half, half)
VECTORS(float, float)
VECTORS(double, double)

template <typename A, typename B> std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <typename A, typename B> std::common_type_t<A, B> max(A a, B b) { return a < b ? b : a; }
#define atomicAdd(at, value) (*(at) += (value))  // fibers switch only at barriers

template <int N> __device__ void add_lanes(float* to, const float (&terms)[N]) {
  struct __align__(4 * N) Vector { float at[N]; } sums = *(Vector*)to;
  for (int i = 0; i < N; i++) sums.at[i] += terms[i];
  *(Vector*)to = sums;
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int step) {
  if (mask != ~0u) fail("only whole warps can shuffle here");
  return shuffle(value, step);
}
