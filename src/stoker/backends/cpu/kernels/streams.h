// Residual streams, which lie side by side in a token's row: what a block reads, and what it leaves.
#pragma once

#include "activation.h"
#include "worker.h"

namespace stoker {
namespace {

inline void run(const ReadStreamsOp& op, const Worker& worker) {
  const int64_t width = op.out.width, count = op.streams.width / width;
  const bool by_column = op.gates.width > count;
  const float scale = op.scale ? *op.scale : 1, eps = op.eps;
  worker.for_each(worker.count(op.out), [&](int64_t row) {
    float* out = row_of(op.out, row);
    for (int64_t stream = 0; stream < count; stream++) {
      const float* x = row_of(op.streams, row) + stream * width;
      const float* gates = row_of(op.gates, row) + stream * (by_column ? width : 1);
      const float bias = op.bias ? op.bias[stream] : 0;
      const auto share = [&](Vec logits) { return sigmoid(logits * scale + bias) + eps; };
      const Vec of_all = share(splat(*gates));
      for (int64_t i = 0; i < width; i += kLanes) {
        const Vec sum = stream ? load(out + i) : Vec{};
        store(out + i, multiply_add(load(x + i), by_column ? share(load(gates + i)) : of_all, sum));
      }
    }
  });
}

// One token's weights: of the branch in each new stream, and of each old stream in it.
class StreamMix {
 public:
  StreamMix(const WriteStreamsOp& op, const float* logits) : count(op.out.width / op.branch.width) {
    const auto logit = [&](int64_t i) {
      return logits[i] * (op.scales ? op.scales[i >= count] : 1) + (op.bias ? op.bias[i] : 0);
    };
    for (int64_t i = 0; i < count; i++) gains[i] = 2 / (1 + expf(-logit(i)));
    if (!op.rounds) return;

    const float eps = op.eps;
    for (int64_t i = 0; i < count; i++) {
      float* row = matrix + i * count;
      float most = -INFINITY;
      for (int64_t j = 0; j < count; j++) most = greater(most, row[j] = logit((i + 1) * count + j));
      for (int64_t j = 0; j < count; j++) row[j] = expf(row[j] - most);
    }
    divide_by_sums(count, 1, 0);
    for (int64_t i = 0; i < count * count; i++) matrix[i] += eps;
    for (int64_t round = 0; round < op.rounds; round++) {
      if (round) divide_by_sums(count, 1, eps);
      divide_by_sums(1, count, eps);
    }
  }

  const int64_t count;
  float gains[kMaxStreams], matrix[kMaxStreams * kMaxStreams];  // [old][new]

 private:
  // Of each row, or with the strides the other way round, of each column.
  void divide_by_sums(int64_t between, int64_t within, float eps) {
    for (float* line = matrix; line < matrix + count * between; line += between) {
      float sum = 0;
      for (int64_t i = 0; i < count; i++) sum += line[i * within];
      const float factor = 1 / (sum + eps);
      for (int64_t i = 0; i < count; i++) line[i * within] *= factor;
    }
  }
};

// A stream's last vector may reach into the next, which then writes over it.
inline void run(const WriteStreamsOp& op, const Worker& worker) {
  const int64_t width = op.branch.width;
  worker.for_each(worker.count(op.out), [&](int64_t row) {
    const StreamMix mix(op, row_of(op.gates, row));
    const float *old = row_of(op.streams, row), *branch = row_of(op.branch, row);
    for (int64_t to = 0; to < mix.count; to++) {
      float* out = row_of(op.out, row) + to * width;
      const Vec gain = splat(mix.gains[to]);
      const int64_t mixed = op.rounds ? mix.count : 0;
      for (int64_t i = 0; i < width; i += kLanes) {
        Vec sum = mixed ? Vec{} : load(old + to * width + i);
        for (int64_t from = 0; from < mixed; from++)
          sum = multiply_add(load(old + from * width + i), splat(mix.matrix[from * mixed + to]), sum);
        store(out + i, multiply_add(load(branch + i), gain, sum));
      }
    }
  });
}

}  // namespace
}  // namespace stoker
