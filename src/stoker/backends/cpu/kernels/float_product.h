// A band of rows times a panel, in floating point.
//
// FP8 codes are multiplied as they are, and each slice's sums are scaled. With `Float32`, any
// other matrix is decoded a slice at a time, which is exact and slower. A compressed panel is
// expanded a slice at a time.
#pragma once

#include <type_traits>

#include "compression.h"
#include "finish.h"
#include "tile.h"

namespace stoker {
namespace {

template <class Format>
class FloatProduct {
  using Input = typename Format::Input;
  static constexpr bool kScaled = sizeof(typename Format::Value) == 1;
  static constexpr int64_t kPairBytes = 2 * Format::kBlockBytes;
  // A slice of the panel stays in L1 from tile to tile.
  static constexpr int64_t kSliceBlocks = 16, kDecodedBlocks = 4, kScaledBlocks = 8;
  static constexpr int kStreamedRows = kSumRegisters / (2 * kStripVectors);  // the most in one pass

 public:
  static constexpr int64_t kBandRows = 96, kRowMultiple = kTileRows;

  explicit FloatProduct(const Matrix& matrix) : matrix(matrix), blocks(ceil_div(matrix.depth, kBlock)) {}

  int64_t row_bytes() const { return blocks * kBlock * sizeof(Input); }

  void prepare(const float* x, int64_t row, int64_t rows, char* band) const {
    const Tiles tiles(rows);
    const int64_t tile = tiles.holding(row);
    Input* to = reinterpret_cast<Input*>(band) + tile * blocks * kTileBlock;
    to += tile_offset(row - tiles.first_row(tile), 0);
    for (const float* end = x + blocks * kBlock; x < end; x += kBlock, to += kTileBlock)
      for (int i = 0; i < kBlock; i += kLanes) Format::store_inputs(to + i, load(x + i));
  }

  // Hands `finish` the `Sums` of each tile.
  template <class Finish>
  void multiply(const char* band, int64_t rows, const Panel& panel, Finish finish) const {
    TileSums sums;
    const Tiles tiles(rows);
    if (std::is_same_v<Format, BFloat16> && is_compressed(panel))
      multiply_compressed(reinterpret_cast<const Input*>(band), tiles, panel, sums);
    else
      multiply_plain(reinterpret_cast<const Input*>(band), tiles, panel, sums);
    for (int64_t tile = 0; tile < tiles.count; tile++)
      finish(Sums{tiles.first_row(tile), tiles.rows_in(tile), sums.tiles[tile], kBlock, kTileBlock});
  }

 private:
  // Rows are spread evenly, since a last tile of one or two would run at a fraction of the rate.
  struct Tiles {
    uint32_t rows, count;
    explicit Tiles(int64_t rows) : rows(rows), count(ceil_div(rows, kTileRows)) {}
    int64_t first_row(uint32_t tile) const { return rows * tile / count; }
    int64_t rows_in(uint32_t tile) const { return first_row(tile + 1) - first_row(tile); }
    int64_t holding(uint32_t row) const { return ((row + 1) * count - 1) / rows; }
    int64_t passes() const { return count * passes_per_tile(rows / count); }
  };

  // With one pass over the weights, each block is expanded while the last is still being multiplied.
  struct Expanding {
    static constexpr int64_t gap = BFloat16::kBlockBytes;
    Expander expander;
    char* pair;
    int64_t num_blocks;

    [[gnu::always_inline]] const char* block(int64_t) { return expander.expand_pair(pair), pair; }
  };

  struct alignas(64) TileSums {
    float tiles[kBandRows / kTileRows][2 * kTileBlock];
  };

  void multiply_plain(const Input* inputs, const Tiles& tiles, const Panel& panel, TileSums& sums) const {
    alignas(64) char decoded[kDecodedBlocks * 2 * Float32::kBlockBytes];
    const int64_t passes = tiles.passes(), slice = slice_blocks(passes);
    // Weights are read in order of address, so what comes next is simply further on.
    const char* ahead = panel.block(0, 0) + (passes == 1 ? kStreamLookaheadBytes : slice * kPairBytes);
    const int64_t lines = ceil_div(matrix.panel_bytes, blocks * passes * kCacheLine);
    Lookahead lookahead{ahead, ahead + matrix.panel_bytes, lines, streams_past_caches};
    for (int64_t block = 0; block < blocks; block += slice) {
      const int64_t count = lesser(slice, blocks - block);
      if (decodes()) decode(panel, block, count, decoded);
      const char* weights = decodes() ? decoded : panel.block(block * kBlock, 0);
      multiply_slice(inputs, tiles, panel, weights, block, count, sums, lookahead);
    }
  }

