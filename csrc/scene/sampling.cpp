#include "scene/sampling.h"

#include <algorithm>
#include <utility>

#include "scene/profiles.h"
#include "scene/vectors.h"

namespace hostlight::scene {
namespace {

using namespace sersic;

enum Variable { kByMajor, kByMinor, kByLine4, kByLine5, kByLine6, kByPower };

// GALFIT integrates a pixel accurately within an elliptical radius r of 3 pixels, takes n^2 samples
// with n = 20 / r out to 10, and one central sample beyond. The error of n^2 samples is 1 / n^2 of
// that of one, so a pixel here is a weighted mean of its integral and its central sample.
constexpr float kIntegratedRadius = 10, kRampHalfWidth = 0.25f;
// The number of subdivisions on each side of the centre, at 1.5 / 3^i pixels.
constexpr int kCoreBreakCount = 3, kCuspBreakCount = 9;

// Return the weight of the central sample. Unlike GALFIT's, it is continuous in `radius`.
INLINE float compute_sample_weight(float radius) {
  const float ramp = 0.5f + (radius - kIntegratedRadius) / (2 * kRampHalfWidth);
  return select_min(select_max((radius * radius - 4) / 330, 0.0f), 0.25f) +
         0.75f * select_min(select_max(ramp, 0.0f), 1.0f);
}

INLINE float compute_sign(float x) { return x > 0 ? 1.0f : x < 0 ? -1.0f : 0.0f; }

// The nodes along one axis, in grid pixels from the profile's centre. Both lists are padded.
struct AxisQuadrature {
  std::vector<float> centres;  // Of all pixels.
  // Three-point Gauss rules for the pixels [first, last), which are subdivided near the centre.
  // Pixel `first + i` has the nodes from `starts[i]` to `starts[i + 1]`.
  std::vector<float> nodes, weights;
  std::vector<int> starts{0};
  int64_t first = 0, last = 0;

  AxisQuadrature(const SampledProfile& profile, int axis, float extent) {
    const int break_count = profile.kind == kSersic ? kCuspBreakCount : kCoreBreakCount;
    std::vector<double> breaks{0};
    for (double cut = 1.5; static_cast<int>(breaks.size()) <= 2 * break_count; cut /= 3)
      breaks.insert(breaks.end(), {cut, -cut});
    std::sort(breaks.begin(), breaks.end());
    for (int pixel = -profile.half_size; pixel <= profile.half_size; ++pixel) {
      const double centre = pixel - double{profile.values[axis]} * profile.oversampling;
      centres.push_back(centre);
      if (centre < -extent) first = last = centres.size();
      if (std::abs(centre) > extent) continue;
      double low = centre - 0.5;
      for (const double cut : breaks) {
        if (cut > low + 1e-6 && cut < centre + 0.5 - 1e-6)
          add_interval(std::exchange(low, cut), cut);
      }
      add_interval(low, centre + 0.5);
      starts.push_back(nodes.size());
      ++last;
    }
    for (std::vector<float>* list : {&centres, &nodes})
      list->resize(round_to_multiple(list->size(), kLaneCount), 1.0f);
  }

