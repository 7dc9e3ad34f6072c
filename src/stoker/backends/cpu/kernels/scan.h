// The gated delta rule and Mamba-2's selective scan. For each token, both do this to a head's state:
//
//   S = decay * S + outer(key, update)
//   result = query @ S
//
// The update is `gain * value`, from which the delta rule first takes what the decayed state
// recalls for the key. With `ByKey`, each row of S has a decay of its own. Tokens go one by one, in
// a prompt too. A lane owns a column of S and sums down it in order, so neither the cuts between
// spans nor the threads change a bit.
//
// A state is [head][strip][key_size][Width]. A task takes one strip, which stays in L1, through
// a whole span.
#pragma once

#include <type_traits>

#include "activation.h"
#include "tile.h"
#include "worker.h"

namespace stoker {
namespace {

template <class Op, int Width, bool ByKey>
class Scanner {
  static constexpr bool kIsDelta = std::is_same_v<Op, DeltaRuleOp>;
  static constexpr int kVectors = Width / kLanes;
  static constexpr int64_t kTokensAhead = 4;  // a strip's values and results are a row apart

  struct Gates {
    float decay, gain;  // the decay is 1 with `ByKey`
  };

  struct Strip {
    const Span& span;
    int64_t head, first_column, offset;  // within the head; in floats within the state
  };

  struct Columns {
    Vec vectors[kVectors];
  };

  // What one token does to a strip. It recalls for the next token in the same pass.
  struct Pass {
    const float *from, *key, *query, *next_key, *decays;
    float decay;
    Columns update;
  };

 public:
  Scanner(const Op& op, const Step& step, char* shared_base, char* own_base)
      : op(op), scan(op.scan), step(step), num_heads(scan.num_heads), head_size(scan.values.width / num_heads),
        num_groups(scan.keys.width / scan.key_size), sharing(num_heads / num_groups),
        strips(ceil_div(head_size, Width)), key_stride(round_up(scan.key_size, kBlock)),
        shared{shared_base}, own{own_base} {
    keys_and_queries = shared.take<float>(num_groups * step.num_tokens * 2 * key_stride);
    gates = shared.take<Gates>(num_heads * step.num_tokens);
    decays = shared.take<float>(ByKey ? num_heads * step.num_tokens * 2 * key_stride : 0);
    working = own.take<float>(scan.key_size * Width);
  }

  Scratch scratch_bytes() const { return {shared.used, own.used}; }

  void run(const Worker& worker) const {
    worker.for_each<true>(step.num_tokens * num_groups, [&](int64_t i) { prepare(i / num_groups, i % num_groups); });
    const int64_t tasks = num_heads * step.num_spans * strips;
    worker.for_each(tasks, [&](int64_t i) { run_strip(worker, strip(i), stored(strip(lesser(i + 1, tasks - 1)))); });
  }

 private:
  // Its query follows it.
  float* key_of(int64_t group, int64_t token) const {
    return keys_and_queries + (group * step.num_tokens + token) * 2 * key_stride;
  }

  // With `ByKey`. The token's key times these follows them.
  float* decays_of(int64_t head, int64_t token) const {
    return ByKey ? decays + (head * step.num_tokens + token) * 2 * key_stride : nullptr;
  }

  // What recalls for a token from the state before it.
  const float* recalling_key(int64_t head, int64_t group, int64_t token) const {
    return ByKey ? decays_of(head, token) + key_stride : key_of(group, token);
  }

  void prepare(int64_t token, int64_t group) const {
    const int64_t first = group * scan.key_size;
    float* key = key_of(group, token);
    if (token + 1 < step.num_tokens) {  // the next token's are too far away to be foreseen
      prefetch<0>(row_of(scan.keys, token + 1) + first, scan.key_size);
      prefetch<0>(row_of(scan.queries, token + 1) + first, scan.key_size);
      prefetch<1>(key_of(group, token + 1), 2 * key_stride);
    }
    copy_head(row_of(scan.keys, token) + first, 1, key);
    copy_head(row_of(scan.queries, token) + first, 1 / sqrtf(float(scan.key_size)), key + key_stride);
    for (int64_t head = group * sharing; head < (group + 1) * sharing; head++) {
      gates[head * step.num_tokens + token] = gates_of(token, head);
      if constexpr (ByKey) write_decays(token, head, key);
    }
  }

