// The ops that only LoRA's slots need, beside the products of `adapters.h`.
#pragma once

#include "experts.h"
#include "worker.h"

namespace stoker {
namespace {

// From a one-hot row of slots. It is -1 for slot 0.
inline int64_t adapter_of(const Rows& slots, int64_t row) {
  int64_t slot = slots.width - 1;
  while (slot && !row_of(slots, row)[slot]) slot--;
  return slot - 1;
}

inline void run(const AdapterRouteOp& op, const Worker& worker) {
  const Routing &chosen = op.chosen, &routing = op.routing;
  const int64_t tokens = worker.count(op.slots), k = chosen.k, num_adapters = op.slots.width - 1;
  worker.for_each(1, [&](int64_t) {
    for (int64_t token = 0; token < tokens; token++) {
      const int64_t adapter = adapter_of(op.slots, token);
      for (int64_t j = 0; j < k; j++) {
        const int64_t expert = (chosen.experts ? chosen.experts[token * k + j] : j) - chosen.first_held;
        const bool is_held = adapter >= 0 && expert >= 0 && expert < chosen.num_held;
        routing.experts[token * k + j] = is_held ? expert * num_adapters + adapter : routing.num_held;
      }
    }
    sort_by_expert(routing, tokens * k);
  });
}

inline void run(const AdapterScaleOp& op, const Worker& worker) {
  worker.for_each(worker.count(op.out), [&](int64_t row) {
    const int64_t adapter = adapter_of(op.slots, row), first = adapter * op.stride;
    const float* x = row_of(op.x, row);
    float* out = row_of(op.out, row);
    if (adapter < 0) return void(memcpy(out, x, op.x.width * sizeof(float)));
    for (int64_t i = 0; i < op.x.width; i += kLanes) {
      const Vec shift = op.shifts ? load(op.shifts + first + i) : Vec{};
      store(out + i, multiply_add(load(x + i), load(op.gains + first + i), shift));
    }
  });
}

}  // namespace
}  // namespace stoker
