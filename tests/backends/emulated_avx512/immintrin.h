// Stands in for the compiler's header, so that the AVX-512 kernels can be tested on any processor.
// These are all the intrinsics that they use, lane by lane as Intel's manual defines them.
#pragma once

#include <math.h>
#include <stdint.h>

#include <bit>

using __m512 = float __attribute__((vector_size(64)));
using __m512bh = uint16_t __attribute__((vector_size(64)));
using __m256i = uint16_t __attribute__((vector_size(32)));

#define _MM_FROUND_TO_NEAREST_INT 0
#define EACH_LANE(Result, value)                \
  Result result;                                \
  for (int i = 0; i < 16; i++) result[i] = value; \
  return result

inline float widen_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

inline uint16_t narrow_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  EACH_LANE(__m512, fmaf(a[i], b[i], c[i]));
}

inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  EACH_LANE(__m512, fmaf(widen_bf16(a[2 * i]), widen_bf16(b[2 * i]),
                         fmaf(widen_bf16(a[2 * i + 1]), widen_bf16(b[2 * i + 1]), sum[i])));
}

inline __m256i _mm512_cvtneps_pbh(__m512 x) { EACH_LANE(__m256i, narrow_bf16(x[i])); }

inline __m512 _mm512_maskz_cvtph_ps(uint16_t, __m256i x) {
  EACH_LANE(__m512, float(std::bit_cast<_Float16>(uint16_t(x[i]))));
}

inline __m256i _mm512_maskz_cvtps_ph(uint16_t, __m512 x, int) {
  EACH_LANE(__m256i, std::bit_cast<uint16_t>(_Float16(x[i])));
}
