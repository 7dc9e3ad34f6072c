// Rows out of a table. It is packed like any matrix, so a head that is tied to it costs nothing.
#pragma once

#include "panel.h"
#include "worker.h"

namespace stoker {
namespace {

inline void run(const EmbedOp& op, const Worker& worker) {
  worker.for_each(worker.step.num_tokens, [&](int64_t token) {
    const int64_t position = worker.position(token);
    const int64_t id = op.by_position ? position : worker.span_of(token).tokens.data[position];
    const Panel panel(op.table, id / kPanel);
    const int lane = id % kLanes;
    float* out = row_of(op.out, token);
    for (int64_t depth = 0; depth < op.table.depth; depth += kBlock)
      panel.decode(depth, id % kPanel - lane, [&](int step, Vec x) { out[depth + step] = x[lane]; });
  });
}

}  // namespace
}  // namespace stoker
