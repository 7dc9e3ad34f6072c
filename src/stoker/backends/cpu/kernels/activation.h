// The activation functions, alone and as the gate of a GLU.
#pragma once

#include "abi.h"
#include "simd.h"

namespace stoker {
namespace {

inline Vec times_sigmoid(Vec x, Vec argument) { return x / (1.f + exp(-argument)); }
inline Vec sigmoid(Vec x) { return times_sigmoid(splat(1), x); }
inline Vec tanh(Vec x) { return 1.f - 2.f / (exp(2.f * x) + 1.f); }

// The factor beside the logarithm undoes the rounding of `1 + small`.
inline Vec softplus(Vec x) {
  const Vec small = exp(-absolute(x)), total = 1.f + small;
  return greater(x, Vec{}) + (total == 1.f ? small : log(total) * (small / (total - 1.f)));
}

// x times its normal distribution function, to within 1e-7. The terms are a minimax fit to the
// base-2 logarithm of that function's tail, which is as good as nothing from 6 on.
inline Vec gelu(Vec x) {
  const Vec size = lesser(absolute(x), splat(6));
  const Vec tail = exp2(polynomial(size, 2.90418247e-5f, -7.32314074e-4f, 7.95374345e-3f, -5.32050245e-2f,
                                   -0.458934903f, -1.15114486f, -0.999999106f));
  return multiply_add(-size, tail, greater(x, Vec{}));
}

[[gnu::always_inline]] inline Vec activate(const Activation& activation, Vec x) {
  switch (activation.function) {
    case Function::silu: return times_sigmoid(x, x);
    case Function::gelu: return gelu(x);
    case Function::relu: return greater(x, Vec{});
    case Function::relu2: return greater(x, Vec{}) * greater(x, Vec{});
    case Function::sigmoid: return sigmoid(x);
    case Function::tanh: return tanh(x);
    case Function::gelu_tanh:  // (1 + tanh(y)) / 2 is sigmoid(2y)
      return times_sigmoid(x, 1.59576912f * (x + 0.044715f * x * x * x));
    default: return x;
  }
}

[[gnu::always_inline]] inline Vec gate(const Activation& activation, Vec x, Vec up) {
  if (activation.function < Function::clamped) return activate(activation, x) * up;
  const Vec limit = splat(activation.limit);
  x = lesser(x, limit), up = greater(lesser(up, limit), -limit);
  if (activation.function == Function::clamped_silu) return times_sigmoid(x, x) * up;
  return times_sigmoid(x, float(activation.alpha) * x) * (up + 1.f);
}

}  // namespace
}  // namespace stoker
