// Sends tokens to their experts, and sums what comes back. `linear.h` does the work in between.
#pragma once

#include "worker.h"

namespace stoker {
namespace {

// Best first, and ties to the lowest. Even logits that are NaN give `k` experts that exist.
inline void choose_experts(const float* logits, int32_t num_experts, int64_t k, int32_t* chosen) {
  for (int32_t expert = 0; expert < num_experts; expert++) {
    int64_t place = lesser<int64_t>(expert, k);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; place--)
      if (place < k) chosen[place] = chosen[place - 1];
    if (place < k) chosen[place] = expert;
  }
}

inline void weigh_experts(const RouteOp& op, const float* logits, const int32_t* chosen, float* weights) {
  const auto mass = [&](int64_t expert) { return expf(logits[expert] - logits[chosen[0]]); };
  float total = 0;
  for (int64_t i = 0; i < (op.renormalise ? op.routing.k : op.routing.num_experts); i++)
    total += mass(op.renormalise ? chosen[i] : i);
  for (int64_t j = 0; j < op.routing.k; j++)
    weights[j] = mass(chosen[j]) / total * (op.expert_scales ? op.expert_scales[chosen[j]] : 1);
}

inline void sort_by_expert(const Routing& routing, int32_t num_slots) {
  int32_t* starts = routing.starts;  // first the counts, then the ends, and at last the starts
  memset(starts, 0, (routing.num_experts + 1) * sizeof *starts);
  for (int32_t slot = 0; slot < num_slots; slot++) starts[routing.experts[slot]]++;
  for (int64_t expert = 0; expert < routing.num_experts; expert++) starts[expert + 1] += starts[expert];
  for (int32_t slot = num_slots; slot-- > 0;) routing.slots[--starts[routing.experts[slot]]] = slot;
}

inline void run(const RouteOp& op, const Worker& worker) {
  const Routing& routing = op.routing;
  const int64_t tokens = worker.count(op.logits);
  worker.for_each(tokens, [&](int64_t token) {
    int32_t* chosen = routing.experts + token * routing.k;
    choose_experts(row_of(op.logits, token), routing.num_experts, routing.k, chosen);
    weigh_experts(op, row_of(op.logits, token), chosen, routing.weights + token * routing.k);
  });
  worker.for_each(1, [&](int64_t) { sort_by_expert(routing, tokens * routing.k); });
}

inline void run(const CombineOp& op, const Worker& worker) {
  const int64_t k = op.routing.k, first = op.routing.first_held, end = first + op.routing.num_held;
  worker.for_each(worker.count(op.out), [&](int64_t token) {
    for (int64_t i = 0; i < op.out.width; i += kLanes) {
      Vec sum{};
      for (int64_t slot = token * k; slot < (token + 1) * k; slot++)
        if (op.routing.experts[slot] >= first && op.routing.experts[slot] < end)
          sum = multiply_add(load(row_of(op.x, slot) + i), splat(op.routing.weights[slot]), sum);
      store(row_of(op.out, token) + i, sum);
    }
  });
}

}  // namespace
}  // namespace stoker
