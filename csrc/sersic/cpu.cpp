#include "core/cpu.h"

#include "sersic/lookup.h"

namespace hostlight::sersic {
namespace {

INLINE void add_component(const Job& job, const float* component, TableLookup& lookup,
                          float* __restrict shift_phases, float* __restrict spectrum) {
  const int64_t column_count = job.kx.shape[0];
  const float* kx = job.kx.data;
  const Spline spline(job.table.data, component[kSersicIndex]);
  const Ellipse ellipse(component);
  const float flux = component[kFlux], x = component[kX];
  float radial_row[kColumnCount];
#pragma omp simd
  for (int column = 0; column < kColumnCount; ++column)
    radial_row[column] = flux * spline.interpolate_value(column);
  for (int64_t i = 0; i < column_count; ++i) {
    const Complex phase_x = compute_shift_phase(kx[i], x);
    shift_phases[i] = phase_x.re;
    shift_phases[column_count + i] = phase_x.im;
  }
  for (int64_t j = 0; j < job.ky.shape[0]; ++j) {
    const float ky = job.ky.data[j];
    const Complex phase_y = compute_shift_phase(ky, component[kY]);
    float* row = spectrum + 2 * j * column_count;
    lookup.gather_cells(ellipse, kx, ky, radial_row);
    const float *cells = lookup.get_cells(), *fractions = lookup.get_fractions();
    NO_ALIASING
    for (int64_t i = 0; i < column_count; ++i) {
      const float profile = interpolate_linear(cells[2 * i], cells[2 * i + 1], fractions[i]);
      const Complex phase = Complex{shift_phases[i], shift_phases[column_count + i]} * phase_y;
      row[2 * i] += profile * phase.re;
      row[2 * i + 1] += profile * phase.im;
    }
  }
}

}  // namespace

void run_job(Cpu cpu, const Job& job) {
  parallel_for(cpu, job.components.shape[0], 4, [&](int64_t begin, int64_t end) {
    TableLookup lookup(job.kx.shape[0]);
    std::vector<float> shift_phases(2 * job.kx.shape[0]);
    for (int64_t object = begin; object < end; ++object) {
      float* spectrum = job.spectrum.get_row(object);
      std::fill_n(spectrum, job.spectrum.get_row_size(), 0.0f);
      for (int64_t c = 0; c < job.components.shape[1]; ++c) {
        add_component(job, job.components.get_row(object) + c * kParameterCount, lookup,
                      shift_phases.data(), spectrum);
      }
    }
  });
}

}  // namespace hostlight::sersic
