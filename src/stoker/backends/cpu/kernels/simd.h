// Vectors of the width that this build's instruction set has, and arithmetic on them.
//
// The kernels are compiled once for each instruction set, so all their code is in unnamed
// namespaces: the linker must never pick one build's copy of a function for another. They are
// compiled with -ffp-contract=off, so a sum rounds as it is written wherever it is inlined.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(STOKER_AVX512_BF16) || defined(STOKER_AVX2)
#include <immintrin.h>
#endif

namespace stoker {
namespace {

// A tile's sums leave enough registers free for its weights and one input.
#if defined(STOKER_AVX512_BF16)
constexpr int kLanes = 16, kSumRegisters = 24, kTileRows = 12;
#elif defined(STOKER_AVX2)
constexpr int kLanes = 8, kSumRegisters = 12, kTileRows = 6;
#else
constexpr int kLanes = 4, kSumRegisters = 8, kTileRows = 2;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;

template <class T>
T lesser(T a, T b) { return b < a ? b : a; }
template <class T>
T greater(T a, T b) { return b > a ? b : a; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T = Vec>
T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) { memcpy(to, &value, sizeof value); }

template <class To, class From>
To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

inline Vec splat(float value) { return value - Vec{}; }

inline Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// A vector whose lanes from `count` on are zero.
inline Vec load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  return lane_numbers() < int32_t(count) ? load(from) : Vec{};
}

inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(STOKER_AVX512_BF16)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(STOKER_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Folds the lanes pairwise, in one fixed order.
template <class V, class Fold>
auto fold_lanes(V vector, Fold fold) {
  decltype(+vector[0]) lanes[kLanes];
  store(lanes, vector);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < half; i++) lanes[i] = fold(lanes[i], lanes[i + half]);
  return lanes[0];
}

template <class V>
auto sum_lanes(V vector) { return fold_lanes(vector, [](auto a, auto b) { return a + b; }); }
inline float max_lane(Vec vector) { return fold_lanes(vector, greater<float>); }

inline bool any(Ints mask) {
  uint64_t words[kLanes / 2], all = 0;
  store(words, mask);
  for (uint64_t word : words) all |= word;
  return all != 0;
}

// 2^x to within two units in the last place. Exactly 0 below -126, and NaN stays NaN.
inline Vec exp2(Vec x) {
  const Vec bounded = lesser(x, splat(126));
  const Vec magic = splat(12582912.f + 127);  // adding it leaves round(x) + 127 in the low bits
  const Vec shifted = bounded + magic, fraction = bounded - (shifted - magic);
  Vec series = splat(1.54035304e-4f);  // the terms are ln(2)^n / n!
  constexpr float terms[] = {1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, kLn2, 1};
#pragma GCC unroll 6
  for (float term : terms) series = multiply_add(series, fraction, splat(term));
  return x < -126.f ? Vec{} : series * bit_cast<Vec>(bit_cast<Bits>(shifted) << 23);
}

inline Vec exp(Vec x) { return exp2(x * kLog2E); }

// For positive normal numbers: x = m * 2^e with m near 1, and ln(m) = 2 atanh((m - 1) / (m + 1)).
inline Vec log(Vec x) {
  const Ints exponent = (bit_cast<Ints>(x) - 0x3f3504f3) >> 23;
  const Vec m = bit_cast<Vec>(bit_cast<Bits>(x) - (bit_cast<Bits>(exponent) << 23));
  const Vec s = (m - 1.f) / (m + 1.f), square = s * s;
  Vec series = splat(2.f / 9);
  constexpr float terms[] = {2.f / 7, 2.f / 5, 2.f / 3, 2};
#pragma GCC unroll 4
  for (float term : terms) series = multiply_add(series, square, splat(term));
  return multiply_add(__builtin_convertvector(exponent, Vec), splat(kLn2), series * s);
}

// The 16-bit types. Narrowing rounds to nearest, ties to even.

inline Vec from_bfloat16(Halves halves) {
  return bit_cast<Vec>(__builtin_convertvector(halves, Bits) << 16);
}

inline Halves to_bfloat16(Vec x) {
#if defined(STOKER_AVX512_BF16)
  return bit_cast<Halves>(_mm512_cvtneps_pbh(x));
#else
  const Bits bits = bit_cast<Bits>(x), rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Bits{} + 0x7fc0, Halves);
#endif
}

inline Vec from_float16(Halves halves) {
#if defined(STOKER_AVX512_BF16)
  return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(halves));
#elif defined(STOKER_AVX2)
  return _mm256_cvtph_ps(bit_cast<__m128i>(halves));
#else
  const Bits bits = __builtin_convertvector(halves, Bits);
  const Ints size = bit_cast<Ints>(bits & 0x7fff);
  const Vec subnormal = __builtin_convertvector(size, Vec) * 0x1p-24f;
  const Ints normal = (size << 13) + (112 << 23), infinite = (size << 13) | 0x7f800000;
  const Ints result = size < 0x400 ? bit_cast<Ints>(subnormal) : size < 0x7c00 ? normal : infinite;
  return bit_cast<Vec>(bit_cast<Bits>(result) | (bits & 0x8000) << 16);
#endif
}

inline Halves to_float16(Vec x) {
#if defined(STOKER_AVX512_BF16)
  return bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(STOKER_AVX2)
  return bit_cast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits bits = bit_cast<Bits>(x), size = bits & 0x7fffffff;
  // Adding 0.5 rounds to a multiple of 2^-24, which is float16's spacing below 2^-14.
  const Bits subnormal = bit_cast<Bits>(bit_cast<Vec>(size) + 0.5f) - 0x3f000000;
  const Bits normal = lesser((size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13, Bits{} + 0x7c00);
  const Bits result = size < (113 << 23) ? subnormal : x == x ? normal : Bits{} + 0x7e00;
  return __builtin_convertvector(result | ((bits >> 16) & 0x8000), Halves);
#endif
}

}  // namespace
}  // namespace stoker
