// A band of rows times a panel of 8- or 4-bit codes, in integers.
//
// Inputs are rounded to int8 with a scale for each chunk of 32, so that an outlier spoils only its
// neighbours. A chunk of weights is unpacked into registers once, and all the rows pass by it.
// With one or two rows, unpacking 4-bit codes is most of the work, so each is used as it comes.
#pragma once

#include "bytes.h"
#include "panel.h"
#include "tile.h"

namespace stoker {
namespace {

template <class Codes>
class IntegerProduct {
  static constexpr bool kNibbles = Codes::kBlockBytes == Nibbles::kBlockBytes;
  static constexpr int kQuads = kChunk / 4;
  static constexpr int kVectors = kSumRegisters < 24 ? 1 : 2;  // of columns, as many as fit the registers
  static constexpr int kRowsAtOnce = 4;

  // A band is [chunk][row] of these.
  struct Inputs {
    uint32_t quads[kQuads];
    float scale;
    int32_t correction;  // for `kWeightOffset`
  };

  struct WeightQuads {
    Bytes quads[kVectors][kQuads];
    Vec scales[kVectors];
  };

 public:
  static constexpr int64_t kBandRows = 96, kRowMultiple = 1;

  explicit IntegerProduct(const Matrix& matrix) : matrix(matrix), chunks(ceil_div(matrix.depth, kChunk)) {}

  void read_levels() {
    if constexpr (kNibbles) {
      uint8_t table[sizeof levels];
      for (int code = 0; code < 16; code += kLanes) {
        const Vec values = load(matrix.quantization.table + code) / float(matrix.quantization.unit);
        for (size_t copy = 0; copy < sizeof table; copy += 16)
          store(table + copy + code, low_bytes((Bits)(rounded(values) + kWeightOffset)));
      }
      levels = load<Bytes>(table);
    }
  }

  int64_t row_bytes() const { return chunks * sizeof(Inputs); }

  void prepare(const float* x, int64_t row, int64_t rows, char* band) const {
    const float unit = matrix.quantization.unit / 127;
    Inputs* to = reinterpret_cast<Inputs*>(band) + row;
    for (const float* end = x + chunks * kChunk; x < end; x += kChunk, to += rows) {
      Bits total{};
      Ints sizes{};  // as integers, NaN is the largest size, and so it reaches the result
      for (int i = 0; i < kChunk; i += kLanes) sizes = greater(sizes, (Ints)absolute(load(x + i)));
      const float largest = bit_cast<float>(max_lane(sizes));
      const float factor = largest > 1e-30f ? 127 / largest : 0;
      for (int i = 0; i < kChunk; i += kLanes) {
        const Bits whole = (Bits)rounded(load(x + i) * factor);
        store(to->quads + i / 4, low_bytes(whole));
        total += whole;
      }
      to->scale = largest * unit;
      to->correction = sum_lanes(total) * -kWeightOffset;
    }
  }

  // Hands `finish` each row's number, and its sums for the two strips.
  template <class Finish>
  void multiply(const char* band, int64_t rows, const Panel& panel, Finish finish) const {
    alignas(64) float sums[kBandRows][kPanel];
    memset(sums, 0, rows * sizeof sums[0]);
    const Inputs* inputs = reinterpret_cast<const Inputs*>(band);
    if (kNibbles && rows <= 2)
      accumulate_few(inputs, rows, panel, sums[0]);
    else
      accumulate(inputs, rows, panel, sums[0]);
    for (int64_t row = 0; row < rows; row++) finish(row, sums[row], sums[row] + kBlock);
  }

 private:
  // Hands `use` each chunk's inputs, its codes and its group.
  template <class Use>
  [[gnu::always_inline]] void each_chunk(const Inputs* inputs, int64_t rows, const Panel& panel, Use use) const {
    const char* codes = panel.block(0, 0);
    const char* ahead = codes + kStreamLookaheadBytes;
    const int64_t lines = ceil_div(matrix.panel_bytes, chunks * kCacheLine);
    Lookahead lookahead{ahead, ahead + matrix.panel_bytes, lines, streams_past_caches};
    const int64_t group_chunks = matrix.quantization.group_size / kChunk;
    for (int64_t chunk = 0, group = 0; chunk < chunks; chunk++, inputs += rows, codes += 4 * Codes::kBlockBytes) {
      group += chunk == (group + 1) * group_chunks;
      lookahead.advance();
      use(inputs, codes, group);
    }
  }

  [[gnu::noinline]] void accumulate(const Inputs* band, int64_t rows, const Panel& panel,
                                    float* __restrict sums) const {
    each_chunk(band, rows, panel, [&](const Inputs* inputs, const char* codes, int64_t group) {
      for (int column = 0; column < kPanel; column += kVectors * kLanes) {
        WeightQuads weights;
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; v++) {
          unpack(codes, panel, group, column + v * kLanes, weights.quads[v]);
          weights.scales[v] = panel.scales(group, column + v * kLanes);
        }
        int64_t row = 0;
        for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce)
          add_products<kRowsAtOnce>(weights, inputs + row, sums + row * kPanel + column);
        for (; row < rows; row++) add_products<1>(weights, inputs + row, sums + row * kPanel + column);
      }
    });
  }

