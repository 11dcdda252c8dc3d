// CPU table lookup for one row of frequencies.
#pragma once

#include <vector>

#include "sersic/sersic.h"

namespace hostlight::sersic {

// Compilers do not vectorise gathers, so the gather is a separate loop that copies one cell per
// iteration: two adjacent floats of a table row.
class TableLookup {
 public:
  explicit TableLookup(int64_t frequency_count)
      : columns_(frequency_count), fractions_(frequency_count), cells_(2 * frequency_count) {}

  INLINE void gather_cells(const Ellipse& ellipse, const float* kx, float ky, const float* row) {
    const int64_t frequency_count = columns_.size();
    int* columns = columns_.data();
    float *fractions = fractions_.data(), *cells = cells_.data();
    NO_ALIASING
    for (int64_t i = 0; i < frequency_count; ++i) {
      const TableIndex table_index = ellipse.compute_table_index(kx[i], ky);
      columns[i] = table_index.column;
      fractions[i] = table_index.fraction;
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < frequency_count; ++i) {
      memcpy(cells + 2 * i, row + columns[i], 2 * sizeof(float));
    }
  }

  const float* get_fractions() const { return fractions_.data(); }
  const float* get_cells() const { return cells_.data(); }

 private:
  std::vector<int> columns_;
  std::vector<float> fractions_, cells_;
};

}  // namespace hostlight::sersic
