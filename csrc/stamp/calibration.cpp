// The sky's slopes, and the conversion of a cutout to noise units.
#include <array>
#include <cmath>
#include <limits>

#include "core/cpu.h"
#include "stamp/stamp.h"

namespace hostlight::stamp {
namespace {

constexpr int kBlockSamples = 10;  // the pixels sampled along each side of a block
constexpr int kVarianceSamples = 256;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <class T>
double select_median(T* values, int64_t count) {
  if (count == 0) return kNan;
  std::nth_element(values, values + count / 2, values + count);
  return values[count / 2];
}

double compute_block_median(View<float, 2> pixels, int block_row, int block_column) {
  const auto get_index = [](int block, int sample, int64_t side) {
    return (block * kBlockSamples + sample) * (side - 1) / (3 * kBlockSamples - 1);
  };
  int64_t columns[kBlockSamples], count = 0;
  for (int i = 0; i < kBlockSamples; ++i) columns[i] = get_index(block_column, i, pixels.shape[1]);
  float values[kBlockSamples * kBlockSamples];
  for (int i = 0; i < kBlockSamples; ++i) {
    const float* row = pixels.get_row(get_index(block_row, i, pixels.shape[0]));
    for (const int64_t column : columns) {
      if (!std::isnan(row[column])) values[count++] = row[column];
    }
  }
  return select_median(values, count);
}

// Return the x and y slopes per pixel, from the medians of the outer eight of 3 x 3 blocks. A slope
// is zero unless most pairs of blocks agree on its sign, which a source's halo does not cause.
std::array<double, 2> estimate_slopes(View<float, 2> pixels) {
  double medians[3][3] = {};
  for (int block = 0; block < 9; ++block) {
    if (block != 4)
      medians[block / 3][block % 3] = compute_block_median(pixels, block / 3, block % 3);
  }
  std::array<double, 2> slopes = {};
  for (int axis = 0; axis < 2; ++axis) {
    const auto level = [&](int across, int along) {
      return axis == 0 ? medians[across][along] : medians[along][across];
    };
    double steps[] = {level(0, 1) - level(0, 0), level(0, 2) - level(0, 1),
                      level(2, 1) - level(2, 0), level(2, 2) - level(2, 1),
                      (level(1, 2) - level(1, 0)) / 2};
    double* end = std::remove_if(steps, steps + 5, [](double step) { return std::isnan(step); });
    if (end - steps < 4) continue;
    std::stable_sort(steps, end);
    const double spacing = (pixels.shape[1 - axis] - 1.0) * kBlockSamples / (3 * kBlockSamples - 1);
    if (steps[1] * steps[3] > 0) slopes[axis] = (steps[1] > 0 ? steps[1] : steps[3]) / spacing;
  }
  return slopes;
}

double estimate_median_variance(const FlattenJob& job, int64_t valid_count) {
  const int64_t stride = valid_count / kVarianceSamples + 1;
  double values[kVarianceSamples];
  int64_t count = 0, skipped = 0;
  for (int64_t i = 0, size = job.pixels.count_elements(); i < size; ++i) {
    if (std::isnan(job.pixels.data[i]) || skipped-- > 0) continue;
    values[count++] = job.variance.data[i], skipped = stride - 1;
  }
  return select_median(values, count);
}

void flatten_pixels(const FlattenJob& job) {
  const int64_t height = job.image.shape[0], width = job.image.shape[1];
  std::vector<int> column_counts(width);
  int64_t valid_count = 0, row_count = 0;
  for (int64_t row = 0; row < height; ++row) {
    float* pixels = job.pixels.get_row(row);
    std::copy_n(job.image.get_row(row), width, pixels);
    if (job.variance.data) {
      const double* variance = job.variance.get_row(row);
      SIMD_LOOP
      for (int64_t i = 0; i < width; ++i) {
        pixels[i] = ((variance[i] > 0) & (variance[i] < HUGE_VAL)) ? pixels[i] : kNan;
      }
    }
    int count = 0, *counts = column_counts.data();
#pragma omp simd reduction(+ : count)
    for (int64_t i = 0; i < width; ++i) {
      const bool is_valid = std::fabs(pixels[i]) < HUGE_VALF;
      pixels[i] = is_valid ? pixels[i] : kNan;
      count += is_valid, counts[i] += is_valid;
    }
    valid_count += count, row_count += count > 0;
  }
  const int64_t column_count = width - std::count(column_counts.begin(), column_counts.end(), 0);
  std::array<double, 2> slopes = {};
  if (job.subtracts_slopes && valid_count) slopes = estimate_slopes(job.pixels);
  for (int64_t row = 0; row < height && (slopes[0] != 0 || slopes[1] != 0); ++row) {
    float* pixels = job.pixels.get_row(row);
    const double offset = slopes[1] * (row - height / 2) - slopes[0] * (width / 2);
    for (int i = 0; i < width; ++i) pixels[i] -= offset + slopes[0] * i;
  }
  double* statistics = job.statistics.data;
  statistics[0] = valid_count, statistics[1] = std::min(row_count, column_count);
  statistics[2] = slopes[0], statistics[3] = slopes[1];
  statistics[4] = job.variance.data ? estimate_median_variance(job, valid_count) : 0;
}

void normalise_pixels(const NormaliseJob& job) {
  const int64_t size = job.pixels.count_elements();
  const double sky = job.sky, scale = 1 / job.noise, *variance = job.variance.data;
  float *pixels = job.pixels.data, *weight = job.weight.data, max_value = 0;
  std::fill_n(weight, size, 1.0f);
  if (variance) {
    SIMD_LOOP
    for (int64_t i = 0; i < size; ++i) {
      const float relative_variance = variance[i] * scale * scale;
      weight[i] = 1 / std::sqrt(relative_variance > 1e-12f ? relative_variance : 1e-12f);
    }
  }
#pragma omp simd reduction(max : max_value)
  for (int64_t i = 0; i < size; ++i) {
    const bool is_valid = pixels[i] == pixels[i];
    const float value = is_valid ? static_cast<float>((pixels[i] - sky) * scale) : 0.0f;
    pixels[i] = value, weight[i] = is_valid ? weight[i] : 0.0f;
    max_value = std::fabs(value) > max_value ? std::fabs(value) : max_value;
  }
  *job.max_value = max_value;
}

}  // namespace

void run_job(Cpu cpu, const FlattenJob& job) {
  parallel_for(cpu, 1, 1, [&](int64_t, int64_t) { flatten_pixels(job); });
}

void run_job(Cpu cpu, const NormaliseJob& job) {
  parallel_for(cpu, 1, 1, [&](int64_t, int64_t) { normalise_pixels(job); });
}

}  // namespace hostlight::stamp
