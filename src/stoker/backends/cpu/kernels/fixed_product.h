// A band of rows times a panel, both in 16-bit fixed point. AVX2 cannot multiply bfloat16, and has
// nearly twice as many of these products in a cycle as of floats.
//
// A row of inputs and a column of weights each have one step, which gives them a Euclidean length
// of at most 2^15.5 steps. By Cauchy and Schwarz their product then fits 32 bits, so it is exact in
// any order, and partial sums may wrap. At a depth of 768 a typical value has 10 bits; bfloat16 has 8.
//
// Only some of a processor's pipes multiply, so Winograd's identity trades half of that for sums:
//
//   x w + x' w' = (x + w') (x' + w) - x x' - w w'
//
// where a primed value is half a chunk deeper. The last two terms belong to the row and the column.
//
//   a panel  `Constants` of 32 columns, and then [2 strips][depth / 2][16 columns][2]
//   a tile   [depth / 32][kRows][32], and then `Constants` of its rows
#pragma once

#include "bytes.h"
#include "finish.h"
#include "panel.h"

namespace stoker {
namespace {

class FixedProduct {
  static constexpr int kRows = 4;  // of a tile, whose sums and operands fill AVX2's 16 registers
  static constexpr int kChunkBytes = kChunk * sizeof(int16_t), kHalf = kChunk / 2;

  template <int Count>
  struct Constants {
    float steps[Count];
    uint32_t own_terms[Count];  // the sum of x x', or of w w'
  };

 public:
  static constexpr int64_t kBandRows = 96, kRowMultiple = kRows;

  explicit FixedProduct(const Matrix& matrix) : chunks(ceil_div(matrix.depth, kChunk)) {}

  int64_t row_bytes() const { return chunks * kChunkBytes + kCacheLine / kRows; }

  // `values` is [depth][16 columns], with zeros up to a whole chunk.
  void pack(const float* values, const Panel& panel, int first_column) const {
    auto& constants = *reinterpret_cast<Constants<kPanel>*>(panel.start);
    for (int lane = 0; lane < kBlock; lane += kLanes) {
      const auto at = [&](int64_t depth) { return load(values + depth * kBlock + lane); };
      Vec squares{}, largest{};
      for (int64_t i = 0; i < chunks * kChunk; i++)
        squares = multiply_add(at(i), at(i), squares), largest = greater(largest, absolute(at(i)));
      for (int i = 0; i < kLanes; i++) constants.steps[first_column + lane + i] = step(squares[i], largest[i]);
      const Vec inverse = 1.f / load(constants.steps + first_column + lane);
      const auto whole = [&](int64_t depth) { return (Bits)rounded(at(depth) * inverse); };
      Bits own_term{};
      char* to = strip_of(panel, first_column / kBlock) + 4 * lane;
      for (int64_t i = 0; i < chunks * kChunk; i += 2, to += 4 * kBlock) {
        store(to, (whole(i) & 0xffff) | whole(i + 1) << 16);
        if (i % kChunk < kHalf) own_term += whole(i) * whole(i + kHalf) + whole(i + 1) * whole(i + 1 + kHalf);
      }
      store(constants.own_terms + first_column + lane, own_term);
    }
  }

  void prepare(const float* x, int64_t row, int64_t, char* band) const {
    constexpr int kVectors = kChunk / kLanes;
    Vec squares[kVectors]{}, largest[kVectors]{};
    for (const float* at = x; at < x + chunks * kChunk; at += kChunk)
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; i++) {
        const Vec value = load(at + i * kLanes);
        squares[i] = multiply_add(value, value, squares[i]), largest[i] = greater(absolute(value), largest[i]);
      }
#pragma GCC unroll 8
    for (int i = 1; i < kVectors; i++) squares[0] += squares[i], largest[0] = greater(largest[0], largest[i]);
    const float own_step = step(sum_lanes(squares[0]), max_lane(largest[0]));
    const Vec inverse = splat(1 / own_step);
    Bits own_term{};
    char* tile = band + row / kRows * kRows * row_bytes();
    for (int64_t chunk = 0; chunk < chunks; chunk++, tile += kRows * kChunkBytes, x += kChunk) {
      int16_t* to = reinterpret_cast<int16_t*>(tile) + row % kRows * kChunk;
#pragma GCC unroll 4
      for (int i = 0; i < kHalf; i += kLanes) {
        const Bits first = (Bits)rounded(load(x + i) * inverse), second = (Bits)rounded(load(x + kHalf + i) * inverse);
        store(to + i, __builtin_convertvector(first, Halves));
        store(to + kHalf + i, __builtin_convertvector(second, Halves));
        own_term += first * second;
      }
    }
    auto& constants = *reinterpret_cast<Constants<kRows>*>(tile);
    constants.steps[row % kRows] = own_step, constants.own_terms[row % kRows] = sum_lanes(own_term);
  }

