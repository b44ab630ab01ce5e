
/* A thread's channels move as one vector. */
template <typename T, int N> struct __align__(N * sizeof(T)) Lanes { unsigned words[N * sizeof(T) / 4]; };

template <typename T, int N> __device__ void load_lanes(T (&to)[N], const T* from, bool wanted) {
  Lanes<T, N> lanes = {};
  if (wanted) lanes = *(const Lanes<T, N>*)from;
  memcpy(to, &lanes, sizeof lanes);
}

template <typename T, int N> __device__ void store_lanes(T* to, const T (&from)[N]) {
  Lanes<T, N> lanes;
  memcpy(&lanes, from, sizeof lanes);
  *(Lanes<T, N>*)to = lanes;
}

template <typename T> __device__ void put(T* to, T value) { *to = value; }

/* Each of `count` neighbouring threads gets the sum of all their values. The whole warp must call this. */
template <typename T> __device__ T sum_lanes(T value, int count) {
  for (int step = 1; step < count; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

