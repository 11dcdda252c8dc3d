// The weighted image of a scene, and its derivatives by the free parameters.
#pragma once

#include <algorithm>
#include <utility>

#include "scene/sampling.h"
#include "scene/spectra.h"
#include "scene/synthesis.h"

namespace hostlight::scene {

// The scratch memory of one thread.
struct Workspace {
  FloatBuffer planes, spectra, psf, coefficients, transform, products, samples;
  SersicSpectra sersic;
  AxisShift shift_x, shift_y;
  struct Slot {
    int term_count = 0, spectrum_index = 0;
    bool has_spectrum = false, has_plane = false;
  };
  std::vector<Slot> slots;
};

// Plane `free_count` is the scene. The derivative with respect to each value, times its chain-rule
// factor, is added to the plane indexed by its slot. A slot that several components share has its
// own spectrum; the others reuse spectrum 0, which therefore stays in the cache.
class SceneRenderer {
 public:
  SceneRenderer(Simd simd, const SceneModel& model, Workspace& workspace)
      : simd_(simd),
        model_(model),
        work_(workspace),
        layout_(model),
        synthesiser_(model),
        analyser_(model),
        node_count_(model.nodes.shape[1]),
        spectrum_size_(4 * node_count_ * node_count_) {}

  // Return `free_count` + 1 planes, multiplied by the plane `weight`.
  __attribute__((noinline)) float* render_planes(const float* values, const float* chain_factors,
                                                 const int64_t* slots, int64_t free_count,
                                                 const float* transfer, const float* weight) {
    values_ = values, chain_factors_ = chain_factors, slots_ = slots, weight_ = weight;
    free_count_ = free_count;
    run_with_simd(simd_, [&]() INLINE_LAMBDA { add_all_terms(transfer); });
    return work_.planes.get_data();
  }

 private:
  INLINE void add_all_terms(const float* transfer) {
    allocate_slots();
    sum_psf_terms(transfer);
    const int64_t first_sampled = model_.count_components() - model_.count_sampled();
    for (int64_t component = 0; component < model_.count_components(); ++component) {
      const int64_t offset = component * kParameterCount;
      if (values_[offset + kFlux] == 0 && slots_[offset + kFlux] < 0) continue;
      if (component < first_sampled) {
        add_tabulated_component(offset);
      } else {
        add_sampled_component(offset, component - first_sampled);
      }
    }
    for (int64_t slot = 0; slot <= free_count_; ++slot) {
      if (work_.slots[slot].has_spectrum) add_convolved_image(slot, work_.psf.get_data(), 1, slot);
    }
    for (int64_t term = 0; term < model_.psf_term_count; ++term) {
      const int64_t index = model_.get_psf_offset() + term;
      if (slots_[index] < 0 || !work_.slots[free_count_].has_spectrum) continue;
      add_convolved_image(free_count_, transfer + term * spectrum_size_, chain_factors_[index],
                          slots_[index]);
    }
    add_sky();
    for (int64_t slot = 0; slot <= free_count_; ++slot) initialise_plane(slot);
  }

  INLINE void allocate_slots() {
    work_.slots.assign(free_count_ + 1, {});
    work_.slots[free_count_].spectrum_index = 1;
    int spectrum_count = 2;
    for (int64_t index = 0; index < model_.get_sky_offset(); ++index) {
      if (slots_[index] >= 0 && ++work_.slots[slots_[index]].term_count == 2)
        work_.slots[slots_[index]].spectrum_index = spectrum_count++;
    }
    work_.spectra.reserve_floats(spectrum_count * spectrum_size_);
    work_.planes.reserve_floats((free_count_ + 1) * layout_.get_plane_size());
  }

  INLINE ComplexCell* get_spectrum(int64_t slot) const {
    float* start = work_.spectra.get_data() + work_.slots[slot].spectrum_index * spectrum_size_;
    return reinterpret_cast<ComplexCell*>(start);
  }

  INLINE float* get_plane(int64_t slot) const {
    return work_.planes.get_data() + slot * layout_.get_plane_size();
  }

  // Return the plane of `slot`, after zeroing it if nothing has been added to it.
  INLINE float* initialise_plane(int64_t slot) {
    if (!std::exchange(work_.slots[slot].has_plane, true))
      std::fill_n(get_plane(slot), layout_.get_plane_size(), 0.0f);
    return get_plane(slot);
  }

