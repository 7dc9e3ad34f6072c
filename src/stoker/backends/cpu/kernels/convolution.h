// The short causal convolution of recurrent layers.
//
// Its state is only earlier inputs, so every token is computed by itself, from rows that lie in
// the step or in its span's slot.
#pragma once

#include "activation.h"
#include "formats.h"
#include "worker.h"

namespace stoker {
namespace {

constexpr int64_t kConvolvedColumns = 512;  // in one task

inline void convolve(const ConvolutionOp& op, const Worker& worker, int64_t token, int64_t column) {
  static constexpr float kZeros[kConvolvedColumns] = {};
  const int64_t stride = round_up(op.x.width, kBlock), count = lesser(kConvolvedColumns, stride - column);
  const int64_t num_taps = op.num_taps;
  const Span& span = worker.span_of(token);
  const float* before = state_in(op.states, span.state_slot);
  float* after = state_in(op.states, worker.slot_after(token));
  float* out = row_of(op.out, token) + column;

  for (int64_t tap = 0; tap < num_taps; tap++) {
    const int64_t row = token - (num_taps - 1) + tap, kept_row = token - span.first_row + tap;
    const float* x = row >= span.first_row ? row_of(op.x, row) + column
                     : before              ? before + kept_row * stride + column
                                           : kZeros;
    const float* weights = op.taps + column * num_taps + tap * kBlock;
    const float* sums = tap ? out : op.bias ? op.bias + column : kZeros;
    for (int64_t strip = 0; strip < count; strip += kBlock)
      for (int64_t i = strip; i < strip + kBlock; i += kLanes)
        store(out + i, multiply_add(load(weights + strip * (num_taps - 1) + i), load(x + i), load(sums + i)));
    if (after && tap) memcpy(after + (tap - 1) * stride + column, x, count * sizeof(float));
  }
  const int64_t next = lesser(token + 1, worker.step.num_tokens - 1);
  const float *next_x = row_of(op.x, next) + column, *next_out = row_of(op.out, next) + column;
  for (int64_t i = 0; i < count; i += kLanes) {
    if (i % kBlock == 0) __builtin_prefetch(next_x + i, 0, 2), __builtin_prefetch(next_out + i, 1, 2);
    store(out + i, activate(op.activation, load(out + i)));
  }
}

inline void run(const ConvolutionOp& op, const Worker& worker) {
  const int64_t parts = ceil_div(op.x.width, kConvolvedColumns);
  worker.for_each<true>(worker.step.num_tokens * parts, [&](int64_t task) {
    convolve(op, worker, task / parts, task % parts * kConvolvedColumns);
  });
}

}  // namespace
}  // namespace stoker
