// Register-blocked matrix products, which take most of the time of a linearisation.
#include "core/cpu.h"
#include "scene/vectors.h"

namespace hostlight::scene {
namespace {

// Blocking of the Gram matrix: planes per group, and pixels per block. A block stays in the L1
// cache, and limits single-precision accumulation.
constexpr int kGroupSize = 3;
constexpr int64_t kBlockPixelCount = 384;

// Compute `VectorCount` vectors of columns of `left * right`, in tiles of `RowCount` rows.
template <int RowCount, int VectorCount>
INLINE void multiply_columns(Matrix<const float> left, Matrix<const float> right,
                             Matrix<float> product, int64_t row_count, int64_t depth) {
  for (; row_count >= RowCount; row_count -= RowCount) {
    FloatVector sums[RowCount][VectorCount];
    UNROLL
    for (int row = 0; row < RowCount; ++row) {
      UNROLL
      for (int i = 0; i < VectorCount; ++i) sums[row][i] = FloatVector{};
    }
    for (int64_t k = 0; k < depth; ++k) {
      FloatVector factors[VectorCount];
      UNROLL
      for (int i = 0; i < VectorCount; ++i)
        factors[i] = load_vector(right.data + k * right.stride + i * kLaneCount);
      UNROLL
      for (int row = 0; row < RowCount; ++row) {
        UNROLL
        for (int i = 0; i < VectorCount; ++i)
          sums[row][i] += left.data[row * left.stride + k] * factors[i];
      }
    }
    UNROLL
    for (int row = 0; row < RowCount; ++row) {
      UNROLL
      for (int i = 0; i < VectorCount; ++i)
        store_vector(product.data + row * product.stride + i * kLaneCount, sums[row][i]);
    }
    left.data += RowCount * left.stride;
    product.data += RowCount * product.stride;
  }
  if constexpr (RowCount > 1) {
    if (row_count > 0)
      multiply_columns<RowCount - 1, VectorCount>(left, right, product, row_count, depth);
  }
}

// Add the pairwise dot products of two groups of planes, over [begin, end), to `totals`.
INLINE void add_products(const float* const* left, const float* const* right, int64_t begin,
                         int64_t end, double* totals) {
  FloatVector sums[kGroupSize * kGroupSize];
  UNROLL
  for (FloatVector& sum : sums) sum = FloatVector{};
  for (int64_t offset = begin; offset < end; offset += kLaneCount) {
    UNROLL
    for (int i = 0; i < kGroupSize * kGroupSize; ++i) {
      sums[i] +=
          load_vector(left[i / kGroupSize] + offset) * load_vector(right[i % kGroupSize] + offset);
    }
  }
  UNROLL
  for (int i = 0; i < kGroupSize * kGroupSize; ++i) {
    const FloatVector pairs = sums[i] + SHUFFLE_LANES(sums[i], sums[i], 4, 5, 6, 7, 0, 1, 2, 3);
    const FloatVector halves = pairs + SHUFFLE_LANES(pairs, pairs, 2, 3, 0, 1, 6, 7, 4, 5);
    totals[i] += halves[0] + halves[1];
  }
}

}  // namespace

void multiply_matrices(Simd simd, Matrix<const float> left, Matrix<const float> right,
                       Matrix<float> product, int64_t row_count, int64_t depth,
                       int64_t column_count) {
  run_with_simd(simd, [&]() INLINE_LAMBDA {
    // Tiles have at most 12 vectors, which leaves AVX2 four registers for the operands.
    for (int64_t remaining = column_count / kLaneCount; remaining > 0;) {
      const int vector_count = remaining == 4 ? 2 : select_min<int64_t>(remaining, 3);
      if (vector_count == 3) multiply_columns<4, 3>(left, right, product, row_count, depth);
      if (vector_count == 2) multiply_columns<6, 2>(left, right, product, row_count, depth);
      if (vector_count == 1) multiply_columns<4, 1>(left, right, product, row_count, depth);
      right.data += vector_count * kLaneCount;
      product.data += vector_count * kLaneCount;
      remaining -= vector_count;
    }
  });
}

void compute_gram_matrix(Simd simd, const float* planes, int64_t plane_count, int64_t plane_size,
                         double* gram) {
  constexpr int kTileSize = kGroupSize * kGroupSize;
  const int64_t group_count = round_to_multiple(plane_count, kGroupSize) / kGroupSize;
  std::vector<const float*> starts(group_count * kGroupSize, planes);
  for (int64_t i = 0; i < plane_count; ++i) starts[i] += i * plane_size;
  std::vector<double> totals(group_count * group_count * kTileSize);
  run_with_simd(simd, [&]() INLINE_LAMBDA {
    for (int64_t begin = 0; begin < plane_size; begin += kBlockPixelCount) {
      const int64_t end = select_min(begin + kBlockPixelCount, plane_size);
      for (int64_t row = 0; row < group_count; ++row) {
        for (int64_t column = 0; column <= row; ++column) {
          add_products(&starts[row * kGroupSize], &starts[column * kGroupSize], begin, end,
                       &totals[(row * group_count + column) * kTileSize]);
        }
      }
    }
  });
  for (int64_t i = 0; i < plane_count; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      const double* tile = &totals[(i / kGroupSize * group_count + j / kGroupSize) * kTileSize];
      gram[i * plane_count + j] = tile[i % kGroupSize * kGroupSize + j % kGroupSize];
      gram[j * plane_count + i] = gram[i * plane_count + j];
    }
  }
}

}  // namespace hostlight::scene
