// The inputs of integer products.
//
// The depth is taken in runs of 32, or of 16 where groups are that short or codes have 6 bits. Inputs
// are rounded to int8 with a scale for each run, so that an outlier spoils only its neighbours.
//
// Where sums are to stay whole through a stretch of runs, those scales are one scale times 1, 2, 4 or
// 8. That is nearly as exact. On SmolLM2-1.7B, one scale for all of 256 adds ten times the divergence.
#pragma once

#include "codes.h"

namespace stoker {
namespace {

constexpr int64_t kShortestStretch = 128, kLongestStretch = 256;
constexpr int kLargestShift = 3;  // with which a run's total still fits 16 bits

// One run of one row. A band is [run][row] of these.
//
// A further one follows each stretch. It has the stretch's scale, and in place of quads each run's
// negated total in multiples of that, as int16. Only runs of 32 have such totals.
template <int Run>
struct Inputs {
  uint32_t quads[Run / 4];
  int32_t start;  // of a dot product: what cancels the bias of the weights
  union {
    float scale;
    uint32_t drop;  // in a stretch: 8 less the shift below, which takes a weights' scale from a high byte
  };
  union {
    float minus_total;
    uint32_t shift;  // in a stretch: from its scale to this run's, times `kPanel`
  };
};

// Its functions write one row's `Inputs`, `stride` apart.
template <int Run>
struct Rounder {
  float unit;  // of the weights' levels, which the scales take along
  int bias;    // of the weights' bytes
  bool is_narrow;

  void by_runs(const float* x, int64_t depth, Inputs<Run>* to, int64_t stride) const {
    for (const float* end = x + depth; x < end; x += Run, to += stride) {
      const float largest = bit_cast<float>(largest_size(x));
      to->scale = largest * (unit / 127);
      to->minus_total = float(-round(x, largest, *to)) * to->scale;
    }
  }

  void by_stretches(const float* x, int64_t depth, int64_t stretch, Inputs<Run>* to, int64_t stride) const {
    for (const float* end = x + depth; x < end; to += stride) {
      const int64_t runs = lesser<int64_t>(stretch, end - x) / Run;
      int32_t sizes[kLongestStretch / Run], largest = 0;
      for (int64_t run = 0; run < runs; run++) largest = greater(largest, sizes[run] = largest_size(x + run * Run));
      const float finest = bit_cast<float>(largest) / (1 << kLargestShift);
      int16_t totals[kLongestStretch / Run] = {};
      for (int64_t run = 0; run < runs; run++, x += Run, to += stride) {
        const int octaves = (largest - sizes[run]) >> 23, shift = greater(0, kLargestShift - octaves);
        to->shift = shift * kPanel, to->drop = 8 - shift;
        totals[run] = int16_t(-round(x, finest * (1 << shift), *to) * (1 << shift));
      }
      to->scale = finest * (unit / 127);
      if constexpr (Run == kChunk) memcpy(to->quads, totals, sizeof totals);
    }
  }

 private:
  // As an integer, for which NaN is the largest, so that it reaches the result.
  static int32_t largest_size(const float* x) {
    Ints sizes{};
    for (int i = 0; i < Run; i += kLanes) sizes = greater(sizes, (Ints)absolute(load(x + i)));
    return max_lane(sizes);
  }

  // So that `largest` becomes 127. Returns the total.
  int32_t round(const float* x, float largest, Inputs<Run>& to) const {
    const float factor = largest > 1e-30f ? 127 / largest : 0;
    Bits totals{};
    for (int i = 0; i < Run; i += kLanes) {
      const Bits whole = (Bits)rounded(load(x + i) * factor);
      store(to.quads + i / 4, low_bytes(whole));
      totals += whole;
    }
    const InputTotal total(totals);
    to.start = is_narrow ? total.narrow_start(bias) : total.whole() * -bias;
    return total.whole();
  }
};

}  // namespace
}  // namespace stoker
