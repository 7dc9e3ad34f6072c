// Small ops that work a row at a time.
#pragma once

#include "activation.h"
#include "worker.h"

namespace stoker {
namespace {

// The angle is rounded to float32, as it was when these models were trained.
inline void run(const RotationOp& op, const Worker& worker) {
  const int64_t pairs = op.out.width / 2;
  worker.for_each(worker.step.num_tokens, [&](int64_t token) {
    float* out = row_of(op.out, token);
    for (int64_t i = 0; i < pairs; i++) {
      const double angle = float(worker.position(token)) * op.frequencies[i];
      out[i] = float(::cos(angle) * op.magnitude);
      out[pairs + i] = float(::sin(angle) * op.magnitude);
    }
  });
}

inline void run(const SelectOp& op, const Worker& worker) {
  worker.for_each(worker.step.num_outputs, [&](int64_t output) {
    memcpy(row_of(op.out, output), row_of(op.in, worker.step.output_rows[output]), op.in.width * sizeof(float));
  });
}

inline void run(const MapOp& op, const Worker& worker) {
  const float cap = op.cap;
  worker.for_each(worker.count(op.out), [&](int64_t row) {
    float* out = row_of(op.out, row);
    normalise(row_of(op.in, row), op.in.width, op.norm, out);
    for (int64_t i = 0; i < op.in.width; i += kLanes) {
      Vec x = load(out + i);
      x = op.up.data ? gate(op.activation, x, load(row_of(op.up, row) + i)) : activate(op.activation, x);
      x *= float(op.factor);
      if (op.factors) x *= load(op.factors + i);
      if (cap) x = cap * tanh(x / cap);
      if (op.addend.data) x += load(row_of(op.addend, row) + i);
      store(out + i, x);
    }
  });
}

}  // namespace
}  // namespace stoker
