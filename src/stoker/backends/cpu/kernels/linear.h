// Linear layers, with the norm before them and the bias, gate and residual after them.
#pragma once

#include "tile.h"
#include "worker.h"

namespace stoker {
namespace {

// A task is one panel times one band of rows. The band's inputs stay in L2 from panel to panel,
// and a slice of the panel stays in L1 from tile to tile. Neither size changes any sum's order.
constexpr int64_t kBandTiles = 96 / kTileRows;
constexpr int64_t kSliceBlocks = 16;
constexpr int64_t kStreamLookaheadBytes = 4096;

inline Vec gated(Vec gate, Vec value) { return gate / (1.f + exp(-gate)) * value; }

template <class Format>
class Linear {
  using Input = typename Format::Input;
  static constexpr int64_t kPairBytes = 2 * Format::kBlockBytes;

 public:
  Linear(const LinearOp& op, int64_t rows)
      : op(op), rows(rows), tiles(ceil_div(rows, kTileRows)), blocks(ceil_div(op.matrix.depth, kBlock)) {}

  Scratch scratch_bytes() const {
    const int64_t tile_bytes = round_up(blocks * kTileBlock * sizeof(Input), kCacheLine);
    return {tiles * tile_bytes, tile_bytes};
  }

  void run(const Worker& worker) const {
    // One tile is quicker for every thread to prepare for itself than to meet at a barrier for.
    Input* inputs = reinterpret_cast<Input*>(tiles == 1 ? worker.own : worker.shared);
    if (tiles == 1)
      prepare(0, inputs);
    else
      worker.for_each(tiles, [&](int64_t tile) { prepare(tile, inputs); });

    const int64_t panels = op.matrix.num_panels, bands = ceil_div(tiles, kBandTiles);
    worker.for_each(bands * panels, [&](int64_t task) {
      const int64_t band = task / panels;
      multiply(inputs, task % panels, tiles * band / bands, tiles * (band + 1) / bands);
    });
  }

 private:
  // Rows are spread evenly, since a last tile of one or two rows would run at a fraction of the rate.
  int64_t first_row(int64_t tile) const { return uint32_t(rows * tile) / uint32_t(tiles); }
  int64_t rows_in(int64_t tile) const { return first_row(tile + 1) - first_row(tile); }

  void prepare(int64_t tile, Input* inputs) const {
    inputs += tile * blocks * kTileBlock;
    for (int64_t row = 0; row < rows_in(tile); row++)
      normalise(row_of(op.in, first_row(tile) + row), op.in.width, op.norm,
                [&](int64_t i, Vec value) { Format::store_inputs(inputs + tile_offset(row, i), value); });
  }

  void multiply(const Input* inputs, int64_t panel, int64_t begin, int64_t end) const {
    alignas(64) float sums[kBandTiles][2 * kTileBlock];
    const char* weights = block_of<Format>(op.matrix, 2 * panel, 0);
    const int64_t passes = (end - begin) * passes_per_tile(rows / tiles);
    const int64_t slice = passes == 1 ? blocks : kSliceBlocks;
    // Weights are read in order of address, so what comes next is simply further on.
    const char* ahead = weights + (passes == 1 ? kStreamLookaheadBytes : slice * kPairBytes);
    Lookahead lookahead{ahead, ahead + blocks * kPairBytes, ceil_div(kPairBytes / kCacheLine, passes)};

    for (int64_t block = 0; block < blocks; block += slice) {
      const Strips strips{weights + block * kPairBytes, Format::kBlockBytes, kPairBytes, nullptr,
                          lesser(slice, blocks - block)};
      for (int64_t tile = begin; tile < end; tile++)
        multiply_tile<Format>(rows_in(tile), inputs + (tile * blocks + block) * kTileBlock, strips,
                              block > 0, sums[tile - begin], lookahead);
    }
    for (int64_t tile = begin; tile < end; tile++) finish(sums[tile - begin], panel, tile);
  }

  void finish(const float* sums, int64_t panel, int64_t tile) const {
    const int64_t width = op.gate == Gate::none ? 2 * kBlock : kBlock, first = first_row(tile);
    for (int64_t row = 0, count = rows_in(tile); row < count; row++) {
      const auto column = [&](int i) {
        const Vec sum = load(sums + tile_offset(row, i));
        return op.bias ? sum + load(op.bias + panel * 2 * kBlock + i) : sum;
      };
      for (int i = 0; i < width; i += kLanes) {
        Vec value = op.gate == Gate::none ? column(i) : gated(column(i), column(kBlock + i));
        if (op.residual.data) value += load(row_of(op.residual, first + row) + panel * width + i);
        store(row_of(op.out, first + row) + panel * width + i, value);
      }
    }
  }

  const LinearOp& op;
  const int64_t rows, tiles, blocks;
};

inline Scratch scratch_bytes(const LinearOp& op, const Step& largest) {
  return with_format(op.matrix.element, [&]<class Format>(Format) {
    return Linear<Format>(op, largest.num_tokens).scratch_bytes();
  });
}

inline void run(const LinearOp& op, const Worker& worker) {
  if (const int64_t rows = worker.count(op.in))
    with_format(op.matrix.element, [&]<class Format>(Format) { Linear<Format>(op, rows).run(worker); });
}

}  // namespace
}  // namespace stoker