  void accumulate_few(const Inputs* band, int64_t rows, const Panel& panel, float* sums) const {
    if constexpr (kNibbles) {
      if (matrix.quantization.zeros_offset)
        rows == 1 ? accumulate_few<1, true>(band, panel, sums) : accumulate_few<2, true>(band, panel, sums);
      else
        rows == 1 ? accumulate_few<1, false>(band, panel, sums) : accumulate_few<2, false>(band, panel, sums);
    }
  }

  // The dot products are exact, and they are scaled as in `add_products`, so the bits are the same.
  template <int Rows, bool HasZeros>
  [[gnu::noinline]] void accumulate_few(const Inputs* band, const Panel& panel, float* __restrict sums) const {
    constexpr int kAtOnce = kPanel / kLanes < 4 / Rows ? kPanel / kLanes : 4 / Rows;  // vectors of columns
    const Bytes table = levels;
    each_chunk(band, Rows, panel, [&](const Inputs* inputs, const char* codes, int64_t group) {
#pragma GCC unroll 1  // or the inputs of all the quads are kept for the next turn
      for (int first = 0; first < kPanel; first += kAtOnce * kLanes) {
        Ints dots[Rows][kAtOnce];
        Bytes zeros[kAtOnce];
        const auto each = [&](auto use) __attribute__((always_inline)) {
#pragma GCC unroll 4
          for (int i = 0; i < Rows * kAtOnce; i++) use(i % Rows, i / Rows, first + i / Rows * kLanes);
        };
        each([&](int row, int v, int column) {
          dots[row][v] = Ints{} + (kWeightOffset ? inputs[row].correction : 0);
          zeros[v] = HasZeros ? (Bytes)(panel.zeros(group, column) * 0x01010101) : Bytes{};
        });
#pragma GCC unroll 8
        for (int quad = 0; quad < kQuads; quad++)
          each([&](int row, int v, int column) __attribute__((always_inline)) {
            const Bytes weights = look_up(table, nibbles(codes, column, quad)) - zeros[v];
            dots[row][v] = settled(dot_with_shared(dots[row][v], weights, (Bytes)(Bits{} + inputs[row].quads[quad])));
          });
        each([&](int row, int v, int column) {
          add_scaled(dots[row][v], panel.scales(group, column) * inputs[row].scale, sums + row * kPanel + column);
        });
      }
    });
  }

  // A vector of columns' lanes number `i` of a chunk, which has `per_block` in each block.
  [[gnu::always_inline]] static Bits lanes(const char* codes, int column, int i, int per_block) {
    const int block = i / per_block * 2 + column / kBlock;
    return load<Bits>(codes + block * Codes::kBlockBytes + (i % per_block * kBlock + column % kBlock) * 4);
  }

  [[gnu::always_inline]] static Bytes nibbles(const char* codes, int column, int quad) {
    return (Bytes)((lanes(codes, column, quad / 2, 2) >> quad % 2 * 4) & 0x0f0f0f0f);
  }

  [[gnu::always_inline]] static void add_scaled(Ints dots, Vec scale, float* sum) {
    store(sum, multiply_add(__builtin_convertvector(dots, Vec), scale, load(sum)));
  }

  [[gnu::always_inline]] void unpack(const char* codes, const Panel& panel, int64_t group, int column,
                                     Bytes (&quads)[kQuads]) const {
    if constexpr (kNibbles) {
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; quad++) quads[quad] = look_up(levels, nibbles(codes, column, quad));
      if (!matrix.quantization.zeros_offset) return;
      const Bytes zeros = (Bytes)(panel.zeros(group, column) * 0x01010101);
#pragma GCC unroll 8
      for (Bytes& quad : quads) quad -= zeros;
    } else {
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; quad++) quads[quad] = (Bytes)lanes(codes, column, quad, 4) ^ kWeightOffset;
    }
  }

  template <int Rows>
  [[gnu::always_inline]] static void add_products(const WeightQuads& weights, const Inputs* inputs, float* sums) {
    Ints dots[Rows][kVectors];
    const auto each = [&](auto use) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int i = 0; i < Rows * kVectors; i++) use(i / kVectors, i % kVectors);
    };
#if defined(STOKER_I8MM)
    if constexpr (Rows % 2 == 0) {
      each([&](int row, int v) {
        if (row % 2 == 0)
          dot_two_rows(weights.quads[v], inputs[row].quads, inputs[row + 1].quads, dots[row][v], dots[row + 1][v]);
      });
    } else
#endif
    {
      each([&](int row, int v) { dots[row][v] = Ints{} + (kWeightOffset ? inputs[row].correction : 0); });
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; quad++)
        each([&](int row, int v) {
          dots[row][v] = dot(dots[row][v], weights.quads[v][quad], (Bytes)(Bits{} + inputs[row].quads[quad]));
        });
    }
    each([&](int row, int v) {
      add_scaled(dots[row][v], weights.scales[v] * inputs[row].scale, sums + row * kPanel + v * kLanes);
    });
  }

  const Matrix& matrix;
  const int64_t chunks;
  Bytes levels{};  // of the sixteen 4-bit codes
};

}  // namespace
}  // namespace stoker