  // The last tile is multiplied whole, whatever its spare rows hold.
  template <class Finish>
  void multiply(const char* band, int64_t rows, const Panel& panel, Finish finish) const {
    const int64_t bytes = panel.matrix.panel_bytes, passes = 2 * ceil_div(rows, kRows);
    Lookahead next{panel.start + bytes, panel.start + 2 * bytes, ceil_div(bytes, chunks * passes * kCacheLine)};
    alignas(64) float sums[kBandRows * kPanel];
    for (int strip = 0; strip < 2; strip++)
      for (int64_t row = 0; row < rows; row += kRows)
        multiply_tile(band + row * row_bytes(), panel, strip, sums + row * kPanel + strip * kBlock, next);
    finish(Sums{0, rows, sums, kPanel, kBlock});
  }

  // Adds (x + w') (x' + w), for the two steps of depth that each lane has.
  [[gnu::always_inline]] static void accumulate(Bits& sum, Ints x, Ints deeper_x, Ints w, Ints deeper_w) {
#if defined(STOKER_AVX2)  // in order and in place, or GCC regroups the sums and spills them
    Ints left, right;
    asm volatile("vpaddw %6, %3, %1; vpaddw %5, %4, %2; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0"
                 : "+x"(sum), "=&x"(left), "=&x"(right)
                 : "x"(x), "x"(deeper_x), "x"(w), "x"(deeper_w));
#else
    using Pairs = Vector<uint16_t, 2 * kLanes>;
    sum += (Bits)dot_of_pairs((Ints)((Pairs)x + (Pairs)deeper_w), (Ints)((Pairs)deeper_x + (Pairs)w));
#endif
  }

 private:
  // Rounding may lengthen a vector by half the root of its depth. Any two values add up within 16
  // bits. A NaN among the squares stays.
  float step(float squares, float largest) const {
    return greater(sqrtf(squares) / (46300 - sqrtf(chunks * kChunk) / 2), greater(largest / 16383, 1e-18f));
  }

  char* strip_of(const Panel& panel, int strip) const { return panel.codes + strip * chunks * kBlock * kChunkBytes; }

  [[gnu::noinline]] void multiply_tile(const char* tile, const Panel& panel, int strip, float* out,
                                       Lookahead& lookahead) const {
    Bits sums[kRows][kStripVectors]{};
    Lookahead next = lookahead;  // so that it can stay in registers
    const char* weights = strip_of(panel, strip);
    for (int64_t left = chunks; left > 0; left--, tile += kRows * kChunkBytes, weights += kBlock * kChunkBytes) {
      next.advance();
#pragma GCC unroll 8
      for (int depth = 0; depth < kHalf; depth += 2) {
        Ints w[2][kStripVectors];
#pragma GCC unroll 8
        for (int i = 0; i < 2 * kStripVectors; i++)
          w[i % 2][i / 2] = load<Ints>(weights + 2 * (depth + i % 2 * kHalf) * kBlock + i / 2 * sizeof(Ints));
#pragma GCC unroll 4
        for (int row = 0; row < kRows; row++) {
          const char* at = tile + row * kChunkBytes + 2 * depth;
          const Ints x = Ints{} + load<int32_t>(at), deeper_x = Ints{} + load<int32_t>(at + 2 * kHalf);
#pragma GCC unroll 4
          for (int v = 0; v < kStripVectors; v++) accumulate(sums[row][v], x, deeper_x, w[0][v], w[1][v]);
        }
      }
    }
    lookahead.next = next.next;
    const auto& of_rows = *reinterpret_cast<const Constants<kRows>*>(tile);
    const auto& of_columns = *reinterpret_cast<const Constants<kPanel>*>(panel.start);
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kStripVectors; i++) {
      const int row = i % kRows, lane = i / kRows * kLanes, column = strip * kBlock + lane;
      const Bits whole = sums[row][i / kRows] - load<Bits>(of_columns.own_terms + column) - of_rows.own_terms[row];
      const Vec steps = load(of_columns.steps + column) * of_rows.steps[row];
      store(out + row * kPanel + lane, __builtin_convertvector((Ints)whole, Vec) * steps);
    }
  }

  const int64_t chunks;
};

}  // namespace
}  // namespace stoker
