// The machine's two ceilings: how fast it reads memory, and how fast it multiplies.
#pragma once

#include "linear.h"

namespace stoker {
namespace {

inline void run(const ReadProbeOp& op, const Worker& worker) {
  constexpr int64_t kChunk = 1 << 20;
  Bits checksum{};
  worker.for_each(op.bytes / kChunk, [&](int64_t chunk) {
    Bits sum{};
    // In as many streams as weights can be read in, so that none of them exceeds the ceiling.
    constexpr int64_t kPart = kChunk / kSheets, kAhead = kSheets == 1 ? 4096 : 512;
    for (const char *first = op.data + chunk * kChunk, *end = first + kPart; first < end; first += 64)
#pragma GCC unroll 4
      for (int sheet = 0; sheet < kSheets; sheet++) {
        __builtin_prefetch(first + sheet * kPart + kAhead, 0, 2);
        for (size_t i = 0; i < 64; i += sizeof sum) sum ^= load<Bits>(first + sheet * kPart + i);
      }
    checksum ^= sum;
  });
  op.results[worker.thread] = float(sum_lanes(checksum));
}

// Repeats `advance` on sums in registers, each of which waits only for itself. Returns their total.
template <class Sum, class Advance>
float repeated(int64_t rounds, Advance advance) {
  Sum sums[kSumRegisters / 2][2], total{};
#pragma GCC unroll 24
  for (int i = 0; i < kSumRegisters; i++) sums[i / 2][i % 2] = __builtin_convertvector(Ints{} + i, Sum);
  for (int64_t round = 0; round < rounds; round++)
#pragma GCC unroll 12
    for (auto& pair : sums) advance(pair);
#pragma GCC unroll 12
  for (const auto& pair : sums) total = (Sum)((Bits)total ^ (Bits)pair[0] ^ (Bits)pair[1]);
  return float(sum_lanes((Bits)total));
}

// These run the instructions of a product's inner loop, with no loads, unpacking or scales. `result` is
// also their seed. They return how many multiply-adds each lane of a sum takes in a round.
template <class Format>
int probe(const FloatProduct<Format>&, int64_t rounds, float& result) {
  typename Format::Input inputs[kLanes];
  Format::store_inputs(inputs, splat(lesser(result, 0.f) + 0.001f));
  const auto factor = Format::broadcast(inputs);
  const auto advance = [&](Vec& sum) { sum = Format::accumulate(sum, factor, (typename Format::Operand)sum); };
  result = repeated<Vec>(rounds, [&](Vec (&pair)[2]) { advance(pair[0]), advance(pair[1]); });
  return Format::kInputsPerStep;
}

inline int probe(const FixedProduct&, int64_t rounds, float& result) {
  const Ints seed = (Ints)splat(result);
  const auto advance = [&](Bits& sum) { FixedProduct::accumulate(sum, seed, seed, seed, seed); };
  result = repeated<Bits>(rounds, [&](Bits (&pair)[2]) { advance(pair[0]), advance(pair[1]); });
  return 4;
}

template <int Run>
int probe(IntegerProduct<Run> product, int64_t rounds, float& result) {
  const Bytes seed = (Bytes)splat(result), weights[] = {seed & 31, ~seed & 31};
#if defined(STOKER_I8MM)
  const auto advance = [&](Ints& sum) { sum = vmmlaq_s32(sum, (int8x16_t)weights[0], (int8x16_t)weights[1]); };
  result = repeated<Ints>(rounds, [&](Ints (&pair)[2]) { advance(pair[0]), advance(pair[1]); });
  return void(product), 8;
#else
  product.read_levels();
  if (product.is_wide()) {
    const auto advance = [split = SplitWeights(seed)](Ints& sum) { sum = settled(dot(sum, split, (Bytes)sum)); };
    result = repeated<Ints>(rounds, [&](Ints (&pair)[2]) { advance(pair[0]), advance(pair[1]); });
  } else {
    result = repeated<Ints>(rounds, [&](Ints (&pair)[2]) { narrow_dots(pair, weights, (Bytes)pair[0]); });
  }
  return 4;
#endif
}

inline void run(const MultiplyProbeOp& op, const Worker& worker) {
  const int each = with_product(op.matrix, op.exact, [&]<class Product>(std::type_identity<Product>) {
    return probe(Product(op.matrix), op.rounds, op.results[worker.thread]);
  });
  if (worker.thread == 0) *op.flops_per_thread = op.rounds * kSumRegisters * kLanes * each * 2;
}

}  // namespace
}  // namespace stoker
