// Vectors of bytes, four to a lane, and their dot product. It is exact on every instruction set.
#pragma once

#include "simd.h"

namespace stoker {
namespace {

using Bytes = Vector<uint8_t, 4 * kLanes>;

// VNNI multiplies unsigned by signed, so there the weights come with 128 added.
#if defined(STOKER_VNNI)
constexpr int kWeightOffset = 128;
#else
constexpr int kWeightOffset = 0;
#endif

// Adds each lane's four products to its sum. No input may be -128.
[[gnu::always_inline]] inline Ints dot(Ints sum, Bytes weights, Bytes inputs) {
#if defined(STOKER_VNNI) && defined(STOKER_AVX512)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#elif defined(STOKER_VNNI)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs);
#elif defined(STOKER_AVX512)
  // With the weights' signs moved to the inputs, two products cannot overflow 16 bits.
  const __m512i w = (__m512i)weights, x = (__m512i)inputs;
  const __m512i flipped = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), flipped);
  return sum + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(STOKER_AVX2)
  const __m256i w = (__m256i)weights;
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)inputs, w));
  return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#else
  using Shorts = Vector<int16_t, 2 * kLanes>;
  using Words = Vector<uint16_t, 2 * kLanes>;
  const auto even = [](Bytes x) { return (Shorts)((Words)x << 8) >> 8; };
  const auto odd = [](Bytes x) { return (Shorts)x >> 8; };
  const Bits pairs = (Bits)(even(weights) * even(inputs) + odd(weights) * odd(inputs));
  return sum + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
}

// `table` repeats its sixteen bytes, and each index is below sixteen.
[[gnu::always_inline]] inline Bytes look_up(Bytes table, Bytes index) {
#if defined(STOKER_AVX512)
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
#elif defined(STOKER_AVX2)
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
#else
  Bytes values;
  for (int i = 0; i < 4 * kLanes; i++) values[i] = table[index[i]];
  return values;
#endif
}

}  // namespace
}  // namespace stoker