 private:
  void add_interval(double low, double high) {
    for (const int side : {-1, 0, 1}) {
      nodes.push_back((low + high) / 2 + side * std::sqrt(0.15) * (high - low));
      weights.push_back((high - low) * (side ? 5 : 8) / 18);
    }
  }
};

// Integrate `function(|major|, |minor| / axis_ratio)`, which returns a Dual, over every pixel.
// `ratio_exponent` is -1 if the function has the factor 1 / axis_ratio, and otherwise 0.
template <class Function>
void integrate_profile(Simd simd, const SampledProfile& profile, float axis_ratio,
                       float ratio_exponent, const Function& function, float* images) {
  constexpr float kRadians = kPi / 180;
  const float cosine = std::cos(kRadians * profile.values[kAngle]),
              sine = std::sin(kRadians * profile.values[kAngle]), inverse_ratio = 1 / axis_ratio;
  const float has_ratio = profile.kind != kEdgeOnDisc, width = 1.0f / profile.oversampling;
  const float max_radius = kIntegratedRadius + kRampHalfWidth;
  // GALFIT integrates an edge-on disc along its whole length.
  const float major_scale = has_ratio, minor_scale = has_ratio ? inverse_ratio : 1.5f;
  const auto compute_extent = [&](float along_major, float along_minor) {
    return has_ratio ? max_radius * std::hypot(along_major, axis_ratio * along_minor) : INFINITY;
  };
  const AxisQuadrature columns(profile, kX, compute_extent(sine, cosine)),
      rows(profile, kY, compute_extent(cosine, sine));
  const int64_t side = 2 * profile.half_size + 1,
                stride = std::max(columns.centres.size(), columns.nodes.size());
  std::vector<float> row_sums(kSampledParameterCount * stride), integral_weights(side);

  const auto add_samples = [=](const float* __restrict offsets, int64_t count, float y,
                               float weight, float* __restrict sums) INLINE_LAMBDA {
    const Function evaluate = function;
    NO_ALIASING
    for (int64_t i = 0; i < count; ++i) {
      const float major = width * (cosine * y - sine * offsets[i]);
      const float minor = width * inverse_ratio * (sine * y + cosine * offsets[i]);
      const auto sample = width * width * weight *
                          evaluate(make_variable<kByMajor>(std::abs(major)),
                                   make_variable<kByMinor>(std::abs(minor)));
      // The gradient is zero on the axes, where a profile may have a ridge.
      const float by_major = compute_sign(major) * sample.partials[kByMajor],
                  by_minor = compute_sign(minor) * inverse_ratio * sample.partials[kByMinor];
      sums[kFlux * stride + i] += sample.value;
      sums[kX * stride + i] += sine * by_major - cosine * by_minor;
      sums[kY * stride + i] -= cosine * by_major + sine * by_minor;
      sums[kRadius * stride + i] += sample.partials[kByLine4];
      sums[kSersicIndex * stride + i] += sample.partials[kByLine5];
      sums[kAxisRatio * stride + i] +=
          ratio_exponent * inverse_ratio * sample.value - has_ratio * by_minor * minor;
      sums[kAngle * stride + i] += kRadians * (by_minor * major - by_major * minor * axis_ratio);
      sums[kLine6 * stride + i] += sample.partials[kByLine6];
      sums[kBoxiness * stride + i] += sample.partials[kByPower];
    }
  };

  // Set `integral_weights` for one row, and return the range of columns where they are positive.
  const auto find_integrated_columns = [&](int64_t row) INLINE_LAMBDA {
    int64_t begin = columns.last, end = columns.first;
    for (int64_t column = columns.first; column < columns.last; ++column) {
      const float x = columns.centres[column], y = rows.centres[row];
      const float major = (cosine * y - sine * x) * major_scale,
                  minor = (sine * y + cosine * x) * minor_scale;
      integral_weights[column] =
          1 - compute_sample_weight(std::sqrt(major * major + minor * minor));
      if (integral_weights[column] > 0) begin = select_min(begin, column), end = column + 1;
    }
    return std::pair(begin, end);
  };

  // Blend the integrals in `row_sums` into the central samples of one row.
  const auto blend_integrals = [&](int64_t row, int64_t begin, int64_t end) INLINE_LAMBDA {
    for (int64_t column = begin; column < end; ++column) {
      const float weight = integral_weights[column];
      const int* range = &columns.starts[column - columns.first];
      for (int parameter = 0; parameter < kSampledParameterCount; ++parameter) {
        if (!profile.is_needed[parameter]) continue;
        const float *sums = &row_sums[parameter * stride], *weights = columns.weights.data();
        float integral = 0;
        for (int i = range[0]; i < range[1]; i += 3) {
          integral += weights[i] * (sums[i] + sums[i + 2]) + weights[i + 1] * sums[i + 1];
        }
        float& pixel = images[(parameter * side + row) * side + column];
        pixel = weight * integral + (1 - weight) * pixel;
      }
    }
  };

  run_with_simd(simd, [&]() INLINE_LAMBDA {
    for (int64_t row = 0; row < side; ++row) {
      std::fill(row_sums.begin(), row_sums.end(), 0.0f);
      add_samples(columns.centres.data(), columns.centres.size(), rows.centres[row], 1,
                  row_sums.data());
      for (int parameter = 0; parameter < kSampledParameterCount; ++parameter) {
        if (profile.is_needed[parameter])
          std::copy_n(&row_sums[parameter * stride], side,
                      images + (parameter * side + row) * side);
      }
      if (row < rows.first || row >= rows.last) continue;
      const auto [begin, end] = find_integrated_columns(row);
      if (begin >= end) continue;
      const int64_t first_node = columns.starts[begin - columns.first] / kLaneCount * kLaneCount,
                    last_node = round_to_multiple(columns.starts[end - columns.first], kLaneCount);
      std::fill(row_sums.begin(), row_sums.end(), 0.0f);
      for (int i = rows.starts[row - rows.first]; i < rows.starts[row - rows.first + 1]; ++i) {
        add_samples(&columns.nodes[first_node], last_node - first_node, rows.nodes[i],
                    rows.weights[i], &row_sums[first_node]);
      }
      blend_integrals(row, begin, end);
    }
  });
}

// Integrate a function of ln(radius), whose isophotes are generalised ellipses.
template <class Radial>
void integrate_radial(Simd simd, const SampledProfile& profile, bool has_unit_flux,
                      const Radial& radial, float* images) {
  const float axis_ratio = profile.values[kAxisRatio], ratio_exponent = has_unit_flux ? -1 : 0;
  const auto power = make_variable<kByPower>(profile.values[kBoxiness] + 2);
  const auto area = axis_ratio * apply_function(compute_superellipse_area, power);
  const auto scale = select_dual(has_unit_flux, Constant{1} / area, Constant{1});
  if (power.value == 2 && !profile.is_needed[kBoxiness]) {
    const auto evaluate = [=](const auto& major, const auto& minor) INLINE_LAMBDA {
      const auto squared_radius = major * major + minor * minor + Constant{1e-20f};
      return scale.value * radial(0.5f * compute_log(squared_radius));
    };
    return integrate_profile(simd, profile, axis_ratio, ratio_exponent, evaluate, images);
  }
  const auto evaluate = [=, inverse = Constant{1} / power](const auto& major,
                                                           const auto& minor) INLINE_LAMBDA {
    const bool is_major = major.value > minor.value;
    const auto larger = select_dual(is_major, major, minor) + Constant{1e-10f};
    const auto term = compute_clipped_power(select_dual(is_major, minor, major) / larger, power);
    return scale * radial(compute_log(larger) + compute_log1p(term) * inverse);
  };
  integrate_profile(simd, profile, axis_ratio, ratio_exponent, evaluate, images);
}

}  // namespace

void sample_profile(Simd simd, const SampledProfile& profile, float* images) {
  if (!std::all_of(profile.values, std::end(profile.values),
                   [](float value) { return std::isfinite(value); })) {
    const int64_t side = 2 * profile.half_size + 1;
    std::fill_n(images, kSampledParameterCount * side * side, NAN);
    return;
  }
  const auto line_4 = make_variable<kByLine4>(profile.values[kRadius]);
  const auto line_5 = make_variable<kByLine5>(profile.values[kSersicIndex]);
  const auto line_6 = make_variable<kByLine6>(profile.values[kLine6]);
  switch (profile.kind) {
    case kSersic:
      return integrate_radial(simd, profile, true, make_sersic(line_4, line_5), images);
    case kMoffat:
      return integrate_radial(simd, profile, true, make_moffat(line_4, line_5), images);
    case kKing:
      return integrate_radial(simd, profile, false, make_king(line_4, line_5, line_6), images);
    case kFerrer:
      return integrate_radial(simd, profile, false, make_ferrer(line_4, line_5, line_6), images);
    default:
      return integrate_profile(simd, profile, 1, 0, make_edge_on_disc(line_4, line_5), images);
  }
}

}  // namespace hostlight::scene
