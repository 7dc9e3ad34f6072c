// Attention's softmax, a part of the keys at a time. Scores are in units of ln(2).
#pragma once

#include "tile.h"

namespace stoker {
namespace {

// Some rows' softmax over some keys: for each the largest score, the sum of 2^(score - largest), and
// the values weighted likewise, as [block][row][16]. A row that has seen no key has a total of 0.
struct Partial {
  float *largest, *total, *weighted;
  int64_t stride;  // from block to block

  // Whole vectors of `largest` and `total` may be read and written from any row on.
  static int64_t padded(int64_t rows) { return round_up(rows, kBlock) + kBlock; }
  static int64_t floats(int64_t rows, int64_t blocks) { return 2 * padded(rows) + blocks * rows * kBlock; }

  Partial(float* at, int64_t rows)
      : largest(at), total(at + padded(rows)), weighted(at + 2 * padded(rows)), stride(rows * kBlock) {}

  Partial from(int64_t row) const {
    Partial rest = *this;
    rest.largest += row, rest.total += row, rest.weighted += row * kBlock;
    return rest;
  }

  void clear(int64_t blocks) const {
    for (float* at = largest; at < total; at += kLanes) store(at, splat(-INFINITY));
    memset(total, 0, (weighted + blocks * stride - total) * sizeof(float));
  }

  // To a row that is clear. A sink is a first key that has no value.
  void add_sink(int64_t row, float logit) const { largest[row] = logit * kLog2E, total[row] = 1; }

  // A row's final result, times `factor`.
  void write_row(int64_t row, float factor, int64_t size, float* to) const {
    const float inverse = factor / total[row], *from = weighted + row * kBlock;
    for (; size >= kBlock; size -= kBlock, from += stride, to += kBlock)
      for (int i = 0; i < kBlock; i += kLanes) store(to + i, load(from + i) * inverse);
    for (int i = 0; i < size; i++) to[i] = from[i] * inverse;
  }

  // Takes in the first rows of `later`, which become those from `first` on.
  void merge(const Partial& later, int64_t first, int64_t rows, int64_t blocks) const {
    for (int64_t row = 0; row < rows; row += kLanes, first += kLanes) {
      const Vec old = load(largest + first), fresh = load(later.largest + row), old_total = load(total + first);
      const Vec fresh_total = first_lanes(load(later.total + row), rows - row);
      const Vec most = greater(old, fresh), keep = exp2(old - most), add = exp2(fresh - most);
      store(largest + first, fresh_total == 0.f ? old : most);
      store(total + first, fresh_total == 0.f ? old_total : old_total * keep + fresh_total * add);
      for (int64_t lane = 0; lane < lesser<int64_t>(kLanes, rows - row); lane++) {
        if (fresh_total[lane] == 0) continue;
        const Vec kept = splat(keep[lane]), added = splat(add[lane]);
        const float* from = later.weighted + (row + lane) * kBlock;
        float* to = weighted + (first + lane) * kBlock;
        for (int64_t block = 0; block < blocks; block++, from += later.stride, to += stride)
          for (int i = 0; i < kBlock; i += kLanes)
            store(to + i, multiply_add(load(from + i), added, load(to + i) * kept));
      }
    }
  }
};

template <int Count, class Use>
[[gnu::always_inline]] inline void unrolled(Use use) {
#pragma GCC unroll 16
  for (int i = 0; i < Count; i++) use(i);
}

// 2^x for several x of at most 0, step by step, since one alone is a long chain of dependent
// instructions. Exactly 0 far below, and NaN stays NaN. The error is under a part in 9,000 where
// the result is rounded to bfloat16, in 300,000 where the keys have been rounded, and else 2 units
// in the last place.
template <class Format, int Count>
[[gnu::always_inline]] inline void raise_two(Vec (&x)[Count]) {
  Vec whole[Count], power[Count];
  unrolled<Count>([&](int i) {
#if defined(STOKER_AVX512)
    const Vec fraction = _mm512_maskz_reduce_ps(0xffff, x[i], _MM_FROUND_TO_NEAREST_INT);
    whole[i] = x[i] - fraction, x[i] = fraction;
#else
    const Vec magic = splat(12582912.f + 127);  // adding it leaves round(x) + 127 in the low bits
#if defined(STOKER_AVX2)
    x[i] = _mm256_max_ps(splat(-127), x[i]);  // GCC would compare and blend
#else
    x[i] = greater(x[i], splat(-127));
#endif
    whole[i] = x[i] + magic, x[i] -= whole[i] - magic;
#endif
  });
  const auto horner = [&](float highest, auto... lower) __attribute__((always_inline)) {
    unrolled<Count>([&](int i) { power[i] = splat(highest); });
    (unrolled<Count>([&](int i) { power[i] = multiply_add(power[i], x[i], splat(lower)); }), ...);
  };
  if constexpr (sizeof(typename Format::Input) == 2)
    horner(0.05500893f, 0.24221095f, 0.6932829f, 1.f);
  else if constexpr (sizeof(typename Format::Value) <= 2)
    horner(0.00958285294f, 0.0559064262f, 0.240240991f, 0.693124175f, 1.f);
  else
    horner(1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, kLn2, 1.f);
  unrolled<Count>([&](int i) {
#if defined(STOKER_AVX512)
    x[i] = _mm512_maskz_scalef_ps(0xffff, power[i], whole[i]);
#else
    x[i] = power[i] * bit_cast<Vec>(bit_cast<Bits>(whole[i]) << 23);
#endif
  });
}

// Turns a tile's scores for some pages, times `scale`, into weights, from row `first` on.
template <class Format, int Rows = kLanes == 4 ? 2 : 3>
[[gnu::flatten]] void softmax(const float* scores, float scale, int64_t first, int64_t rows, int64_t pages,
             typename Format::Input* weights, const Partial& result) {
  constexpr int kVectors = Rows * kStripVectors;
  for (; first + Rows <= rows; first += Rows) {
    const int64_t begin = first * kBlock, end = begin + pages * kTileBlock;
    Vec most[kVectors], largest[Rows], total[Rows]{};
    unrolled<kVectors>([&](int i) { most[i] = splat(-1e30f); });
    for (int64_t at = begin; at < end; at += kTileBlock)
      unrolled<kVectors>([&](int i) { most[i] = greater(most[i], load(scores + at + i * kLanes)); });
    unrolled<Rows>([&](int row) {
      Vec* own = most + row * kStripVectors;
      unrolled<kStripVectors - 1>([&](int i) { own[0] = greater(own[0], own[i + 1]); });
      largest[row] = splat(max_lane(own[0]));
    });
    for (int64_t at = begin; at < end; at += kTileBlock) {
      Vec x[kVectors];
      unrolled<kVectors>([&](int i) { x[i] = (load(scores + at + i * kLanes) - largest[i / kStripVectors]) * scale; });
      raise_two<Format>(x);
      unrolled<kVectors>([&](int i) {
        total[i / kStripVectors] += x[i];
        Format::store_inputs(weights + at + i * kLanes, x[i]);
      });
    }
    unrolled<Rows>([&](int row) {
      result.largest[first + row] = largest[row][0] * scale;
      result.total[first + row] = sum_lanes(total[row]);
    });
  }
  if constexpr (Rows > 1) softmax<Format, 1>(scores, scale, first, rows, pages, weights, result);
}

}  // namespace
}  // namespace stoker
