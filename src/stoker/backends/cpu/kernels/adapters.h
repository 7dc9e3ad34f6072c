// LoRA within the linear layer that it adds to. As ops of their own, its two products would read the
// layer's input and its result again for the sake of a few multiplications.
//
// The first product takes a tile of one adapter's rows while they are being prepared. The second
// takes one panel's columns, and rows of any adapters. Each row's sums are its own, in order of depth.
#pragma once

#include "panel.h"
#include "tile.h"
#include "worker.h"

namespace stoker {
namespace {

class Adapters {
  static constexpr int kUpRows = 4;  // at a time, so that their sums hide each other's latency

 public:
  struct Tile {
    int64_t expert, count;  // -1 for rows without an adapter
    const int32_t* rows;
  };

  Adapters(const AdapterSlots& slots, int64_t rows, Carver& shared, Carver& own)
      : slots(slots), routing(slots.routing), blocks(ceil_div(slots.down.depth, kBlock)),
        inputs(own.take<float>(blocks * kTileBlock)), lows(shared.take<float>(rows * slots.down.num_panels * kBlock)) {}

  bool in_use() const { return slots.num_terms && routing.starts[1] < routing.starts[routing.num_experts]; }

  int64_t num_tiles() const {
    int64_t count = 0;
    for (int64_t slot = 0; slot < routing.num_experts; slot++) count += ceil_div(rows_of(slot), kTileRows);
    return count;
  }

  Tile tile(int64_t number) const {
    int64_t slot = 0, first = number * kTileRows;
    for (; first >= rows_of(slot); slot++) first -= round_up(rows_of(slot), kTileRows);
    if (slot) prefetch(strip_of(slots.down, slot - 1, 0), kStreamLookaheadBytes);
    return {slot - 1, lesser<int64_t>(kTileRows, rows_of(slot) - first), routing.slots + routing.starts[slot] + first};
  }

  // `x` is padded with zeros.
  [[gnu::noinline]] void prepare(const float* x, int64_t row_in_tile) const {
    with_format(slots.down.element, [&]<class Format>(Format) {
      auto* to = static_cast<typename Format::Input*>(inputs) + tile_offset(row_in_tile, 0);
      for (const float* end = x + blocks * kBlock; x < end; x += kBlock, to += kTileBlock)
        for (int i = 0; i < kBlock; i += kLanes) Format::store_inputs(to + i, load(x + i));
    });
  }

  // A whole tile of one strip takes no longer than a single row, which waits for its own sums.
  [[gnu::noinline]] void multiply_down(const Tile& tile) const {
    with_format(slots.down.element, [&]<class Format>(Format) {
      using Input = typename Format::Input;
      const int64_t count = slots.down.num_panels;
      const char *first = strip_of(slots.down, tile.expert, 0), *end = strip_of(slots.down, tile.expert, count);
      Lookahead lookahead{first + kStreamLookaheadBytes, end, Format::kBlockBytes / kCacheLine};
      for (int64_t strip = 0; strip < count; strip++) {
        alignas(64) float sums[kTileBlock];
        const Strips weights{strip_of(slots.down, tile.expert, strip), 0, Format::kBlockBytes, nullptr, blocks};
        multiply_strips<Format, kTileRows, 1>(static_cast<Input*>(inputs), weights, 0, false, sums, lookahead);
        for (int64_t row = 0; row < tile.count; row++) {
          Input* low = static_cast<Input*>(lows) + (tile.rows[row] * count + strip) * kBlock;
          for (int i = 0; i < kBlock; i += kLanes) Format::store_inputs(low + i, load(sums + row * kBlock + i));
        }
      }
    });
  }

  // Asks memory for what `multiply_up` will read.
  [[gnu::noinline]] void prefetch_up(int64_t panel) const {
    for (int64_t slot = 1; slot < routing.num_experts; slot++)
      if (rows_of(slot)) prefetch(strip_of(slots.up, slot - 1, 2 * panel), 2 * slots.up.panel_bytes);
  }

  // Writes [2 strips][count][16]: what each row's adapter adds to this panel, or zeros.
  [[gnu::noinline]] void multiply_up(int64_t panel, int64_t first_row, int64_t count, float* out) const {
    with_format(slots.up.element, [&]<class Format>(Format) {
      for (int half = 0; half < 2; half++) strip_up<Format>(2 * panel + half, first_row, count, out + half * count * kBlock);
    });
  }

 private:
  int64_t rows_of(int64_t slot) const { return routing.starts[slot + 1] - routing.starts[slot]; }

  static const char* strip_of(const Matrix& matrix, int64_t expert, int64_t strip) {
    return matrix.data + (expert * matrix.num_panels + strip) * matrix.panel_bytes;
  }

  static void prefetch(const char* from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(from + at, 0, 2);
    asm volatile("");  // or GCC drops the calls of a function that only prefetches
  }

  const AdapterTerm* term_of(int64_t strip) const {
    for (const AdapterTerm* term = slots.terms; term < slots.terms + slots.num_terms; term++)
      if (strip >= term->first_strip && strip < term->end_strip && (strip - term->first_strip) % term->strip_step == 0)
        return term;
    return nullptr;
  }

  template <class Format>
  void strip_up(int64_t strip, int64_t first_row, int64_t count, float* out) const {
    const AdapterTerm* term = term_of(strip);
    if (!term) return void(memset(out, 0, count * kBlock * sizeof(float)));
    using Input = typename Format::Input;
    const int64_t low_stride = slots.down.num_panels * kBlock, rank = slots.up.depth;
    const int64_t expert_bytes = slots.up.num_panels * slots.up.panel_bytes;
    const char* const first = strip_of(slots.up, 0, strip);
    const int32_t* const slot = routing.experts + first_row;
    const Input* const first_low = static_cast<Input*>(lows) + first_row * low_stride + term->first_low * kBlock;
    const auto each_row = [](auto use) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int i = 0; i < kUpRows; i++)
#pragma GCC unroll 4
        for (int v = 0; v < kStripVectors; v++) use(i, v);
    };
    for (int64_t start = 0; start < count; start += kUpRows) {
      // The last row stands in for those past it, and the sums of a row with no adapter are dropped.
      const auto row = [&](int i) { return lesser(start + i, count - 1); };
      const char* block[kUpRows];
      const Input* low[kUpRows];
      Vec sums[kUpRows][kStripVectors];
      each_row([&](int i, int v) {
        block[i] = first + greater(slot[row(i)] - 1, 0) * expert_bytes, low[i] = first_low + row(i) * low_stride;
        sums[i][v] = Vec{};
      });
      for (int64_t depth = 0, at = 0; depth < rank; depth += kBlock, at += Format::kBlockBytes)
#pragma GCC unroll 16
        for (int step = 0; step < kBlock; step += Format::kInputsPerStep)
          each_row([&](int i, int v) __attribute__((always_inline)) {
            const auto weights = Format::weights(block[i] + at, step, v * kLanes);
            sums[i][v] = Format::accumulate(sums[i][v], weights, Format::broadcast(low[i] + depth + step));
          });
      each_row([&](int i, int v) { store(out + row(i) * kBlock + v * kLanes, slot[row(i)] ? sums[i][v] : Vec{}); });
    }
  }

  const AdapterSlots& slots;
  const Routing& routing;
  const int64_t blocks;
  void* const inputs;  // one tile; like the next, of the format's type for inputs
  void* const lows;    // [row][strip of `down`][16]
};

}  // namespace
}  // namespace stoker
