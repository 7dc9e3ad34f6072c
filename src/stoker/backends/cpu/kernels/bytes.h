// Vectors of bytes, four to a lane, and their dot product. It is exact on every instruction set.
#pragma once

#include "simd.h"

namespace stoker {
namespace {

using Bytes = Vector<uint8_t, 4 * kLanes>;
using Words = Vector<uint16_t, 2 * kLanes>;
using Shorts = Vector<int16_t, 2 * kLanes>;

#if defined(STOKER_VNNI) || defined(STOKER_NEON)
constexpr bool kSumsInPairs = false;
#else
constexpr bool kSumsInPairs = true;  // a dot product is two steps, with 16-bit sums in between

// Each half of a lane gets the sum of its two products. The weights are from 0 to 128.
[[gnu::always_inline]] inline Words pair_products(Bytes weights, Bytes inputs) {
#if defined(STOKER_AVX512)
  return (Words)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
#elif defined(STOKER_AVX2)
  return (Words)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
#else
  const Shorts even = (Shorts)((Words)inputs << 8) >> 8, odd = (Shorts)inputs >> 8;
  return ((Words)weights & 0xff) * (Words)even + ((Words)weights >> 8) * (Words)odd;
#endif
}
#endif

// Whether `dot_of_pairs` is one instruction that such a dot product needs anyway.
#if defined(STOKER_AVX512) || defined(STOKER_AVX2)
constexpr bool kScalesPairs = kSumsInPairs;
#else
constexpr bool kScalesPairs = false;
#endif

// The sum of each lane's two products of signed 16-bit halves.
[[gnu::always_inline]] inline Ints dot_of_pairs(Ints a, Ints b) {
#if defined(STOKER_AVX512)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(STOKER_AVX2)
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  const auto low = [](Ints x) { return (Ints)((Bits)x << 16) >> 16; };
  return low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// What `narrow_dots` has summed, in 32 bits.
[[gnu::always_inline]] inline Ints widened(Ints sum) {
  return kSumsInPairs ? dot_of_pairs(sum, Ints{} + 0x10001) : sum;
}

// A vector of int8, each in the high byte of both halves of its lane.
[[gnu::always_inline]] inline Shorts in_high_bytes(const char* bytes) {
#if defined(STOKER_AVX2)
  const Bits places = (Bits)lane_numbers() * 0x01000100 + 0x00800080;
  return (Shorts)_mm256_shuffle_epi8(_mm256_set1_epi64x(load<int64_t>(bytes)), (__m256i)places);
#else
  const Bits wide = zero_extend(load<Octets>(bytes));
  return (Shorts)(wide << 8 | wide << 24);
#endif
}

// VNNI multiplies unsigned by signed, so there the weights come with 128 added.
#if defined(STOKER_VNNI)
constexpr int kWeightOffset = 128;
#else
constexpr int kWeightOffset = 0;
#endif

// Adds each lane's four products to its sum. An input of -128 gives an arbitrary result.
[[gnu::always_inline]] inline Ints dot(Ints sum, Bytes weights, Bytes inputs) {
#if defined(STOKER_VNNI) && defined(STOKER_AVX512)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#elif defined(STOKER_VNNI)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs);
#elif defined(STOKER_AVX512)
  // With the weights' signs moved to the inputs, two products cannot overflow 16 bits.
  const __m512i w = (__m512i)weights, x = (__m512i)inputs;
  const __m512i flipped = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
  return sum + widened((Ints)pair_products((Bytes)_mm512_abs_epi8(w), (Bytes)flipped));
#elif defined(STOKER_AVX2)
  const __m256i w = (__m256i)weights;
  return sum + widened((Ints)pair_products((Bytes)_mm256_abs_epi8(w), (Bytes)_mm256_sign_epi8((__m256i)inputs, w)));
#elif defined(STOKER_DOTPROD)
  return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs);
#elif defined(STOKER_NEON)
  const int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
  return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)));
#else
  const auto even = [](Bytes x) { return (Shorts)((Words)x << 8) >> 8; };
  const auto odd = [](Bytes x) { return (Shorts)x >> 8; };
  return sum + widened((Ints)((Words)(even(weights) * even(inputs)) + (Words)(odd(weights) * odd(inputs))));
#endif
}

// The same where the inputs meet several weights, of which none is -128. Without VNNI, x86 must
// take the sizes of `dot`'s first factor, and so does that once for all.
[[gnu::always_inline]] inline Ints dot_with_shared(Ints sum, Bytes weights, Bytes inputs) {
  return kWeightOffset ? dot(sum, weights, inputs) : dot(sum, inputs, weights);
}

#if defined(STOKER_AVX2) && !defined(STOKER_VNNI)
// Weights that many inputs meet. AVX2 negates bytes only in the pipes that multiply, but inverts them
// in any. An inverted input is one less than a negated one, so a sum starts at `shortfall`.
struct SplitWeights {
  Bytes sizes, signs;