  INLINE void sum_psf_terms(const float* transfer) {
    const float* amplitudes = values_ + model_.get_psf_offset();
    const int64_t size = spectrum_size_, term_count = model_.psf_term_count;
    float* psf = work_.psf.reserve_floats(size);
    for (int64_t offset = 0; offset < size; offset += 2 * kLaneCount) {
      FloatVector first = {}, second = {};
      for (int64_t term = 0; term < term_count; ++term) {
        first += amplitudes[term] * load_vector(transfer + term * size + offset);
        second += amplitudes[term] * load_vector(transfer + term * size + offset + kLaneCount);
      }
      store_vector(psf + offset, first);
      store_vector(psf + offset + kLaneCount, second);
    }
  }

  __attribute__((noinline)) void add_convolved_image(int64_t source_slot, const float* psf,
                                                     float scale, int64_t slot) {
    run_with_simd(simd_, [&]() INLINE_LAMBDA {
      float* coefficients = work_.coefficients.reserve_floats(spectrum_size_);
      convolve_spectrum(get_spectrum(source_slot), psf, node_count_, coefficients);
      const bool is_added = std::exchange(work_.slots[slot].has_plane, true);
      synthesiser_.synthesise_plane(simd_, coefficients, scale, weight_, is_added, work_.products,
                                    get_plane(slot));
    });
  }

  // Add a shifted spectrum to `slot`. If `parameter` is kX or kY, add the shift's derivative.
  template <class GetCell>
  INLINE void add_spectrum(const GetCell& get_cell, float scale, int parameter, int64_t slot) {
    const float *shift_x = work_.shift_x.get_transform(parameter == kX),
                *shift_y = work_.shift_y.get_transform(parameter == kY);
    Workspace::Slot& state = work_.slots[slot];
    if (state.has_spectrum) {
      shift_spectrum<true>(get_cell, scale, shift_x, shift_y, node_count_, get_spectrum(slot));
    } else {
      shift_spectrum<false>(get_cell, scale, shift_x, shift_y, node_count_, get_spectrum(slot));
    }
    state.has_spectrum = state.spectrum_index > 0;
    if (!state.has_spectrum) add_convolved_image(slot, work_.psf.get_data(), 1, slot);
  }

  // Call `add_term(parameter, scale, slot)` for a component's image and for each free parameter.
  // `get_index(parameter)` is the index of its value.
  template <class GetIndex, class AddTerm>
  INLINE void visit_terms(int parameter_count, const GetIndex& get_index, const AddTerm& add_term) {
    const float flux = values_[get_index(kFlux)];
    for (int term = -1; term < parameter_count; ++term) {
      const int parameter = std::max(term, 0);
      const int64_t index = get_index(parameter), slot = term < 0 ? free_count_ : slots_[index];
      if (slot < 0) continue;
      const float scale = (term < 0 ? 1 : chain_factors_[index]) * (term == kFlux ? 1 : flux);
      if (scale != 0) add_term(parameter, scale, slot);
    }
  }

  INLINE void add_tabulated_component(int64_t offset) {
    const float* component = values_ + offset;
    const auto get_index = [&](int parameter) INLINE_LAMBDA { return offset + parameter; };
    work_.shift_x.compute_transform(model_, component[kX], 0);
    work_.shift_y.compute_transform(model_, component[kY], 0);
    if (component[kRadius] == 0) {
      const auto get_cell = [](auto...) INLINE_LAMBDA {
        return RealCell{FloatVector{} + 1, FloatVector{} + 1};
      };
      return visit_terms(kRadius, get_index,
                         [&](int parameter, float scale, int64_t slot)
                             INLINE_LAMBDA { add_spectrum(get_cell, scale, parameter, slot); });
    }
    work_.sersic.compute_spectra(model_, component);
    visit_terms(kParameterCount, get_index,
                [&](int parameter, float scale, int64_t slot) INLINE_LAMBDA {
                  const RealCell* cells = work_.sersic.get_cells(parameter);
                  add_spectrum(
                      [cells](int64_t i, auto...) INLINE_LAMBDA {
                        return RealCell{cells[i].a, cells[i].b};
                      },
                      scale * SersicSpectra::get_scale(component, parameter), parameter, slot);
                });
  }

