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

// Lane `i` is the sum of the lanes of `vectors[i]`, each added in the same order.
inline Vec sum_each(const Vec* vectors) {
#if defined(STOKER_AVX2)
  const auto twos = [](Vec a, Vec b) -> Vec { return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd); };
  const auto fours = [&](const Vec* x) { return twos(twos(x[0], x[1]), twos(x[2], x[3])); };
  const Vec low = fours(vectors), high = fours(vectors + 4);
  return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
#else
  Vec sums;
  for (int i = 0; i < kLanes; i++) sums[i] = sum_lanes(vectors[i]);
  return sums;
#endif
}

// A tile of queries times the 16 tokens of one page, two tokens at a time. Their lines are a block
// apart, which the processor does not foresee, so each pair fetches the following one.
template <class Format, int Rows = kTileRows>
[[gnu::noinline]] void score_latents(int64_t rows, const float* queries, const char* page, const char* next,
                                     int64_t blocks, float* scores) {
  if constexpr (Rows > 1)
    if (rows < Rows) return score_latents<Format, Rows - 1>(rows, queries, page, next, blocks, scores);
  Vec by_lane[Rows * kBlock];
  for (int token = 0; token < kBlock; token += 2) {
    Vec sums[Rows][2]{};
    const char* pair = page + Format::offset(token, 0);
    const float* const end = queries + blocks * kTileBlock;
    const int64_t ahead = token + 2 < kBlock ? Format::offset(2, 0) : next - pair;
    for (const float* query = queries; query < end; query += kTileBlock, pair += Format::kBlockBytes) {
      __builtin_prefetch(pair + ahead, 0, 3);
#pragma GCC unroll 4
      for (int column = 0; column < kBlock; column += kLanes) {
        const Vec keys[2] = {Format::weights(pair, 0, column), Format::weights(pair, 1, column)};
#pragma GCC unroll 24
        for (int i = 0; i < 2 * Rows; i++) {
          const Vec x = load(query + i / 2 * kBlock + column);
#if defined(STOKER_AVX2)  // in place, or GCC moves the sums about
          asm("vfmadd231ps %2, %1, %0" : "+x"(sums[i / 2][i % 2]) : "x"(x), "x"(keys[i % 2]));
#else
          sums[i / 2][i % 2] = multiply_add(x, keys[i % 2], sums[i / 2][i % 2]);
#endif
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < 2 * Rows; i++) by_lane[i / 2 * kBlock + token + i % 2] = sums[i / 2][i % 2];
  }
  for (int i = 0; i < Rows * kBlock; i += kLanes) store(scores + i, sum_each(by_lane + i));
}

}  // namespace
}  // namespace stoker
