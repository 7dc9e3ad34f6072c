// From a row of logits to a token and its logprobs. `backends/torch/sampling.py` is the plain form.
#pragma once

#include <algorithm>

#include "watermark.h"
#include "worker.h"

namespace stoker {
namespace {

// Logits or scores, followed by -infinity up to a whole vector.
struct Values {
  float* data;
  int64_t size;

  void pad() const { store(data + size, splat(-INFINITY)); }

  template <class Use>
  void each(Use use) const {
    for (int64_t i = 0; i < size; i += kLanes) use(i, load(data + i));
  }

  // NaN if any value is.
  float largest() const {
    Vec highest = splat(-INFINITY);
    Ints broken{};
    each([&](int64_t, Vec x) { highest = greater(highest, x), broken |= x != x; });
    return any(broken) ? NAN : max_lane(highest);
  }

  int64_t find(float value) const {
    int64_t i = 0;
    while (!any(load(data + i) == value)) i += kLanes;
    while (data[i] != value) i++;
    return i;
  }

  int64_t count_above(float floor) const {
    Ints count{};
    each([&](int64_t, Vec x) { count -= x > floor; });
    return sum_lanes(count);
  }

  float mass_from(float floor, float largest) const {
    Vec mass{};
    each([&](int64_t, Vec x) { mass += x >= floor ? exp(x - largest) : Vec{}; });
    return sum_lanes(mass);
  }