  // With a PSF, the profile is centred on the nearest PSF pixel, then shifted and convolved.
  INLINE void add_sampled_component(int64_t offset, int64_t sampled_index) {
    const Conventions& conventions = model_.conventions;
    const int64_t extra_offset = model_.get_extra_offset() + sampled_index * kExtraParameterCount;
    const auto get_index = [&](int parameter) INLINE_LAMBDA {
      return parameter < kLine6 ? offset + parameter : extra_offset + parameter - kLine6;
    };
    const bool is_convolved = conventions.grid_half_size >= 0;
    SampledProfile profile;
    profile.kind = conventions.sampled_kinds[sampled_index];
    profile.half_size = is_convolved ? conventions.grid_half_size : layout_.row_count - 1;
    profile.oversampling = is_convolved ? conventions.oversampling : 1;
    for (int parameter = 0; parameter < kSampledParameterCount; ++parameter) {
      profile.values[parameter] = values_[get_index(parameter)];
      profile.is_needed[parameter] = parameter == kFlux || slots_[get_index(parameter)] >= 0;
    }
    for (const int axis : {kX, kY}) {
      if (!is_convolved) break;
      const float position = profile.values[axis];
      profile.values[axis] = std::round(position * profile.oversampling) / profile.oversampling;
      profile.is_needed[axis] = false;
      AxisShift& shift = axis == kX ? work_.shift_x : work_.shift_y;
      shift.compute_transform(model_, position, profile.values[axis]);
    }
    const int64_t side = 2 * profile.half_size + 1;
    float* samples = work_.samples.reserve_floats(kSampledParameterCount * side * side);
    sample_profile(simd_, profile, samples);

    float* transform = work_.transform.reserve_floats(spectrum_size_);
    int transformed_parameter = -1;
    visit_terms(kSampledParameterCount, get_index,
                [&](int parameter, float scale, int64_t slot) INLINE_LAMBDA {
                  const int source = profile.is_needed[parameter] ? parameter : kFlux;
                  const float *image = samples + source * side * side,
                              *centre = image + side * side / 2;
                  if (!is_convolved) {
                    return add_pixels(slot, [=](int x, int y) INLINE_LAMBDA {
                      return scale * centre[y * side + x];
                    });
                  }
                  if (std::exchange(transformed_parameter, source) != source)
                    analyser_.analyse_image(simd_, image, work_.products, transform);
                  const auto get_cell =
                      [transform, count = node_count_](int64_t, int64_t row, int64_t column)
                          INLINE_LAMBDA { return unfold_cell(transform, count, row, column); };
                  add_spectrum(get_cell, scale, parameter, slot);
                });
  }

  template <class GetPixel>
  INLINE void add_pixels(int64_t slot, const GetPixel& get_pixel) {
    float* plane = initialise_plane(slot);
    const float* weight = weight_;
    layout_.visit_pixels([=](int64_t offset, int x, int y)
                             INLINE_LAMBDA { plane[offset] += weight[offset] * get_pixel(x, y); });
  }

  INLINE void add_sky() {
    const int64_t offset = model_.get_sky_offset();
    add_sky_plane(free_count_, values_ + offset);
    for (int parameter = 0; parameter < kSkyParameterCount; ++parameter) {
      if (slots_[offset + parameter] < 0) continue;
      float sky[kSkyParameterCount] = {};
      sky[parameter] = chain_factors_[offset + parameter];
      add_sky_plane(slots_[offset + parameter], sky);
    }
  }

  // Add level + dx x + dy y, from the three values of `sky`.
  INLINE void add_sky_plane(int64_t slot, const float* sky) {
    const float *weight = weight_, *origin = model_.conventions.sky_offset;
    const auto [row_count, column_count] = layout_;
    const FloatVector lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    float* plane = initialise_plane(slot);
    for (int quadrant = 0; quadrant < 4; ++quadrant) {
      const float slope_x = quadrant % 2 ? -sky[1] : sky[1],
                  slope_y = quadrant / 2 ? -sky[2] : sky[2];
      const FloatVector first = sky[0] + sky[1] * origin[0] + sky[2] * origin[1] + slope_x * lanes;
      for (int y = 0; y < row_count; ++y) {
        for (int x = 0; x < column_count; x += kLaneCount) {
          const FloatVector sky = first + (slope_x * x + slope_y * y);
          store_vector(plane, load_vector(plane) + load_vector(weight) * sky);
          plane += kLaneCount, weight += kLaneCount;
        }
      }
    }
  }

  Simd simd_;
  const SceneModel& model_;
  Workspace& work_;
  PlaneLayout layout_;
  ImageSynthesiser synthesiser_;
  ImageAnalyser analyser_;
  int64_t node_count_, spectrum_size_, free_count_ = 0;
  const float *values_ = nullptr, *chain_factors_ = nullptr, *weight_ = nullptr;
  const int64_t* slots_ = nullptr;
};

}  // namespace hostlight::scene
