// Rows out of a table. It is packed like any matrix, so a head that is tied to it costs nothing.
#pragma once

#include "compression.h"
#include "worker.h"

namespace stoker {
namespace {

inline void expand_column(const Panel& panel, int column, float* out) {
  Expander expander(panel);
  alignas(64) char pair[2 * BFloat16::kBlockBytes];
  const char* block = pair + column / kBlock * BFloat16::kBlockBytes;
  for (int64_t depth = 0; depth < panel.matrix.depth; depth += kBlock) {
    expander.expand_pair(pair);
    for (int step = 0; step < kBlock; step++)
      store(out + depth + step, uint32_t(load<uint16_t>(block + BFloat16::offset(step, column % kBlock))) << 16);
  }
}

inline void run(const EmbedOp& op, const Worker& worker) {
  worker.for_each(worker.step.num_tokens, [&](int64_t token) {
    const int64_t id = worker.integer(op.ids, token) - op.first_id;
    float* out = row_of(op.out, token);
    const int64_t expert = op.per_adapter ? worker.span_of(token).adapter_slot - 1 : 0;
    if (id < 0 || id >= op.num_ids || expert < 0) return void(memset(out, 0, op.out.width * sizeof(float)));
    const Panel panel(op.table, expert * op.table.num_panels + id / kPanel);
    if (is_compressed(panel)) return expand_column(panel, id % kPanel, out);
    const int lane = id % kLanes;
    for (int64_t depth = 0; depth < op.table.depth; depth += kBlock)
      panel.decode(depth, id % kPanel - lane, [&](int step, Vec x) { out[depth + step] = x[lane]; });
  });
}

}  // namespace
}  // namespace stoker
