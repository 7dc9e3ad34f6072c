// Vectors of the width that this build's instruction set has, and arithmetic on them.
//
// The kernels are compiled once for each instruction set, so all their code is in unnamed
// namespaces: the linker must never pick one build's copy of a function for another. They are
// compiled with -ffp-contract=off, so a sum rounds as it is written wherever it is inlined.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(STOKER_AVX512) || defined(STOKER_AVX2)
#include <immintrin.h>
#elif defined(STOKER_NEON)
#include <arm_neon.h>
#endif

namespace stoker {
namespace {

// A tile's sums leave enough registers free for its weights and one input.
#if defined(STOKER_AVX512)
constexpr int kLanes = 16, kSumRegisters = 24, kTileRows = 12;
#elif defined(STOKER_AVX2)
constexpr int kLanes = 8, kSumRegisters = 12, kTileRows = 6;
#elif defined(STOKER_NEON)
constexpr int kLanes = 4, kSumRegisters = 24, kTileRows = 6;
#else
constexpr int kLanes = 4, kSumRegisters = 8, kTileRows = 2;
#endif

template <class T, int Count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Count)));
};
template <class T, int Count = kLanes>
using Vector = typename VectorOf<T, Count>::Type;

using Vec = Vector<float>;
using Ints = Vector<int32_t>;
using Bits = Vector<uint32_t>;
using Halves = Vector<uint16_t>;
using Octets = Vector<uint8_t>;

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

// Stores past the caches, so that the line is not read first. `to` is aligned, and other threads
// may read it after `finish_streaming`. The sanitizers see only plain stores.
inline void stream(float* to, Vec x) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  store(to, x);
#elif defined(STOKER_AVX512)
  _mm512_stream_ps(to, x);
#elif defined(STOKER_AVX2)
  _mm256_stream_ps(to, x);
#else
  store(to, x);
#endif
}

inline void finish_streaming() {
#if defined(STOKER_AVX512) || defined(STOKER_AVX2)
  _mm_sfence();
#endif
}

inline Vec splat(float value) { return value - Vec{}; }

inline Ints lane_numbers() {
  constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Zeroes the lanes from `count` on.
inline Vec first_lanes(Vec x, int64_t count) {
  if (count >= kLanes) return x;
  return lane_numbers() < int32_t(count) ? x : Vec{};
}

inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(STOKER_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(STOKER_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(STOKER_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

inline Vec absolute(Vec x) { return bit_cast<Vec>(bit_cast<Bits>(x) & 0x7fffffff); }

// To the nearest whole number, ties to even. From a size of 2^22 on, and for NaN, it is arbitrary.
inline Ints rounded(Vec x) { return (Ints)(bit_cast<Bits>(x + 0x1.8p23f) - 0x4b400000); }

// Each lane's entry of a table of sixteen. Only the low four bits of an index count.
inline Vec look_up(const float* table, Ints index) {
#if defined(STOKER_AVX512)
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)index, load(table));
#elif defined(STOKER_AVX2)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), (__m256i)index),
                          _mm256_permutevar8x32_ps(load(table + 8), (__m256i)index),
                          (__m256)((Bits)index << 28));
#elif defined(STOKER_NEON)
  const Bits bytes = (Bits)(index & 15) * 0x04040404 + 0x03020100;
  return (Vec)vqtbl4q_u8(load<uint8x16x4_t>(table), (uint8x16_t)bytes);
#else
  Vec values;
  for (int i = 0; i < kLanes; i++) values[i] = table[index[i] & 15];
  return values;
#endif
}

inline Bits zero_extend(Halves x) {
#if defined(STOKER_AVX512)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)x);
#elif defined(STOKER_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#elif defined(STOKER_NEON)
  return vmovl_u16(x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

inline Bits zero_extend(Octets x) {
#if defined(STOKER_AVX512)
  return (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)x);
#elif defined(STOKER_AVX2)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(x)));
#elif defined(STOKER_NEON)
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bit_cast<uint32_t>(x)))));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

