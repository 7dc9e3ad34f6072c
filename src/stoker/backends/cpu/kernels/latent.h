// The scores of latent attention, whose keys are also its values.
//
// The cache has them once, laid out as values, so a vector holds several features of one token. A
// score is then summed in each lane and last across the lanes, in one order for any row and token.
#pragma once

#include <type_traits>

#include "tile.h"

namespace stoker {
namespace {

// The same layout, read as float32. A paired product would add two tokens together.
template <class Format>
struct Unpaired : std::type_identity<Format> {};
#if defined(STOKER_BF16)
template <>
struct Unpaired<BFloat16> : std::type_identity<WidenedBFloat16> {};
template <int Mantissa>
struct Unpaired<Float8<Mantissa>> : std::type_identity<WidenedFloat8<Mantissa>> {};
#endif

// A tile of queries times the 16 tokens of one page, two tokens at a time.
template <class Format, int Rows = kTileRows>
[[gnu::noinline]] void score_latents(int64_t rows, const float* queries, const char* page, int64_t blocks,
                                     float* scores) {
  if constexpr (Rows > 1)
    if (rows < Rows) return score_latents<Format, Rows - 1>(rows, queries, page, blocks, scores);
  for (int token = 0; token < kBlock; token += 2) {
    Vec sums[Rows][2]{};
    const char* pair = page + Format::offset(token, 0);
    const float* const end = queries + blocks * kTileBlock;
    for (const float* query = queries; query < end; query += kTileBlock, pair += Format::kBlockBytes)
#pragma GCC unroll 4
      for (int column = 0; column < kBlock; column += kLanes) {
        const Vec keys[2] = {Format::weights(pair, 0, column), Format::weights(pair, 1, column)};
#pragma GCC unroll 12
        for (int row = 0; row < Rows; row++) {
          Vec x = load(query + row * kBlock + column);
#if defined(STOKER_AVX2)
          asm("" : "+x"(x));  // or GCC loads it once for each key
#endif
          sums[row][0] = multiply_add(x, keys[0], sums[row][0]);
          sums[row][1] = multiply_add(x, keys[1], sums[row][1]);
        }
      }
#pragma GCC unroll 24
    for (int i = 0; i < 2 * Rows; i++) scores[i / 2 * kBlock + token + i % 2] = sum_lanes(sums[i / 2][i % 2]);
  }
}

}  // namespace
}  // namespace stoker
