// The two ways in which the exact dot products of runs become sums in float32.
//
// Both walk along a panel. After `begin_run`, `added` gives a vector of their `accumulators`, which
// are [row][32 columns], with a run's products added. `end_run` returns the next run's inputs.
#pragma once

#include "panel.h"
#include "rounding.h"

namespace stoker {
namespace {

// A band's pass along a panel.
struct Pass {
  const Panel& panel;
  int64_t rows, depth, stretch;  // the depth is padded
  float centre;                  // the value of a code whose level is 0
  float* sums;
  int32_t* wholes;  // both must start as zeros
};

// Scales each run's products as they come. It takes any form: a weight is `level * scale - offset`,
// where zeros and the centre have become part of the offset.
template <bool HasOffsets>
class FloatScaling {
  static constexpr int kGroups = 8;  // are widened at a time

 public:
  explicit FloatScaling(const Pass& pass) : pass(pass), form(pass.panel.matrix.quantization) {}

  float* accumulators() const { return pass.sums; }

  [[gnu::always_inline]] void begin_run(int64_t at) {
    if (at != group_end) return;
    if (++current == filled) widen_groups(at);
    group_end += form.scales.span;
  }

  template <bool Narrow, int Run>
  [[gnu::always_inline]] Vec added(const float* sums, Ints dots, const Inputs<Run>& inputs, int64_t column) const {
    Vec sum = load(sums);
    if (HasOffsets) sum = multiply_add(load(offsets[current] + column), splat(inputs.minus_total), sum);
    const Vec product = __builtin_convertvector(Narrow ? widened(dots) : dots, Vec);
    return multiply_add(product, load(scales[current] + column) * inputs.scale, sum);
  }

  const auto* end_run(const auto* next, int64_t) const { return next; }

 private:
  // Those from this step of depth on, within one superblock.
  [[gnu::noinline]] void widen_groups(uint32_t at) {
    const uint32_t span = form.scales.span, size = form.super_scales.span, superblock = size ? at / size : 0;
    const uint32_t end = size ? lesser<uint32_t>(pass.depth, (superblock + 1) * size) : pass.depth;
    current = 0, filled = lesser<uint32_t>(kGroups, (end - at + span - 1) / span);
    widen(form.scales, form.super_scales, superblock, [&](int64_t g, int i, Vec x) { store(scales[g] + i, x); });
    if constexpr (HasOffsets) {
      const float centre = pass.centre;
      const auto write = [&](int64_t g, int i, Vec zero, Vec offset) {
        store(offsets[g] + i, multiply_add(zero - centre, load(scales[g] + i), offset));
      };
      if (form.offsets.span)
        widen(form.offsets, form.super_offsets, superblock, [&](int64_t g, int i, Vec x) { write(g, i, Vec{}, x); });
      else if (form.zeros.span)
        widen(form.zeros, {}, 0, [&](int64_t g, int i, Vec x) { write(g, i, x, Vec{}); });
      else
        for (int64_t at = 0; at < filled * kPanel; at += kLanes) write(at / kPanel, at % kPanel, Vec{}, Vec{});
    }
    first_group += filled;
  }

  // Hands `use` each group's place, a column, and the plane's values times those of the plane over it.
  template <class Use>
  [[gnu::always_inline]] void widen(const Plane& plane, const Plane& over, int64_t superblock, Use use) const {
    Vec factors[kPanel / kLanes];
    for (int i = 0; i < kPanel; i += kLanes)
      factors[i / kLanes] = over.span ? pass.panel.read(over, superblock, i) : splat(1);
    const char* values = pass.panel.address(plane, first_group, 0);
    with_widening(plane.element, [&](auto widened, int bytes) __attribute__((always_inline)) {
      for (int64_t g = 0, count = filled; g < count; g++, values += kPanel * bytes)
#pragma GCC unroll 4
        for (int i = 0; i < kPanel; i += kLanes) use(g, i, widened(values + i * bytes) * factors[i / kLanes]);
    });
  }

  alignas(64) float scales[kGroups][kPanel], offsets[kGroups][kPanel];
  const Pass& pass;
  const Quantization& form;
  int64_t first_group = 0, group_end = 0, current = 0, filled = 1;
};

// For how many inputs `WholeScaling` can keep the sums of these narrow codes whole, or 0.
inline int64_t stretch_of(const Quantization& form, int64_t depth, bool has_offsets) {
  if (form.scales.element != Element::int8 || (has_offsets && form.offsets.span != kChunk)) return 0;
  for (int64_t size = form.super_scales.span, stretch = kLongestStretch; stretch >= kShortestStretch; stretch /= 2)
    if (size >= depth || size % stretch == 0) return stretch;
  return 0;
}

// Keeps the sums whole through a stretch of a superblock. The instruction that widens the pairs of
// `narrow_dots` also multiplies them by the group's int8 scale, so a run needs no float. For many rows,
// that scale is shifted beforehand by each count that the inputs may ask for.
template <bool HasOffsets, bool Few>
class WholeScaling {
  static constexpr int kShifts = Few ? 1 : kLargestShift + 1;
  static constexpr int kPairs = HasOffsets * kLongestStretch / kChunk / 2;  // of groups' offsets

