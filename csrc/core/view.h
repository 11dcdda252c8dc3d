// The kernels' interface to torch: tensor views and execution contexts.
#pragma once

#include <cstdint>

// INLINE marks a function that must be inlined into a CPU loop to use the loop's instruction set.
// HOST_DEVICE also compiles it for the GPU. SIMD_LOOP marks a loop with independent iterations, and
// UNROLL a loop with a small constant trip count.
#define INLINE inline __attribute__((always_inline))
#if defined(__CUDACC__)
#define HOST_DEVICE __host__ __device__ __forceinline__
#define SIMD_LOOP
#else
#define HOST_DEVICE INLINE
#define SIMD_LOOP _Pragma("omp simd")
#endif
// NO_ALIASING lets the compiler vectorise a loop without run-time checks that its arrays overlap.
#if defined(__clang__)
#define NO_ALIASING _Pragma("clang loop vectorize(assume_safety)")
#else
#define NO_ALIASING _Pragma("GCC ivdep")
#endif
#if defined(__CUDA_ARCH__)
#define UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace hostlight {

// A contiguous tensor of rank N. `Call::make_view` validates the tensor and constructs the view.
template <class T, int N>
struct View {
  T* data;
  int64_t shape[N];

  // The number of elements in one slice along the first axis.
  HOST_DEVICE int64_t get_row_size() const {
    int64_t size = 1;
    for (int axis = 1; axis < N; ++axis) size *= shape[axis];
    return size;
  }
  HOST_DEVICE int64_t count_elements() const { return shape[0] * get_row_size(); }
  HOST_DEVICE T* get_row(int64_t index) const { return data + index * get_row_size(); }
};

// A tensor of any dtype and layout, for a kernel that works in place. Strides are in elements.
struct StridedView {
  static constexpr int kMaxRank = 8;
  void* data;
  int element_bytes, rank;
  int64_t shape[kMaxRank], strides[kMaxRank];
};

enum class Simd { baseline, avx2, avx512 };

struct Cpu {
  int thread_count;
  Simd simd;
};

struct Cuda {
  void* stream;
};

}  // namespace hostlight
