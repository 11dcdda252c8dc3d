// Spectra on the grid of frequency nodes: shifts, convolution and the Sérsic transform.
//
// A spectrum stores A = S(kx, ky) and B = S(kx, -ky) at the positive nodes. Each cell has
// kLaneCount consecutive kx, and the cells are in row-major order.
#pragma once

#include "scene/vectors.h"

namespace hostlight::scene {

using namespace sersic;

struct ComplexVector {
  FloatVector re, im;
};

INLINE ComplexVector operator*(const ComplexVector& a, const ComplexVector& b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

struct ComplexCell {
  ComplexVector a, b;
};

struct RealCell {
  FloatVector a, b;
};

// Return the cell at (`row`, `column`) of a (2 nodes, 2 nodes) array of cosine and sine transforms,
// the layout of `Optics.transfer`.
INLINE ComplexCell unfold_cell(const float* transform, int64_t node_count, int64_t row,
                               int64_t column) {
  const float *even = transform + row * 2 * node_count + column,
              *odd = even + 2 * node_count * node_count;
  const FloatVector cos_cos = load_vector(even), cos_sin = load_vector(even + node_count),
                    sin_cos = load_vector(odd), sin_sin = load_vector(odd + node_count);
  return {{cos_cos - sin_sin, -cos_sin - sin_cos}, {cos_cos + sin_sin, sin_cos - cos_sin}};
}

// The transform of a shift along one axis, and its derivative by the offset. Each is `node_count`
// real parts, then as many imaginary parts.
class AxisShift {
 public:
  const float* get_transform(bool is_derivative) const {
    return values_.data() + is_derivative * values_.size() / 2;
  }

  // Shift to `offset` from `origin`, which is a whole number of PSF pixels.
  INLINE void compute_transform(const SceneModel& model, float offset, float origin) {
    values_.assign(4 * model.nodes.shape[1], 0.0f);
    if (!model.conventions.is_bicubic) return add_tap<true>(model, offset - origin, 1, 0);
    // Catmull-Rom interpolation between the PSF's pixels.
    const float oversampling = model.conventions.oversampling;
    const float position = offset * oversampling + (oversampling - 1) / 2;
    const float t = position - std::floor(position);
    const float weights[] = {t * (-0.5f + t * (1 - 0.5f * t)), 1 + t * t * (-2.5f + 1.5f * t),
                             t * (0.5f + t * (2 - 1.5f * t)), t * t * (-0.5f + 0.5f * t)};
    const float slopes[] = {-0.5f + t * (2 - 1.5f * t), t * (-5 + 4.5f * t),
                            0.5f + t * (4 - 4.5f * t), t * (-1 + 1.5f * t)};
    for (int tap = 0; tap < 4; ++tap) {
      add_tap<false>(model, offset - origin + (tap - 1 - t) / oversampling, weights[tap],
                     slopes[tap] * oversampling);
    }
  }

 private:
  // Add a delta function at `position`. The offset changes either its position or its weight.
  template <bool IsMoving>
  INLINE void add_tap(const SceneModel& model, float position, float weight, float slope) {
    const int64_t node_count = model.nodes.shape[1];
    const float* k = model.nodes.data;
    float* values = values_.data();
    NO_ALIASING
    for (int64_t i = 0; i < node_count; ++i) {
      const Complex phase = compute_shift_phase(k[i], position);
      values[i] += weight * phase.re;
      values[node_count + i] += weight * phase.im;
      values[2 * node_count + i] += IsMoving ? k[i] * phase.im : slope * phase.re;
      values[3 * node_count + i] += IsMoving ? -k[i] * phase.re : slope * phase.im;
    }
  }

  std::vector<float> values_;
};

// Compute `scale * shift_x * shift_y * get_cell(index, row, column)`, and store it in `spectrum`
// or, if `IsAdded`, add it.
template <bool IsAdded, class GetCell>
INLINE void shift_spectrum(const GetCell& get_cell, float scale, const float* shift_x,
                           const float* shift_y, int64_t node_count, ComplexCell* spectrum) {
  for (int64_t row = 0, index = 0; row < node_count; ++row) {
    const float y_re = scale * shift_y[row], y_im = scale * shift_y[node_count + row];
    for (int64_t column = 0; column < node_count; column += kLaneCount, ++index) {
      const FloatVector x_re = load_vector(shift_x + column),
                        x_im = load_vector(shift_x + node_count + column);
      const FloatVector re = x_re * y_re, im = x_im * y_re;
      ComplexCell cell = {{re - x_im * y_im, im + x_re * y_im},
                          {re + x_im * y_im, im - x_re * y_im}};
      const auto factor = get_cell(index, row, column);
      if constexpr (std::is_same_v<decltype(factor), const RealCell>) {
        cell = {{cell.a.re * factor.a, cell.a.im * factor.a},
                {cell.b.re * factor.b, cell.b.im * factor.b}};
      } else {
        cell = {cell.a * factor.a, cell.b * factor.b};
      }
      ComplexCell& sum = spectrum[index];
      sum.a.re = IsAdded ? sum.a.re + cell.a.re : cell.a.re;
      sum.a.im = IsAdded ? sum.a.im + cell.a.im : cell.a.im;
      sum.b.re = IsAdded ? sum.b.re + cell.b.re : cell.b.re;
      sum.b.im = IsAdded ? sum.b.im + cell.b.im : cell.b.im;
    }
  }
}

// Store the product of `spectrum` and a PSF's `transform`, both in the layout of `unfold_cell`, in
// `coefficients`: those of the cosines and sines in the image, over 2.
INLINE void convolve_spectrum(const ComplexCell* spectrum, const float* transform,
                              int64_t node_count, float* coefficients) {
  for (int64_t row = 0; row < node_count; ++row) {
    for (int64_t column = 0; column < node_count; column += kLaneCount, ++spectrum) {
      const ComplexCell psf = unfold_cell(transform, node_count, row, column);
      const ComplexVector a = spectrum->a * psf.a, b = spectrum->b * psf.b;
      float *even = coefficients + row * 2 * node_count + column,
            *odd = even + 2 * node_count * node_count;
      store_vector(even, a.re + b.re);
      store_vector(even + node_count, -a.im - b.im);
      store_vector(odd, b.im - a.im);
      store_vector(odd + node_count, b.re - a.re);
    }
  }
}

// The transform of a centred Sérsic profile of unit flux, summed over the aliases, and its
// derivatives by the shape.
class SersicSpectra {
 public:
  // Return the transform for kFlux, or a derivative that must be multiplied by `get_scale`.
  const RealCell* get_cells(int parameter) const {
    const int plane = parameter < kRadius ? 0 : parameter - kRadius + 1;
    return reinterpret_cast<const RealCell*>(cells_.get_data()) + plane * cell_count_;
  }

  static float get_scale(const float* component, int parameter) {
    const float axis_ratio = component[kAxisRatio];
    if (parameter == kRadius) return kColumnsPerLogK / component[kRadius];
    if (parameter == kAxisRatio) return kColumnsPerLogK / axis_ratio;
    if (parameter == kAngle) return kColumnsPerLogK * (axis_ratio - 1 / axis_ratio) * kTwoPi / 360;
    return 1;
  }

  INLINE void compute_spectra(const SceneModel& model, const float* component) {
    const int64_t node_count = model.nodes.shape[1], band_count = model.nodes.shape[0] / 2;
    cell_count_ = node_count * node_count / kLaneCount + 1;  // The padding avoids cache conflicts.
    float* cells = cells_.reserve_floats(kPlaneCount * cell_count_ * 2 * kLaneCount);
    float* indices = indices_.reserve_floats(band_count * band_count * 4 * node_count);
    const Spline spline(model.table.data, component[kSersicIndex]);
    float* radial_row = radial_row_.reserve_floats(2 * (kColumnCount + kLaneCount)) + kLaneCount;
#pragma omp simd
    for (int column = 0; column < kColumnCount; ++column) {
      radial_row[2 * column] = spline.interpolate_value(column);
      radial_row[2 * column + 1] = spline.interpolate_derivative(column);
    }
    const Ellipse ellipse(component);
    for (int64_t row = 0; row < node_count; ++row) {
      for (int is_mirrored = 0; is_mirrored < 2; ++is_mirrored) {
        compute_indices(model, ellipse, row, is_mirrored ? -1 : 1, indices);
        sum_aliases(model, radial_row, indices, row,
                    cells + row * 2 * node_count + is_mirrored * kLaneCount);
      }
    }
  }

 private:
  static constexpr int kPlaneCount = 5;

  // For each pair of bands and each node of one row, store in four consecutive arrays: the offset
  // in the radial row, the interpolation fraction, and k_minor^2 and k_minor k_major, over k^2.
  // A single loop would be limited by the latency of its long dependency chain.
  static INLINE void compute_indices(const SceneModel& model, const Ellipse ellipse, int64_t row,
                                     float sign, float* __restrict indices) {
    const int64_t node_count = model.nodes.shape[1], band_count = model.nodes.shape[0] / 2;
    const int64_t count = band_count * band_count * node_count;
    float* output = indices;
    for (int64_t band_y = 0; band_y < band_count; ++band_y) {
      const float ky = sign * model.nodes.data[2 * band_y * node_count + row];
      for (int64_t band_x = 0; band_x < band_count; ++band_x) {
        const float* kx = model.nodes.data + 2 * band_x * node_count;
        for (int64_t column = 0; column < node_count; column += kLaneCount, output += kLaneCount) {
          NO_ALIASING
#pragma GCC unroll 1
          for (int lane = 0; lane < kLaneCount; ++lane) {
            const ScaledFrequency k = ellipse.scale_frequency(kx[column + lane], ky);
            const float minor_ratio = k.minor / k.squared;
            output[lane] = k.squared;
            output[2 * count + lane] = minor_ratio * k.minor;
            output[3 * count + lane] = minor_ratio * k.major;
          }
        }
      }
    }
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) indices[i] = approximate_log(indices[i]);
    NO_ALIASING
    for (int64_t i = 0; i < count; ++i) {
      const TableIndex index = locate_frequency(indices[i]);
      indices[i] = bit_cast<float>(2 * index.column);
      indices[count + i] = index.fraction;
    }
  }

  INLINE void sum_aliases(const SceneModel& model, const float* radial_row, const float* indices,
                          int64_t row, float* cells) const {
    const int64_t node_count = model.nodes.shape[1], band_count = model.nodes.shape[0] / 2;
    const int64_t plane_stride = cell_count_ * 2 * kLaneCount;
    const int64_t count = band_count * band_count * node_count;
    const float* responses = model.nodes.data + node_count;
    for (int64_t column = 0; column < node_count; column += kLaneCount) {
      FloatVector profile = {}, by_radius = {}, by_index = {}, by_axis_ratio = {}, by_angle = {};
      const float* index = indices + column;
      for (int64_t band_y = 0; band_y < band_count; ++band_y) {
        for (int64_t band_x = 0; band_x < band_count; ++band_x, index += node_count) {
          FloatVector entries[4];
          gather_entries(radial_row, index, entries);
          const FloatVector response = load_vector(responses + 2 * band_x * node_count + column) *
                                       responses[2 * band_y * node_count + row];
          const FloatVector fraction = load_vector(index + count),
                            difference = entries[2] - entries[0], slope = difference * response;
          profile += (entries[0] + fraction * difference) * response;
          by_radius += slope;
          by_index += (entries[1] + fraction * (entries[3] - entries[1])) * response;
          by_axis_ratio += slope * load_vector(index + 2 * count);
          by_angle += slope * load_vector(index + 3 * count);
        }
      }
      float* cell = cells + 2 * column;
      store_vector(cell, profile);
      store_vector(cell + plane_stride, by_radius);
      store_vector(cell + 2 * plane_stride, by_index);
      store_vector(cell + 3 * plane_stride, by_axis_ratio);
      store_vector(cell + 4 * plane_stride, by_angle);
    }
  }

  // Set lane i of `entries[j]` to `table[offsets[i] + j]`. Loads and a transposition are faster
  // than gather instructions. They read up to 4 floats beyond each end of the table.
  static INLINE void gather_entries(const float* table, const float* offsets,
                                    FloatVector (&entries)[4]) {
    FloatVector rows[4];
    UNROLL
    for (int i = 0; i < 4; ++i) {
      rows[i] = SHUFFLE_LANES(load_vector(table + bit_cast<uint32_t>(offsets[i])),
                              load_vector(table - 4 + bit_cast<uint32_t>(offsets[i + 4])), 0, 1, 2,
                              3, 12, 13, 14, 15);
    }
    const FloatVector low_01 = SHUFFLE_LANES(rows[0], rows[1], 0, 8, 1, 9, 4, 12, 5, 13),
                      low_23 = SHUFFLE_LANES(rows[2], rows[3], 0, 8, 1, 9, 4, 12, 5, 13),
                      high_01 = SHUFFLE_LANES(rows[0], rows[1], 2, 10, 3, 11, 6, 14, 7, 15),
                      high_23 = SHUFFLE_LANES(rows[2], rows[3], 2, 10, 3, 11, 6, 14, 7, 15);
    entries[0] = SHUFFLE_LANES(low_01, low_23, 0, 1, 8, 9, 4, 5, 12, 13);
    entries[1] = SHUFFLE_LANES(low_01, low_23, 2, 3, 10, 11, 6, 7, 14, 15);
    entries[2] = SHUFFLE_LANES(high_01, high_23, 0, 1, 8, 9, 4, 5, 12, 13);
    entries[3] = SHUFFLE_LANES(high_01, high_23, 2, 3, 10, 11, 6, 7, 14, 15);
  }

  int64_t cell_count_ = 0;
  FloatBuffer cells_, indices_, radial_row_;
};

}  // namespace hostlight::scene