  void write_decays(int64_t token, int64_t head, const float* key) const {
    const float rate = expf(scan.a_log[head]), bound = op.log_decay_bound;
    float* to = decays_of(head, token);
    for (int64_t i = 0, at = head * scan.key_size; i < scan.key_size; i += kLanes, at += kLanes) {
      const Vec dt = load(row_of(scan.dt, token) + at) + load(scan.dt_bias + at);
      const Vec decay = exp(bound ? bound * sigmoid(rate * dt) : -rate * softplus(dt));
      store(to + i, decay);
      store(to + key_stride + i, decay * load(key + i));
    }
  }

  // The delta rule takes a head at this length, and Mamba-2 as it is.
  void copy_head(const float* from, float length, float* to) const {
    float factor = 1;
    if constexpr (kIsDelta) {
      Vec squares{};
      for (int64_t i = 0; i < scan.key_size; i += kLanes) {
        const Vec x = first_lanes(load(from + i), scan.key_size - i);
        squares = multiply_add(x, x, squares);
      }
      factor = length / sqrtf(sum_lanes(squares) + 1e-6f);
    }
    for (int64_t i = 0; i < scan.key_size; i += kLanes) store(to + i, load(from + i) * factor);
  }

  Gates gates_of(int64_t token, int64_t head) const {
    const float dt = row_of(scan.dt, token)[head] + scan.dt_bias[head];
    const float step_size = dt > 20 ? dt : log1pf(expf(dt)), rate = expf(scan.a_log[head]);
    if constexpr (kIsDelta) {
      const float bound = op.log_decay_bound, log_decay = bound ? bound / (1 + expf(-rate * dt)) : -rate * step_size;
      return {ByKey ? 1 : expf(log_decay), 1 / (1 + expf(-row_of(op.beta, token)[head]))};
    } else {
      const float time = lesser(greater(step_size, float(op.least_step)), float(op.most_step));
      return {expf(-rate * time), time};
    }
  }

  // Head by head, so that each thread's range has its part of a long span.
  Strip strip(int64_t task) const {
    const int64_t number = task % strips, span = task / strips % step.num_spans, head = task / strips / step.num_spans;
    return {step.spans[span], head, number * Width, (head * strips + number) * scan.key_size * Width};
  }

  // Before its span. Where that is zeros, the caller has to clear it.
  const float* stored(const Strip& strip) const {
    return strip.span.state_slot < 0 ? working : state_in(scan.states, strip.span.state_slot) + strip.offset;
  }

  void run_strip(const Worker& worker, const Strip& strip, const float* next_strip) const {
    const int64_t first = strip.span.first_row, last = first + strip.span.end - strip.span.start - 1;
    const int64_t group = strip.head / sharing, column = strip.head * head_size + strip.first_column;
    const int64_t count = lesser<int64_t>(Width, head_size - strip.first_column);
    const float* state = stored(strip);
    if (state == working) memset(working, 0, scan.key_size * Width * sizeof(float));
    Columns recalled = kIsDelta ? recall(state, recalling_key(strip.head, group, first)) : Columns{};

    for (int64_t token = first; token <= last; token++, state = working) {
      const int64_t ahead = lesser(token + kTokensAhead, last);
      __builtin_prefetch(row_of(scan.values, ahead) + column);
      __builtin_prefetch(row_of(scan.out, ahead) + column, 1);

      const auto [decay, gain] = gates[strip.head * step.num_tokens + token];
      const float* key = key_of(group, token);
      const float* next_key = recalling_key(strip.head, group, lesser(token + 1, last));
      Pass pass{state, key, key + key_stride, next_key, decays_of(strip.head, token), decay, {}};
      Columns values, result;
      for (int v = 0; v < kVectors; v++) {
        values.vectors[v] = first_lanes(load(row_of(scan.values, token) + column + v * kLanes), count - v * kLanes);
        pass.update.vectors[v] = gain * (kIsDelta ? values.vectors[v] - decay * recalled.vectors[v] : values.vectors[v]);
      }
      if (float* slot = state_in(scan.states, worker.slot_after(token)))
        advance<true>(pass, result, recalled, slot + strip.offset, next_strip);
      else
        advance<false>(pass, result, recalled);
      if constexpr (!kIsDelta)
        for (int v = 0; v < kVectors; v++) result.vectors[v] += op.d[strip.head] * values.vectors[v];
      float* out = row_of(scan.out, token) + column;
      count == Width ? store(out, result) : void(memcpy(out, &result, count * sizeof(float)));
    }
    finish_streaming();
  }