  void multiply_compressed(const Input* inputs, const Tiles& tiles, const Panel& panel, TileSums& sums) const {
    alignas(64) char expanded[kSliceBlocks * 2 * BFloat16::kBlockBytes];
    Expander expander(panel);
    const bool streams = tiles.rows <= kStreamedRows;
    const int64_t passes = streams ? 1 : tiles.passes() + 1, slice = kSliceBlocks;
    const char* ahead = panel.start + (streams ? kStreamLookaheadBytes : slice * kCompressedPairBytes);
    const int64_t bytes = expander.position() - panel.start + blocks * kCompressedPairBytes;
    Lookahead lookahead{ahead, ahead + bytes, ceil_div(bytes, blocks * passes * kCacheLine), streams_past_caches};
    if constexpr (std::is_same_v<Format, BFloat16>)
      if (streams) {
        const Expanding strips{expander, expanded, blocks};
        return multiply_tile<Format, kStreamedRows>(tiles.rows, inputs, strips, false, sums.tiles[0], lookahead);
      }
    for (int64_t block = 0; block < blocks; block += slice) {
      const int64_t count = lesser(slice, blocks - block);
      for (int64_t i = 0; i < count; i++) {
        lookahead.advance();
        expander.expand_pair(expanded + i * 2 * BFloat16::kBlockBytes);
      }
      multiply_slice(inputs, tiles, panel, expanded, block, count, sums, lookahead);
    }
  }

  void multiply_slice(const Input* band, const Tiles& tiles, const Panel& panel, const char* weights,
                      int64_t block, int64_t count, TileSums& sums, Lookahead& lookahead) const {
    const Strips strips{weights, Format::kBlockBytes, kPairBytes, nullptr, count};
    for (int64_t tile = 0; tile < tiles.count; tile++) {
      const Input* inputs = band + (tile * blocks + block) * kTileBlock;
      const int64_t rows = tiles.count == 1 ? tiles.rows : tiles.rows_in(tile);
      if constexpr (kScaled) {
        alignas(64) float unscaled[2 * kTileBlock];
        multiply_tile<Format>(rows, inputs, strips, false, unscaled, lookahead);
        add_scaled(unscaled, rows, panel, block, sums.tiles[tile]);
      } else {
        multiply_tile<Format>(rows, inputs, strips, block > 0, sums.tiles[tile], lookahead);
      }
    }
  }

  bool decodes() const { return std::is_same_v<Format, Float32> && matrix.element != Element::float32; }

  // Only scaling makes the slices part of a sum's order, so then they must not depend on the rows.
  int64_t slice_blocks(int64_t passes) const {
    if constexpr (kScaled) {
      const int64_t group = matrix.quantization.scales.span / kBlock;
      return group >= blocks || group % kScaledBlocks == 0 ? kScaledBlocks : kChunk / kBlock;
    }
    return decodes() ? kDecodedBlocks : passes == 1 ? blocks : kSliceBlocks;
  }

  static void decode(const Panel& panel, int64_t first_block, int64_t count, char* to) {
    for (int64_t block = 0; block < count; block++)
      for (int column = 0; column < kPanel; column += kLanes)
        panel.decode((first_block + block) * kBlock, column, [&](int step, Vec x) {
          char* strip = to + (2 * block + column / kBlock) * Float32::kBlockBytes;
          store(strip + Float32::offset(step, column % kBlock), x);
        });
  }

  void add_scaled(const float* unscaled, int64_t rows, const Panel& panel, int64_t block, float* sums) const {
    for (int column = 0; column < kPanel; column += kLanes) {
      const Vec scales = panel.scales(block * kBlock, column) * Format::kUnit;
      for (int64_t row = 0; row < rows; row++) {
        const int64_t at = tile_offset(row, column);
        store(sums + at, multiply_add(load(unscaled + at), scales, block ? load(sums + at) : Vec{}));
      }
    }
  }

  const Matrix& matrix;
  const int64_t blocks;
};

}  // namespace
}  // namespace stoker
