/* A warp's work on matrices, built from the single instructions in prelude.h. A bfloat16 is held as its bits. */

/* Two neighbouring elements as one register of a tensor core. The pointer only tells the type. */
template <typename T> __device__ unsigned paired(T low, T high, const T*) {
  const T both[] = {low, high};
  unsigned word;
  memcpy(&word, both, sizeof word);
  return word;
}
template <typename T> __device__ unsigned paired(float low, float high, const T* type) {
  return rounded_pair(low, high, type);
}

/* A lane's part of 16x16 sums gains its part of one square, times a square in shared memory. `line` is the lane's line
   of that one, and runs along the terms. If the square is TRANSPOSED, it runs along the columns. */
#define MULTIPLY(name, TRANSPOSED)                                                                                    \
  template <typename A, typename T>                                                                                   \
  __device__ void name(float* s0, float* s1, float* s2, float* s3, float* s4, float* s5, float* s6, float* s7, A a0,  \
                       A a1, A a2, A a3, A a4, A a5, A a6, A a7, const T* line) {                                     \
    const unsigned own[] = {paired(a0, a1, line), paired(a2, a3, line), paired(a4, a5, line), paired(a6, a7, line)};  \
    unsigned shared[4];                                                                                               \
    load_matrices<TRANSPOSED>(shared, line);                                                                          \
    multiply_matrices(*s0, *s1, *s2, *s3, own, shared[0], shared[1], line);                                           \
    multiply_matrices(*s4, *s5, *s6, *s7, own, shared[2], shared[3], line);                                           \
  }
MULTIPLY(multiply, false)
MULTIPLY(multiply_transposed, true)

/* The whole warp must call each of these. */
template <typename T> __device__ T from_lane(T value, int lane) { return __shfl_sync(~0u, value, lane); }
template <typename T> __device__ int any_lane(T holds) { return __any_sync(~0u, holds); }
template <typename T> __device__ T max_lanes(T value, int count) {
  for (int step = 1; step < count; step *= 2) value = max(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