  // key @ S, exactly as `advance` sums it.
  Columns recall(const float* state, const float* key) const {
    Columns sums{};
    for (int64_t row = 0; row < scan.key_size; row++, state += Width)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; v++)
        sums.vectors[v] = multiply_add(load(state + v * kLanes), splat(key[row]), sums.vectors[v]);
    return sums;
  }

  // Leaves the new state in `working`. If it `Saves` that to a slot too, it is likely to be the
  // span's last pass, and fetches the next strip meanwhile.
  template <bool Saves>
  [[gnu::noinline]] void advance(const Pass& given, Columns& result, Columns& recalled, float* slot = nullptr,
                                 const float* next_strip = nullptr) const {
    const Pass pass = given;  // so that it can stay in registers
    float* const to = working;
    Columns results{}, recalls{};
    for (int64_t row = 0, rows = scan.key_size; row < rows; row++) {
      const Vec key = splat(pass.key[row]), query = splat(pass.query[row]), next_key = splat(pass.next_key[row]);
      const float decay = ByKey ? pass.decays[row] : pass.decay;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; v++) {
        const int64_t at = row * Width + v * kLanes;
        const Vec s = multiply_add(key, pass.update.vectors[v], load(pass.from + at) * decay);
        store(to + at, s);
        results.vectors[v] = multiply_add(s, query, results.vectors[v]);
        if constexpr (kIsDelta) recalls.vectors[v] = multiply_add(s, next_key, recalls.vectors[v]);
        if constexpr (Saves) stream(slot + at, s);
        if (Saves && v % kStripVectors == 0) __builtin_prefetch(next_strip + at, 0, 2);
      }
    }
    result = results, recalled = recalls;
  }

  const Op& op;
  const Scan& scan;
  const Step& step;
  const int64_t num_heads, head_size, num_groups, sharing;  // `sharing` heads read one group's keys
  const int64_t strips, key_stride;
  Carver shared, own;
  float* keys_and_queries;  // [group][token][2][key_stride]
  Gates* gates;             // [head][token]
  float* decays;            // [head][token][2][key_stride]
  float* working;
};

template <class Op>
concept ScanOp = std::is_same_v<decltype(Op::scan), Scan>;

// A strip of one vector would wait for its own sums, so it has two wherever the heads allow.
template <bool ByKey = false, ScanOp Op, class Use>
auto with_scanner(const Op& op, const Step& step, char* shared, char* own, Use use) {
  if constexpr (std::is_same_v<Op, DeltaRuleOp> && !ByKey)
    if (op.scan.dt.width > op.scan.num_heads) return with_scanner<true>(op, step, shared, own, use);
  constexpr int kWide = kStripVectors > 1 ? kBlock : 2 * kBlock;
  if (op.scan.values.width / op.scan.num_heads % kWide == 0)
    return use(Scanner<Op, kWide, ByKey>(op, step, shared, own));
  return use(Scanner<Op, kBlock, ByKey>(op, step, shared, own));
}

template <ScanOp Op>
Scratch scratch_bytes(const Op& op, const Step& largest) {
  return with_scanner(op, largest, nullptr, nullptr, [](const auto& scanner) { return scanner.scratch_bytes(); });
}

template <ScanOp Op>
void run(const Op& op, const Worker& worker) {
  with_scanner(op, worker.step, worker.shared, worker.own, [&](const auto& scanner) { scanner.run(worker); });
}

}  // namespace
}  // namespace stoker
