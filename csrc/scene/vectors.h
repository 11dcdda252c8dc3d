// SIMD vectors, and the matrix products of the scene kernels.
#pragma once

#include <memory>

#include "core/cpu.h"
#include "scene/scene.h"

namespace hostlight::scene {

// Unlike an array, compilers reliably keep this vector type in registers.
typedef float FloatVector
    __attribute__((vector_size(kLaneCount * sizeof(float)), aligned(4), may_alias));

#if defined(__clang__)
#define SHUFFLE_LANES(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int LaneIndices __attribute__((vector_size(kLaneCount * sizeof(int))));
#define SHUFFLE_LANES(a, b, ...) __builtin_shuffle(a, b, LaneIndices{__VA_ARGS__})
#endif

// No reference to memory is returned: Clang would assume the vector's natural alignment for it.
INLINE FloatVector load_vector(const float* address) {
  return *reinterpret_cast<const FloatVector*>(address);
}

INLINE void store_vector(float* address, const FloatVector& value) {
  *reinterpret_cast<FloatVector*>(address) = value;
}

INLINE int64_t round_to_multiple(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// Call `body`, compiled for the instruction set `simd`, on the calling thread.
template <class Body>
void run_with_simd(Simd simd, const Body& body) {
  detail::dispatch_simd(
      simd, [&](int64_t, int64_t) INLINE_LAMBDA { body(); }, 0, 0);
}

// Uninitialised, cache-line-aligned floats. Growing the buffer discards its contents.
class FloatBuffer {
 public:
  float* reserve_floats(int64_t count) {
    if (count > capacity_) {
      lines_.reset(new CacheLine[count * sizeof(float) / sizeof(CacheLine) + 1]);
      capacity_ = count;
    }
    return get_data();
  }
  float* get_data() const { return reinterpret_cast<float*>(lines_.get()); }

 private:
  struct alignas(64) CacheLine {
    float values[16];
  };
  std::unique_ptr<CacheLine[]> lines_;
  int64_t capacity_ = 0;
};

// A matrix whose rows are `stride` floats apart.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;
};

// product (row_count, column_count) = left (row_count, depth) * right (depth, column_count).
// `column_count` must be a multiple of kLaneCount.
void multiply_matrices(Simd simd, Matrix<const float> left, Matrix<const float> right,
                       Matrix<float> product, int64_t row_count, int64_t depth,
                       int64_t column_count);

// Compute the dot products of all pairs of `plane_count` planes, of `plane_size` floats each.
void compute_gram_matrix(Simd simd, const float* planes, int64_t plane_count, int64_t plane_size,
                         double* gram);

}  // namespace hostlight::scene