  SplitWeights() = default;
  SplitWeights(Bytes weights) : sizes((Bytes)_mm256_abs_epi8((__m256i)weights)), signs((Bytes)(weights > 127)) {}
};

inline Words shortfall(const SplitWeights& weights) { return -pair_products(weights.sizes, weights.signs); }

[[gnu::always_inline]] inline Ints dot(Ints sum, const SplitWeights& weights, Bytes inputs) {
  return sum + widened((Ints)pair_products(weights.sizes, inputs ^ weights.signs));
}
#else
using SplitWeights = Bytes;
#endif

inline Words shortfall(Bytes) { return Words{}; }

// Has a sum computed by this point. Or the compiler reorders exact sums, and spills their terms.
[[gnu::always_inline]] inline Ints settled(Ints sum) {
#if defined(STOKER_AVX512) || defined(STOKER_AVX2)
  asm volatile("" : "+v"(sum));
#elif defined(STOKER_NEON)
  asm volatile("" : "+w"(sum));
#endif
  return sum;
}

// The size of the levels times the number of inputs that `narrow_dots` may sum: half of those inputs
// meet in 16 bits, and 256 * 127 fits.
constexpr int kNarrowReach = 512;

// `dot` of several vectors of weights that are small levels, plus a bias that makes them unsigned.
// Without VNNI it takes x86 two instructions instead of four, as the sums stay in 16 bits. They may
// wrap on the way, but come right at the end if they began at `narrow_start`.
template <int Count>
[[gnu::always_inline]] inline void narrow_dots(Ints (&sums)[Count], const Bytes (&weights)[Count], Bytes inputs) {
#if defined(STOKER_VNNI) || defined(STOKER_NEON)
#pragma GCC unroll 4
  for (int i = 0; i < Count; i++) sums[i] = settled(dot(sums[i], weights[i], inputs));
#else
  Ints products[Count];  // first, since Zen then sends fewer additions to the pipes that multiply
#pragma GCC unroll 4
  for (int i = 0; i < Count; i++) products[i] = settled((Ints)pair_products(weights[i], inputs));
#pragma GCC unroll 4
  for (int i = 0; i < Count; i++) sums[i] = settled((Ints)((Words)sums[i] + (Words)products[i]));
#endif
}

// The sum of some inputs, and of those that meet in each half of a lane.
struct InputTotal {
  int16_t low, high;

  // From sums of vectors of inputs, one in each lane.
  explicit InputTotal(Bits totals) {
    const uint32_t both = sum_lanes((lane_numbers() & 2) != 0 ? totals << 16 : totals);
    low = int16_t(both), high = int16_t((both + 0x8000) >> 16);
  }

  int32_t whole() const { return low + high; }

  int32_t narrow_start(int bias) const {
    return kSumsInPairs ? uint16_t(low * -bias) | uint32_t(high * -bias) << 16 : whole() * -bias;
  }
};

#if defined(STOKER_I8MM)
// `dot` over a run of quads, for two rows at once. `smmla` multiplies two rows by two columns over
// two quads, so the operands are regrouped on the way in and the sums on the way out.
template <int Quads, class Weights>
[[gnu::always_inline]] inline void dot_two_rows(Weights weights, const uint32_t (&first)[Quads],
                                                const uint32_t (&second)[Quads], Ints& first_sum, Ints& second_sum) {
  Ints left{}, right{};  // columns 0 and 1 of both rows, and columns 2 and 3
#pragma GCC unroll 4
  for (int quad = 0; quad < Quads; quad += 2) {
    const int8x16_t rows = vcombine_s8(load<int8x8_t>(first + quad), load<int8x8_t>(second + quad));
    left = vmmlaq_s32(left, rows, (int8x16_t)vzip1q_u32((Bits)weights(quad), (Bits)weights(quad + 1)));
    right = vmmlaq_s32(right, rows, (int8x16_t)vzip2q_u32((Bits)weights(quad), (Bits)weights(quad + 1)));
  }
  first_sum += (Ints)vzip1q_s64((int64x2_t)left, (int64x2_t)right);
  second_sum += (Ints)vzip2q_s64((int64x2_t)left, (int64x2_t)right);
}
#endif

// `table` repeats its sixteen bytes, and each index is below sixteen.
[[gnu::always_inline]] inline Bytes look_up(Bytes table, Bytes index) {
#if defined(STOKER_AVX512)
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
#elif defined(STOKER_AVX2)
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
#elif defined(STOKER_NEON)
  return vqtbl1q_u8(table, index);
#else
  Bytes values;
  for (int i = 0; i < 4 * kLanes; i++) values[i] = table[index[i]];
  return values;
#endif
}

}  // namespace
}  // namespace stoker
