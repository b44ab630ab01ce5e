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

enum { FROM_LANE = 32, VOTE, MATRICES, PRODUCT, WAIT };  // the kinds of exchange; a lesser one is the step of a shuffle

// All the lanes' values. These functions are the hardware's own work, so their accesses are neither checked nor traced.
#define HARDWARE __attribute__((no_sanitize("address", "thread", "alignment")))
template <typename T> struct Warp {
  const Offer* offers;
  HARDWARE Warp(unsigned mask, T own, int kind) {
    if (mask != ~0u) fail("only whole warps can shuffle here");
    offers = exchange(&own, sizeof own, kind);
  }
  HARDWARE const T& operator[](int lane) const { return *(const T*)&offers[lane]; }
};

template <typename T> HARDWARE T __shfl_xor_sync(unsigned mask, T value, int step) {
  return Warp<T>(mask, value, step)[threadIdx.x % 32 ^ step];
}
template <typename T> HARDWARE T __shfl_sync(unsigned mask, T value, int lane) { return Warp<T>(mask, value, FROM_LANE)[lane]; }
HARDWARE inline int __any_sync(unsigned mask, int holds) {
  Warp<int> all(mask, holds, VOTE);
  for (int lane = 0; lane < 32; lane++) holds |= all[lane];
  return holds != 0;
}

HARDWARE inline void __syncwarp() { Warp<int>(~0u, 0, WAIT); }
inline int thread_number() { return threadIdx.x; }
inline float power_of_two(float x) { return x < -126 ? 0 : exp2f(x); }

// The copy itself is only for the sanitizer and the trace to see.
template <int BYTES> __device__ void start_copy(void* to, const void* from) {
  typedef char Bytes __attribute__((vector_size(BYTES)));
  *(Bytes*)to = *(const Bytes*)from;
  start_copy(to, from, BYTES);
}

// Tensor cores, as "Warp Level Matrix Multiply-Accumulate Instructions" in NVIDIA's PTX manual lays them out.

struct __align__(16) Line { uint16_t at[8]; };

// Lanes 8i to 8i + 7 name the lines of block i. Each lane gets two neighbours of one line, or of one column.
HARDWARE inline void deal_lines(unsigned (&to)[4], Line own, bool transposed) {
  Warp<Line> lines(~0u, own, MATRICES);
  int quad = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  for (int block = 0; block < 4; block++) {
    to[block] = 0;
    for (int i = 0; i < 2; i++)
      to[block] |= unsigned(transposed ? lines[8 * block + first + i].at[quad] : lines[8 * block + quad].at[first + i]) << 16 * i;
  }
}
template <bool TRANSPOSED> __device__ void load_matrices(unsigned (&to)[4], const void* line) {
  deal_lines(to, *(const Line*)line, TRANSPOSED);
}

HARDWARE inline float widened(uint16_t bits, const half*) { return __builtin_bit_cast(half, bits); }
HARDWARE inline float widened(uint16_t bits, const ushort*) { return __builtin_bit_cast(float, unsigned(bits) << 16); }
inline unsigned rounded(float x, const half*) { return __builtin_bit_cast(uint16_t, (half)x); }
inline unsigned rounded(float x, const ushort*) {
  unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
template <typename T> unsigned rounded_pair(float low, float high, const T* type) { return rounded(low, type) | rounded(high, type) << 16; }

// m16n8k16: a lane has the sums of the rows lane / 4 and 8 more, in the columns lane % 4 * 2 and the next.
template <typename T>
HARDWARE void multiply_matrices(float& s0, float& s1, float& s2, float& s3, const unsigned (&a)[4], unsigned b0, unsigned b1, const T* type) {
  struct Words { unsigned at[6]; };
  Warp<Words> all(~0u, {a[0], a[1], a[2], a[3], b0, b1}, PRODUCT);
  auto element = [&](int lane, int word, int k) HARDWARE { return widened(all[lane].at[word] >> k % 2 * 16, type); };
  float* sums[] = {&s0, &s1, &s2, &s3};
  for (int i = 0; i < 4; i++) {
    int quad = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; k++)
      *sums[i] += element(4 * quad + k % 8 / 2, i / 2 + k / 8 * 2, k) * element(4 * column + k % 8 / 2, 4 + k / 8, k);
  }
}
