// Fourier transforms between the frequency nodes and pixels, by matrix products.
//
// With A = S(kx, ky) and B = S(kx, -ky), the image is twice the sum over positive nodes of
//   cos y cos x Re(A + B) - cos y sin x Im(A + B) - sin y cos x Im(A - B) - sin y sin x Re(A - B).
// Each term is even or odd along each axis, so only a quarter of its pixels are computed. At the
// size of a cutout this is as fast as an FFT, and the nodes need not be evenly spaced.
#pragma once

#include "scene/vectors.h"

namespace hostlight::scene {

// A plane stores an image as four quadrants, each indexed by |y| and |x|: (+y, +x), (+y, -x),
// (-y, +x), (-y, -x). Rows are padded to whole vectors, and the axes are in several quadrants.
struct PlaneLayout {
  int64_t row_count, column_count;

  explicit PlaneLayout(const SceneModel& model)
      : row_count(model.basis.shape[2]), column_count(round_to_multiple(row_count, kLaneCount)) {}

  int64_t get_quadrant_size() const { return row_count * column_count; }
  int64_t get_plane_size() const { return 4 * get_quadrant_size(); }

  // Call `visit(offset in the plane, x, y)` once for each pixel. x and y are from the centre.
  template <class Visit>
  INLINE void visit_pixels(const Visit& visit) const {
    for (int y = 1 - row_count; y < row_count; ++y) {
      const int64_t start = (y < 0) * 2 * get_quadrant_size() + std::abs(y) * column_count;
      const int end = row_count;
      NO_ALIASING
      for (int x = 0; x < end; ++x) visit(start + x, x, y);
      NO_ALIASING
      for (int x = 1; x < end; ++x) visit(start + get_quadrant_size() + x, -x, y);
    }
  }
};

class ImageSynthesiser {
 public:
  explicit ImageSynthesiser(const SceneModel& model)
      : layout_(model), node_count_(model.basis.shape[1]) {
    const auto [row_count, column_count] = layout_;
    float *basis_y = basis_y_.reserve_floats(2 * row_count * node_count_),
          *basis_x = basis_x_.reserve_floats(2 * node_count_ * column_count);
    std::fill_n(basis_x, 2 * node_count_ * column_count, 0.0f);
    for (int parity = 0; parity < 2; ++parity) {
      for (int64_t k = 0; k < node_count_; ++k) {
        for (int64_t pixel = 0; pixel < row_count; ++pixel) {
          const float basis_value = model.basis.get_row(parity)[k * row_count + pixel];
          basis_y[(parity * row_count + pixel) * node_count_ + k] = 2 * basis_value;
          basis_x[(parity * node_count_ + k) * column_count + pixel] = basis_value;
        }
      }
    }
  }

  // Store `scale * weight` times the image of `coefficients` in `plane` or, if `is_added`, add it.
  INLINE void synthesise_plane(Simd simd, const float* coefficients, float scale,
                               const float* weight, bool is_added, FloatBuffer& scratch,
                               float* plane) const {
    const auto [row_count, column_count] = layout_;
    const int64_t width = 2 * node_count_, size = layout_.get_quadrant_size();
    float *terms = scratch.reserve_floats(4 * size + 2 * row_count * width),
          *rows = terms + 4 * size;
    for (int parity = 0; parity < 2; ++parity) {
      multiply_matrices(simd, {basis_y_.get_data() + parity * row_count * node_count_, node_count_},
                        {coefficients + parity * node_count_ * width, width},
                        {rows + parity * row_count * width, width}, row_count, node_count_, width);
    }
    for (int parity = 0; parity < 2; ++parity) {
      multiply_matrices(simd, {rows + parity * node_count_, width},
                        {basis_x_.get_data() + parity * node_count_ * column_count, column_count},
                        {terms + parity * 2 * size, column_count}, 2 * row_count, node_count_,
                        column_count);
    }
    for (int64_t offset = 0; offset < size; offset += kLaneCount) {
      const float* term = terms + offset;
      const FloatVector even = load_vector(term), odd_y = load_vector(term + size),
                        odd_x = load_vector(term + 2 * size), odd_xy = load_vector(term + 3 * size);
      const FloatVector top = even + odd_y, top_odd = odd_x + odd_xy, bottom = even - odd_y,
                        bottom_odd = odd_x - odd_xy;
      const FloatVector quadrants[] = {top + top_odd, top - top_odd, bottom + bottom_odd,
                                       bottom - bottom_odd};
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const FloatVector pixels = scale * load_vector(weight + i * size + offset) * quadrants[i];
        float* target = plane + i * size + offset;
        store_vector(target, is_added ? load_vector(target) + pixels : pixels);
      }
    }
  }

 private:
  PlaneLayout layout_;
  int64_t node_count_;
  FloatBuffer basis_y_, basis_x_;
};

// Computes the cosine and sine transforms of an image on the grid of the sampled components.
class ImageAnalyser {
 public:
  explicit ImageAnalyser(const SceneModel& model)
      : side_(model.count_sampled() ? 2 * model.conventions.grid_half_size + 1 : 0),
        width_(2 * model.nodes.shape[1]) {
    if (side_ <= 0) return;
    float *basis_y = basis_y_.reserve_floats(side_ * width_),
          *basis_x = basis_x_.reserve_floats(side_ * width_);
    for (int64_t pixel = 0; pixel < side_; ++pixel) {
      const float offset = static_cast<float>(pixel - side_ / 2) / model.conventions.oversampling;
      float* row = basis_x + pixel * width_;
      NO_ALIASING
      for (int64_t k = 0; k < width_ / 2; ++k) {
        const sersic::Complex phase = sersic::compute_shift_phase(model.nodes.data[k], offset);
        row[k] = phase.re;
        row[width_ / 2 + k] = -phase.im;
      }
      for (int64_t k = 0; k < width_; ++k) basis_y[k * side_ + pixel] = row[k];
    }
  }

  INLINE void analyse_image(Simd simd, const float* image, FloatBuffer& scratch,
                            float* transform) const {
    float* rows = scratch.reserve_floats(side_ * width_);
    multiply_matrices(simd, {image, side_}, {basis_x_.get_data(), width_}, {rows, width_}, side_,
                      side_, width_);
    multiply_matrices(simd, {basis_y_.get_data(), side_}, {rows, width_}, {transform, width_},
                      width_, side_, width_);
  }

 private:
  int64_t side_, width_;
  FloatBuffer basis_y_, basis_x_;
};

}  // namespace hostlight::scene