inline Ints sign_extend(Octets x) {
#if defined(STOKER_AVX512)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)x);
#elif defined(STOKER_AVX2)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(x)));
#else
  return (Ints)(zero_extend(x) << 24) >> 24;
#endif
}

inline Octets low_bytes(Bits x) {
#if defined(STOKER_AVX512)
  return (Octets)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)x);
#elif defined(STOKER_AVX2)
  const Bits fours = (Bits)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  return bit_cast<Octets>(Vector<uint32_t, 2>{fours[0], fours[4]});
#elif defined(STOKER_NEON)
  return bit_cast<Octets>(((Bits)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)vdupq_n_u32(0x0c080400)))[0]);
#else
  return __builtin_convertvector(x, Octets);
#endif
}

// Folds the upper half of the lanes onto the lower, again and again: one fixed order.
template <class V, class Fold>
auto fold_lanes(V vector, Fold fold) {
  constexpr int kCount = sizeof vector / sizeof vector[0];
  if constexpr (kCount == 2) {
    return fold(+vector[0], +vector[1]);
  } else {
    using Half = Vector<decltype(+vector[0]), kCount / 2>;
    const char* bytes = reinterpret_cast<const char*>(&vector);
    return fold_lanes(fold(load<Half>(bytes), load<Half>(bytes + sizeof(Half))), fold);
  }
}

template <class V>
auto sum_lanes(V vector) { return fold_lanes(vector, [](auto a, auto b) { return a + b; }); }
template <class V>
auto max_lane(V vector) { return fold_lanes(vector, [](auto a, auto b) { return greater(a, b); }); }

inline bool any(Ints mask) {
#if defined(STOKER_AVX512)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(STOKER_AVX2)
  return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
#else
  uint64_t words[kLanes / 2], all = 0;
  store(words, mask);
  for (uint64_t word : words) all |= word;
  return all != 0;
#endif
}

// 2^x, where `power` gives it from -1/2 to 1/2. Exactly 0 far below, and NaN stays NaN.
template <class Power>
Vec scaled_power(Vec x, Power power) {
#if defined(STOKER_AVX512)
  const Vec fraction = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_maskz_scalef_ps(0xffff, power(fraction), x - fraction);
#else
  const Vec bounded = lesser(x, splat(126));
  const Vec magic = splat(12582912.f + 127);  // adding it leaves round(x) + 127 in the low bits
  const Vec shifted = bounded + magic, fraction = bounded - (shifted - magic);
  return x < -126.f ? Vec{} : power(fraction) * bit_cast<Vec>(bit_cast<Bits>(shifted) << 23);
#endif
}

template <class... Terms>
Vec polynomial(Vec x, float highest, Terms... lower) {
  Vec sum = splat(highest);
  ((sum = multiply_add(sum, x, splat(lower))), ...);
  return sum;
}

// To within two units in the last place. The terms are ln(2)^n / n!.
inline Vec exp2(Vec x) {
  return scaled_power(x, [](Vec f) {
    return polynomial(f, 1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f, 0.240226507f, kLn2, 1.f);
  });
}

inline Vec exp(Vec x) { return exp2(x * kLog2E); }

// For positive normal numbers: x = m * 2^e with m near 1, and ln(m) = 2 atanh((m - 1) / (m + 1)).
inline Vec log(Vec x) {
  const Ints exponent = (bit_cast<Ints>(x) - 0x3f3504f3) >> 23;
  const Vec m = bit_cast<Vec>(bit_cast<Bits>(x) - (bit_cast<Bits>(exponent) << 23));
  const Vec s = (m - 1.f) / (m + 1.f), square = s * s;
  const Vec series = polynomial(square, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f);
  return multiply_add(__builtin_convertvector(exponent, Vec), splat(kLn2), series * s);
}

}  // namespace
}  // namespace stoker
