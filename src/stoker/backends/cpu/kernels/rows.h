// Small ops that work a row at a time.
#pragma once

#include "activation.h"
#include "worker.h"

namespace stoker {
namespace {

inline void run(const InputOp& op, const Worker& worker) {
  const int64_t bytes = op.out.width * sizeof(float);
  worker.for_each(worker.step.num_tokens, [&](int64_t token) {
    const void* row = worker.input(op.input, token);
    if (!row && op.otherwise.data) row = row_of(op.otherwise, token);
    row ? memcpy(row_of(op.out, token), row, bytes) : memset(row_of(op.out, token), 0, bytes);
  });
}

inline void run(const AdapterSlotOp& op, const Worker& worker) {
  worker.for_each(worker.step.num_tokens, [&](int64_t token) {
    for (int64_t i = 0; i < op.out.width; i++) row_of(op.out, token)[i] = i == worker.span_of(token).adapter_slot;
  });
}

// The angle is rounded to float32, as it was when these models were trained.
inline void run(const RopeTableOp& op, const Worker& worker) {
  const int64_t pairs = op.out.width / 2;
  worker.for_each(worker.step.num_tokens, [&](int64_t token) {
    const float position = worker.integer(op.positions, token);
    float* out = row_of(op.out, token);
    for (int64_t i = 0; i < pairs; i++) {
      const double angle = position * op.frequencies[i];
      out[i] = float(::cos(angle) * op.magnitude);
      out[pairs + i] = float(::sin(angle) * op.magnitude);
    }
  });
}

inline void run(const SelectOp& op, const Worker& worker) {
  worker.for_each(worker.step.num_outputs, [&](int64_t output) {
    memcpy(row_of(op.out, output), row_of(op.x, worker.step.output_rows[output]), op.x.width * sizeof(float));
  });
}

inline void run(const ConcatOp& op, const Worker& worker) {
  worker.for_each(worker.count(op.out), [&](int64_t row) {
    memcpy(row_of(op.out, row), row_of(op.left, row), op.left.width * sizeof(float));
    memcpy(row_of(op.out, row) + op.left.width, row_of(op.right, row), op.right.width * sizeof(float));
  });
}

inline void run(const SplitHeadsOp& op, const Worker& worker) {
  const int64_t tokens = worker.count(op.x), heads = op.out.repeat, size = op.out.width;
  worker.for_each(heads, [&](int64_t head) {
    op.routing.starts[head + 1] = (head + 1) * tokens;
    if (head == 0) op.routing.starts[0] = 0;
    for (int64_t token = 0; token < tokens; token++) {
      op.routing.slots[head * tokens + token] = token * heads + head;
      memcpy(row_of(op.out, token * heads + head), row_of(op.x, token) + head * size, size * sizeof(float));
    }
  });
}

inline void run(const JoinHeadsOp& op, const Worker& worker) {
  const int64_t tokens = worker.count(op.out), heads = op.x.repeat, size = op.x.width;
  worker.for_each(heads, [&](int64_t head) {
    for (int64_t token = 0; token < tokens; token++)
      memcpy(row_of(op.out, token) + head * size, row_of(op.x, token * heads + head), size * sizeof(float));
  });
}

inline void run(const PoolOp& op, const Worker& worker) {
  const int64_t width = op.x.width;
  worker.for_each(worker.step.num_outputs, [&](int64_t output) {
    const int64_t token = worker.step.output_rows[output];
    const Span& span = worker.span_of(token);
    const int64_t share = (span.end - span.start) / (span.end - span.first_output);
    const int64_t first = span.first_row + (worker.position(token) - span.first_output) * share;
    float* out = row_of(op.out, output);
    // With "joined", as many as the result has room for, and otherwise the first.
    for (int64_t row = 0; row < lesser(share, op.out.width / width); row++)
      memcpy(out + row * width, row_of(op.x, first + row), width * sizeof(float));
    if (op.kind != PoolKind::mean && op.kind != PoolKind::max) return;
    for (int64_t row = first + 1; row < first + share; row++)
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec old = load(out + i), x = load(row_of(op.x, row) + i);
        store(out + i, op.kind == PoolKind::mean ? old + x : greater(old, x));
      }
    if (op.kind == PoolKind::mean)
      for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(out + i) / float(share));
  });
}

inline void run(const MapOp& op, const Worker& worker) {
  const float cap = op.cap;
  const bool only_norms = op.activation.function == Function::none && op.factor == 1 &&
                          !(op.up.data || op.factors || op.bias || cap || op.low || op.addend.data);
  worker.for_each(worker.count(op.out), [&](int64_t row) {
    float* out = row_of(op.out, row);
    normalise(row_of(op.x, row), op.x.width, op.norm, out);
    for (int64_t i = 0; !only_norms && i < op.x.width; i += kLanes) {
      Vec x = load(out + i);
      x = op.up.data ? gate(op.activation, x, load(row_of(op.up, row) + i)) : activate(op.activation, x);
      x *= float(op.factor);
      if (op.factors) x *= load(op.factors + i);
      if (op.bias) x += load(op.bias + i);
      if (cap) x = cap * tanh(x / cap);
      if (op.low) x = lesser(greater(x, splat(*op.low)), splat(*op.high));
      if (op.addend.data) x += load(row_of(op.addend, row) + i);
      store(out + i, x);
    }
  });
}

// In this op and the next, a run's last vector may reach into the following run, which then
// writes over it.
inline void run(const GroupNormOp& op, const Worker& worker) {
  worker.for_each(worker.count(op.out), [&](int64_t row) {
    Norm norm = op.norm;
    for (int64_t at = 0; at < op.x.width; at += op.group_size, norm.weight += op.weight_stride)
      normalise_vectors(row_of(op.x, row) + at, op.group_size, norm, row_of(op.out, row) + at);
  });
}

inline void run(const MultiplyOp& op, const Worker& worker) {
  const int64_t size = op.x.width / op.factors.width;
  worker.for_each(worker.count(op.out), [&](int64_t row) {
    const float *x = row_of(op.x, row), *factors = row_of(op.factors, row);
    float* out = row_of(op.out, row);
    for (int64_t run = 0; run < op.factors.width; run++)
      for (int64_t i = run * size; i < (run + 1) * size; i += kLanes) store(out + i, load(x + i) * factors[run]);
  });
}

}  // namespace
}  // namespace stoker