  // Some value that at least `count` values reach, and usually not many more.
  float floor_for(int64_t count, float largest) const {
    for (float gap = 4; gap < 300; gap *= 2)
      if (count_above(largest - gap) >= count) return largest - gap;
    return -INFINITY;
  }
};

// The bits of a float as an integer that sorts like it. The mapping is its own inverse.
inline int32_t sortable(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

inline uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

inline Bits scramble(Bits x) {
  x = (x ^ (x >> 16)) * 0x7feb352d;
  x = (x ^ (x >> 15)) * 0x846ca68b;
  return x ^ (x >> 16);
}

// A number between 0 and 1 for each of some tokens.
inline Vec uniform(uint64_t key, Bits token_ids) {
  const Bits hash = scramble(scramble(token_ids + uint32_t(key)) ^ uint32_t(key >> 32));
  const Vec whole = __builtin_convertvector(bit_cast<Ints>(hash >> 1), Vec);
  return lesser((whole + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
}

// Gumbel noise: the largest of logit plus noise is a sample from the softmax.
inline Vec noise(Vec u) {
  // Unlikely tokens win when u is tiny, where 1 - u would round their chances away.
  return -log(u < 0.01f ? u + u * u * (0.5f + u * (1.f / 3)) : -log(1.f - u));
}
constexpr float kNoiseRange = 26;  // no token this far below the best can win

// Noise is below -ln(u), and a float's bits are a logarithm that errs low. The rest covers rounding.
inline Vec most_noise(Vec u) {
  return __builtin_convertvector(bit_cast<int32_t>(1.f) - bit_cast<Ints>(u), Vec) * (kLn2 * 0x1p-23f) + 0.01f;
}

class Sampler {
 public:
  Sampler(const SampleOp& op, char* scratch) : op(op), vocabulary(op.logits.width), own{scratch} {
    processed = {own.take<float>(vocabulary + kLanes), vocabulary};
    candidates = {own.take<float>(vocabulary + kLanes), 0};
    ids = own.take<int32_t>(vocabulary + kLanes);
    masses = own.take<float>(vocabulary + kLanes);
  }

  Scratch scratch_bytes() const { return {0, own.used}; }

  void sample(const Worker& worker, int64_t output) {
    const int64_t token = worker.step.output_rows[output], next = worker.position(token) + 1;
    const Span& span = worker.span_of(token);
    const Sampling& sampling = *span.sampling;
    const Values raw{row_of(op.logits, output), vocabulary};
    raw.pad();
    Sampled& result = op.sampled[output] = {-1, 0, 0};
    const int64_t sample_number = next - (span.tokens.size - span.num_drafts);
    const bool known = sample_number < 0;
    if (!known && span.masks) keep_only(raw, span.masks + sample_number * ceil_div(vocabulary, 32));
    if (!isfinite(raw.largest())) return;

    result.token_id = known ? span.tokens.data[next] : sample_token(raw, span, next);
    const int64_t wanted = known ? sampling.prompt_logprobs : sampling.logprobs;
    if (wanted < 0 || result.token_id < 0) return;
    const TokenIds named = known ? candidates_at(sampling, next - 1)
                                 : TokenIds{sampling.named, sampling.named ? wanted : 0};
    report(op.report_processed && !known ? processed : raw, known ? wanted : wanted - named.size, named, result,
           output * worker.step.top_stride);
  }

 private:
  static TokenIds candidates_at(const Sampling& sampling, int64_t position) {
    const int64_t first = (position - sampling.candidates_start) * sampling.candidates_width;
    if (first < 0 || first >= sampling.candidates.size) return {};
    return {sampling.candidates.data + first, sampling.candidates_width};
  }

  // A logit of NaN or +infinity comes out as NaN, so that no mask hides a broken row.
  static void keep_only(const Values& logits, const uint32_t* mask) {
    const Bits lane_bits = (Bits{} + 1) << bit_cast<Bits>(lane_numbers());
    logits.each([&](int64_t i, Vec x) {
      store(logits.data + i, (lane_bits & (mask[i / 32] >> i % 32)) != 0 ? x : x - INFINITY);
    });
  }

  int64_t sample_token(const Values& raw, const Span& span, int64_t position) {
    const Sampling& sampling = *span.sampling;
    mask_and_bias(raw, span);
    penalise(span, position);
    if (const float temperature = sampling.temperature; temperature != 0 && temperature != 1)
      processed.each([&](int64_t i, Vec x) { store(processed.data + i, x / temperature); });
    const float largest = processed.largest();
    if (!isfinite(largest)) return -1;
    if (sampling.temperature == 0) return processed.find(largest);

    const float floor = cutoff(sampling, largest);
    if (op.report_processed)
      processed.each([&](int64_t i, Vec x) { store(processed.data + i, x >= floor ? x : splat(-INFINITY)); });
    const float lowest = greater(floor, largest - kNoiseRange);
    if (is_marked(span, position)) return draw(MarkedUniform(span, position), lowest, largest);
    const uint64_t key = scramble(scramble(sampling.seed + 0x9e3779b97f4a7c15) + position + span.lead);
    const auto seeded = [key](int64_t first) { return uniform(key, (Bits)lane_numbers() + uint32_t(first)); };
    return draw(seeded, lowest, largest);
  }

  // The first token with the best logit plus noise. Hardly any can beat the best so far, and only
  // those need their noise's logarithms.
  template <class Uniform>
  int64_t draw(Uniform uniform_from, float floor, float largest) const {
    float best = -INFINITY;
    int64_t winner = -1;
    processed.each([&](int64_t first, Vec x) {
      if (!any(x >= floor)) return;
      const Vec u = uniform_from(first);
      const Vec lead = x >= floor ? x - largest : splat(-INFINITY);
      if (!any(lead + most_noise(u) > best)) return;
      const Vec scores = lead + noise(u);
      for (int lane = 0; lane < kLanes; lane++)
        if (scores[lane] > best) best = scores[lane], winner = first + lane;
    });
    return winner;
  }

  void mask_and_bias(const Values& raw, const Span& span) const {
    const Sampling& sampling = *span.sampling;
    float* logits = processed.data;
    raw.each([&](int64_t i, Vec x) { store(logits + i, sampling.allowed.size < 0 ? x : splat(-INFINITY)); });
    for (int64_t i = 0; i < sampling.allowed.size; i++)
      logits[sampling.allowed.data[i]] = raw.data[sampling.allowed.data[i]];
    for (int64_t i = 0; i < span.banned.size; i++) logits[span.banned.data[i]] = -INFINITY;
    for (int64_t i = 0; i < sampling.biased.size; i++) logits[sampling.biased.data[i]] += sampling.biases[i];
  }

  void penalise(const Span& span, int64_t length) const {
    const float repetition = span.sampling->repetition_penalty, frequency = span.sampling->frequency_penalty,
                presence = span.sampling->presence_penalty;
    if (repetition == 1 && frequency == 0 && presence == 0) return;
    const int32_t* tokens = span.tokens.data;
    int32_t* counts = ids;  // how often a token is in the output, or -1 once it has been dealt with
    const int64_t first = span.sampling->penalises_prompt ? 0 : span.num_prompt_tokens;
    for (int64_t i = first; i < length; i++) counts[tokens[i]] = 0;
    for (int64_t i = span.num_prompt_tokens; i < length; i++) counts[tokens[i]]++;
    for (int64_t i = first; i < length; i++) {
      int32_t& count = counts[tokens[i]];
      float& logit = processed.data[tokens[i]];
      if (count < 0 || logit == -INFINITY) continue;
      // The bounds keep an extreme penalty finite, even at the lowest temperature.
      logit = logit > 0 ? lesser(logit / repetition, 1e35f) : greater(logit * repetition, -1e35f);
      if (count > 0) logit = logit - frequency * float(count) - presence;
      count = -1;
    }
  }

  // The lowest logit that min-p, top-k and top-p leave.
  float cutoff(const Sampling& sampling, float largest) {
    float floor = sampling.min_p > 0 ? largest + float(::log(sampling.min_p)) : -INFINITY;
    if (sampling.top_k > 0) {
      floor = greater(floor, processed.floor_for(sampling.top_k, largest));
      gather(processed, floor);
      candidates.each([&](int64_t i, Vec) { store(masses + i, splat(1)); });
      floor = highest_floor_with(float(sampling.top_k), floor, largest);
    }
    if (sampling.top_p < 1) {
      const double total = processed.mass_from(floor, largest);
      // Even all the tokens below this bound together weigh less than what top-p cuts off.
      floor = greater(floor, largest + float(::log((1 - sampling.top_p) * total / double(vocabulary + 1))));
      gather(processed, floor);
      candidates.each([&](int64_t i, Vec x) { store(masses + i, exp(x - largest)); });
      floor = highest_floor_with(float(sampling.top_p * total), floor, largest);
    }
    return floor;
  }

  // Bisects over the bits of a float: 32 vector passes at most, and no sorting.
  float highest_floor_with(float wanted_mass, float lowest, float highest) const {
    int64_t low = sortable(bit_cast<int32_t>(lowest)), high = sortable(bit_cast<int32_t>(highest));
    while (low < high) {
      const int64_t middle = high - (high - low) / 2;
      const float floor = bit_cast<float>(sortable(int32_t(middle)));
      Vec mass{};
      candidates.each([&](int64_t i, Vec x) { mass += x >= floor ? load(masses + i) : Vec{}; });
      if (sum_lanes(mass) >= wanted_mass)
        low = middle;
      else
        high = middle - 1;
    }
    return bit_cast<float>(sortable(int32_t(low)));
  }

  // Fills `candidates` and `ids` with the values that reach `floor`.
  void gather(const Values& from, float floor) {
    int64_t count = 0;
    from.each([&](int64_t first, Vec x) {
      if (!any(x >= floor)) return;
      for (int64_t id = first; id < lesser(first + kLanes, vocabulary); id++) {
        candidates.data[count] = from.data[id];
        ids[count] = int32_t(id);
        count += from.data[id] >= floor;
      }
    });
    candidates.size = count;
    candidates.pad();
  }

  // The token's own score, those of the best tokens, and then those of the named ones.
  void report(const Values& logits, int64_t num_best, TokenIds named, Sampled& result, int64_t top_offset) {
    const float largest = logits.largest();
    const float log_mass = op.report_logits ? 0 : logf(logits.mass_from(-INFINITY, largest));
    const auto value = [&](int64_t id) {
      return op.report_logits ? logits.data[id] : logits.data[id] - largest - log_mass;
    };
    result.logprob = value(result.token_id);
    result.rank = 1 + logits.count_above(logits.data[result.token_id]);
    const int32_t* top = num_best ? best(logits, num_best, largest) : nullptr;
    for (int64_t i = 0; i < num_best + named.size; i++) {
      const int32_t id = i < num_best ? top[i] : named.data[i - num_best];
      op.top_token_ids[top_offset + i] = id;
      op.top_logprobs[top_offset + i] = value(id);
    }
  }

  // The `count` best tokens, by score and then by id.
  const int32_t* best(const Values& logits, int64_t count, float largest) {
    gather(logits, logits.floor_for(count, largest));
    std::partial_sort(ids, ids + count, ids + candidates.size, [&](int32_t a, int32_t b) {
      return logits.data[a] > logits.data[b] || (logits.data[a] == logits.data[b] && a < b);
    });
    return ids;
  }

  const SampleOp& op;
  const int64_t vocabulary;
  Carver own;
  Values processed, candidates;
  int32_t* ids;
  float* masses;
};

inline Scratch scratch_bytes(const SampleOp& op, const Step&) { return Sampler(op, nullptr).scratch_bytes(); }

inline void run(const SampleOp& op, const Worker& worker) {
  Sampler sampler(op, worker.own);
  worker.for_each(worker.step.num_outputs, [&](int64_t output) { sampler.sample(worker, output); });
}

}  // namespace
}  // namespace stoker
