// Sends tokens to their experts, and sums what comes back. `linear.h` does the work in between.
#pragma once

#include "activation.h"
#include "worker.h"

namespace stoker {
namespace {

// Best first, and ties to the lowest. Even values that are NaN give `k` indices that exist.
inline void choose_best(const float* values, int32_t count, int64_t k, int32_t* chosen) {
  for (int32_t index = 0; index < count; index++) {
    int64_t place = lesser<int64_t>(index, k);
    for (; place > 0 && values[index] > values[chosen[place - 1]]; place--)
      if (place < k) chosen[place] = chosen[place - 1];
    if (place < k) chosen[place] = index;
  }
}

// Chooses and weighs a token's experts.
class Router {
 public:
  Router(const RouteOp& op, char* scratch) : op(op), count(op.routing.num_experts), k(op.routing.k), own{scratch} {
    scores = own.take<float>(round_up(count, kLanes));
    biased = own.take<float>(round_up(count, kLanes));
    ratings = own.take<float>(op.num_groups);
    ranking = own.take<int32_t>(op.num_groups);
  }

  Scratch scratch_bytes() const { return {0, own.used}; }

  void route(const float* logits, int64_t token_id, int32_t* chosen, float* weights) const {
    const float total = op.scoring == Scoring::softmax ? by_softmax(logits, chosen, weights)
                                                       : by_own_scores(logits, token_id, chosen, weights);
    for (int64_t j = 0; j < k; j++)
      weights[j] = weights[j] / total * float(op.scale) * (op.expert_scales ? op.expert_scales[chosen[j]] : 1);
  }

 private:
  // This and the next return what the weights are still to be divided by.
  float by_softmax(const float* logits, int32_t* chosen, float* weights) const {
    choose_best(logits, count, k, chosen);
    const auto mass = [&](int64_t expert) { return expf(logits[expert] - logits[chosen[0]]); };
    float total = 0;
    for (int64_t j = 0; j < k; j++) weights[j] = mass(chosen[j]);
    for (int64_t i = 0; i < (op.renormalise ? k : count); i++) total += op.renormalise ? weights[i] : mass(i);
    return total;
  }

  float by_own_scores(const float* logits, int64_t token_id, int32_t* chosen, float* weights) const {
    for (int64_t i = 0; i < count; i += kLanes) {
      Vec score = op.scoring == Scoring::sigmoid ? sigmoid(load(logits + i)) : softplus(load(logits + i));
      if (op.scoring == Scoring::sqrtsoftplus)
        for (int lane = 0; lane < kLanes; lane++) score[lane] = sqrtf(score[lane]);
      store(scores + i, score);
      store(biased + i, op.choice_bias ? score + load(op.choice_bias + i) : score);
    }
    if (op.top_groups < op.num_groups) rule_out_groups();
    if (op.table)
      for (int64_t j = 0; j < k; j++) chosen[j] = op.table[(token_id / 16 * k + j) * 16 + token_id % 16];
    else
      choose_best(biased, count, k, chosen);
    float total = 0;
    for (int64_t j = 0; j < k; j++) total += weights[j] = scores[chosen[j]];
    return op.renormalise ? total + float(op.eps) : 1;
  }

  void rule_out_groups() const {
    const int64_t size = count / op.num_groups;
    for (int64_t group = 0; group < op.num_groups; group++) {
      const float* members = biased + group * size;
      int32_t best[2] = {};
      choose_best(members, size, 2, best);
      ratings[group] = members[best[0]] + members[best[1]];
    }
    choose_best(ratings, op.num_groups, op.num_groups, ranking);
    for (int64_t place = op.top_groups; place < op.num_groups; place++)
      for (int64_t i = 0; i < size; i++) biased[ranking[place] * size + i] = -INFINITY;
  }

  const RouteOp& op;
  const int64_t count, k;
  Carver own;
  float *scores, *biased, *ratings;
  int32_t* ranking;  // of the groups
};

inline void sort_by_expert(const Routing& routing, int32_t num_slots) {
  int32_t* starts = routing.starts;  // first the counts, then the ends, and at last the starts
  memset(starts, 0, (routing.num_experts + 1) * sizeof *starts);
  for (int32_t slot = 0; slot < num_slots; slot++) starts[routing.experts[slot]]++;
  for (int64_t expert = 0; expert < routing.num_experts; expert++) starts[expert + 1] += starts[expert];
  for (int32_t slot = num_slots; slot-- > 0;) routing.slots[--starts[routing.experts[slot]]] = slot;
}

inline Scratch scratch_bytes(const RouteOp& op, const Step&) { return Router(op, nullptr).scratch_bytes(); }

inline void run(const RouteOp& op, const Worker& worker) {
  const Router router(op, worker.own);
  const Routing& routing = op.routing;
  const int64_t tokens = worker.count(op.logits);
  worker.for_each(tokens, [&](int64_t row) {
    const int64_t token = op.logits.per_output ? worker.step.output_rows[row] : row;
    const int64_t token_id = op.table ? worker.integer({-1, IntDefault::token}, token) : 0;
    router.route(row_of(op.logits, row), token_id, routing.experts + row * routing.k, routing.weights + row * routing.k);
  });
  worker.for_each(1, [&](int64_t) { sort_by_expert(routing, tokens * routing.k); });
}

inline void run(const ChosenOp& op, const Worker& worker) {
  const int64_t k = op.routing.k;
  worker.for_each(worker.count(op.out), [&](int64_t token) {
    for (int64_t j = 0; j < k; j++) row_of(op.out, token)[j] = op.routing.experts[token * k + j];
  });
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