 public:
  explicit WholeScaling(const Pass& pass)
      : pass(pass), form(pass.panel.matrix.quantization), wholes(pass.wholes), span(form.scales.span),
        group(pass.panel.start + form.scales.start), group_end(span), end(lesser(pass.stretch, pass.depth)) {}

  int32_t* accumulators() const { return wholes; }

  [[gnu::always_inline]] void begin_run(int64_t at) {
    const bool is_next = at == group_end;
    if (is_next) group += kPanel, group_end += span;
    if (Few || !(is_next || at == 0)) return;
#pragma GCC unroll 8
    for (int i = 0; i < kPanel; i += kLanes) {
      Shorts scale = in_high_bytes(group + i) >> 8;
#pragma GCC unroll 4
      for (int shift = 0; shift < kShifts; shift++, scale += scale) store(scales + shift * kPanel + i, scale);
    }
  }

  template <bool Narrow, int Run>
  [[gnu::always_inline]] Bits added(const int32_t* sums, Ints dots, const Inputs<Run>& inputs, int64_t column) const {
    const Ints scale = Few ? (Ints)(in_high_bytes(group + column) >> inputs.drop)
                           : load<Ints>(scales + column + inputs.shift);
    return load<Bits>(sums) + (Bits)dot_of_pairs(dots, scale);
  }

  [[gnu::always_inline]] const auto* end_run(const auto* next, int64_t at) {
    if (at != end) return next;
    end_stretch(pass, next, superblock, begin, end);
    begin = end, end = lesser(end + pass.stretch, pass.depth);
    superblock += begin == (superblock + 1) * form.super_scales.span;
    return next + pass.rows;
  }

 private:
  // Two vectors of int8, as the halves of each lane.
  static Ints paired(const char* low, const char* high) {
    return (Ints)(((Bits)sign_extend(load<Octets>(low)) & 0xffff) | (Bits)sign_extend(load<Octets>(high)) << 16);
  }

  // Moves the whole sums into the floats, less the offsets times the inputs' totals. It is static so
  // that the members can stay in registers.
  template <int Run>
  [[gnu::noinline]] static void end_stretch(const Pass& pass, const Inputs<Run>* inputs, int64_t superblock,
                                            int64_t begin, int64_t end) {
    constexpr int kVectors = HasOffsets ? 2 : kPanel / kLanes;
    const Panel& panel = pass.panel;
    const Quantization& form = panel.matrix.quantization;
    const auto offset_bytes = [&, plane = panel.start + form.offsets.start](int pair, int which, int column) {
      return plane + lesser(begin / kChunk + 2 * pair + which, end / kChunk - 1) * kPanel + column;
    };
    for (int first = 0; first < kPanel; first += kVectors * kLanes) {
      const auto each = [&](auto use) __attribute__((always_inline)) {
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; v++) use(v, first + v * kLanes);
      };
      Vec super_scales[kVectors], super_offsets[kVectors];
      const auto widen = [&](const Plane& plane, Vec* to) __attribute__((always_inline)) {
        with_widening(plane.element, [&](auto widened, int bytes) __attribute__((always_inline)) {
          const char* values = panel.start + plane.start + superblock * kPanel * bytes;
          each([&](int v, int column) __attribute__((always_inline)) { to[v] = widened(values + column * bytes); });
        });
      };
      widen(form.super_scales, super_scales);
      if (HasOffsets) widen(form.super_offsets, super_offsets);
      Ints offsets[kVectors][kPairs + !kPairs];
      each([&](int v, int column) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int i = 0; i < kPairs; i++) offsets[v][i] = paired(offset_bytes(i, 0, column), offset_bytes(i, 1, column));
      });
      float* sums = pass.sums;
      int32_t* wholes = pass.wholes;
      for (auto *row = inputs, *last = inputs + pass.rows; row < last; row++, sums += kPanel, wholes += kPanel) {
        Ints offset[kVectors] = {};
#pragma GCC unroll 4
        for (int i = 0; i < kPairs; i++)
          each([&](int v, int) { offset[v] += dot_of_pairs(offsets[v][i], (Ints)(Bits{} + row->quads[i])); });
        const Vec scale = splat(row->scale);
        each([&](int v, int column) __attribute__((always_inline)) {
          Vec sum = __builtin_convertvector(load<Ints>(wholes + column), Vec) * super_scales[v];
          if (HasOffsets) sum = multiply_add(__builtin_convertvector(offset[v], Vec), super_offsets[v], sum);
          store(sums + column, multiply_add(sum, scale, load(sums + column)));
          store(wholes + column, Ints{});
        });
      }
    }
  }

  alignas(64) int32_t scales[kShifts * kPanel];  // each twice, as int16
  const Pass& pass;
  const Quantization& form;
  int32_t* const wholes;
  const int64_t span;
  const char* group;  // its scales
  int64_t group_end, superblock = 0, begin = 0, end;  // the last two are the stretch's
};

}  // namespace
}  // namespace stoker
