// What makes the keys of an indexer, and compressed ones of attention: pooling, RoPE and caching.
#pragma once

#include <initializer_list>

#include "cached_rows.h"

namespace stoker {
namespace {

inline void run(const RotateOp& op, const Worker& worker) {
  const int64_t pairs = op.rope.width / 2, step = op.adjacent ? 2 : 1, apart = op.adjacent ? 1 : pairs;
  const float sign = op.backwards ? -1 : 1;
  worker.for_each(worker.count(op.out), [&](int64_t row) {
    float* const out = row_of(op.out, row);
    memcpy(out, row_of(op.x, row), op.x.width * sizeof(float));
    const float *cosines = row_of(op.rope, row), *sines = cosines + pairs;
    for (int64_t start = op.start; start < op.x.width; start += op.head_size)
      for (int64_t i = 0; i < pairs; i++) {
        float* const at = out + start + i * step;
        const float a = at[0], b = at[apart], sine = sines[i] * sign;
        at[0] = a * cosines[i] - b * sine, at[apart] = b * cosines[i] + a * sine;
      }
  });
}

inline void run(const EntriesOp& op, const Worker& worker) {
  const int64_t group = op.cache.tokens_per_row;
  worker.for_each<true>(worker.step.num_tokens, [&](int64_t token) {
    if (const int64_t position = worker.position(token); (position + 1) % group == 0)
      narrow_row(op.cache.element, row_of(op.x, token), op.x.width,
                 SequenceRows(op.cache, worker, token)[position / group]);
  });
}

// Pools the group that begins at `start`. Where a half is not whole vectors, the last one reads up
// to 60 bytes past its row, which the gap between pages allows.
template <class Format>
void pool_group(const PoolGroupsOp& op, const SequenceRows& rows, int64_t start, float* out) {
  const int64_t width = op.out.width - op.carried.width, padded = round_up(op.x.width, kBlock);
  const int64_t first = op.overlaps && start ? start - op.group : start, end = start + op.group;
  for (int64_t i = 0; i < width; i += kLanes) {
    const auto column = [&](int64_t position) { return op.overlaps && position >= start ? width + i : i; };
    const auto gate = [&](int64_t position) {
      if (!op.gates.data) return Vec{};
      const Vec raw = widen_at<Format>(rows[position], padded + column(position));
      const int64_t place = position - (position < start ? first : start);
      return op.bias ? raw + load(op.bias + place * op.x.width + column(position)) : raw;
    };
    Vec largest = splat(-INFINITY), total{}, sum{};
    for (int64_t position = first; position < end; position++) largest = greater(largest, gate(position));
    for (int64_t position = first; position < end; position++) {
      const Vec weight = exp(gate(position) - largest);
      total += weight, sum = multiply_add(weight, widen_at<Format>(rows[position], column(position)), sum);
    }
    store(out + i, sum / total);
  }
  for (int64_t i = 0; i < op.carried.width; i += kLanes)
    store(out + width + i, widen_at<Format>(rows[start], padded * (op.gates.data ? 2 : 1) + i));
}

inline void run(const PoolGroupsOp& op, const Worker& worker) {
  worker.for_each<true>(worker.step.num_tokens, [&](int64_t token) {
    char* to = SequenceRows(op.cache, worker, token)[worker.position(token)];
    for (const Rows* part : {&op.x, &op.gates, &op.carried})
      to = narrow_row(op.cache.element, row_of(*part, token), part->width, to);
  });
  worker.for_each(worker.step.num_tokens, [&](int64_t token) {
    const int64_t end = worker.position(token) + 1;
    if (end % op.group) return void(memset(row_of(op.out, token), 0, op.out.width * sizeof(float)));
    with_format(op.cache.element, [&]<class Format>(Format) {
      pool_group<Format>(op, SequenceRows(op.cache, worker, token), end - op.group, row_of(op.out, token));
    });
  });
}

}  // namespace
}  // namespace stoker
