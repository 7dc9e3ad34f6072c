// One layer's part of the paged KV cache, and how a step's keys and values get there.
//
// Every value in a page that is in use is finite. A row multiplies the values that it cannot see by
// zero, so a NaN there would spread to the tokens before it, whose pages other requests may share.
// Keys may be anything, since the score of a key that a row cannot see is replaced.
#pragma once

#include "formats.h"
#include "worker.h"

namespace stoker {
namespace {

constexpr int kPageTokens = kBlock;
constexpr int kMaxHeadSize = 512;

// A head after its norm and RoPE, with zeros up to a multiple of 16.
struct Head {
  alignas(64) float values[kMaxHeadSize];

  Head(const AttentionOp& op, const Rows& from, int64_t token, int64_t head, const Norm& norm, bool rotate) {
    normalise(row_of(from, token) + head * op.head_size, op.head_size, norm, values);
    if (!rotate || !op.rope.data) return;
    const int64_t turned = op.rope.width, size = op.rope_parts == 1 ? turned : turned / op.rope_parts;
    for (int64_t at = 0; at < turned; at += size) turn_part(values + at, row_of(op.rope, token) + at, size / 2);
  }

  static void turn_part(float* part, const float* cosines, int64_t pairs) {
    const float* sines = cosines + pairs;
    const auto turn = [&]<class T>(int64_t i, T) {
      const T x = load<T>(part + i), y = load<T>(part + pairs + i);
      store(part + i, x * load<T>(cosines + i) - y * load<T>(sines + i));
      store(part + pairs + i, y * load<T>(cosines + i) + x * load<T>(sines + i));
    };
    int64_t i = 0;
    for (; i + kLanes <= pairs; i += kLanes) turn(i, Vec{});
    for (; i < pairs; i++) turn(i, float{});
  }
};

template <class Format>
class Cache {
 public:
  explicit Cache(const AttentionOp& op)
      : blocks(ceil_div(op.head_size, kBlock)), half_bytes(blocks * Format::kBlockBytes), op(op) {}

  float key_scale() const { return op.key_scale ? *op.key_scale : 1; }
  float value_scale() const { return op.value_scale ? *op.value_scale : 1; }

  // In page 0.
  char* keys(int64_t head) const { return op.cache + 2 * head * half_bytes; }
  char* values(int64_t head) const { return keys(head) + half_bytes; }

  const int32_t* pages(const Step& step, int64_t span) const {
    return step.page_tables[span * step.num_groups + op.group];
  }

  // Tokens of one page share cache lines, so the first of them in the step writes for all.
  void write(const Worker& worker, int64_t token, int64_t head) const {
    const Span& span = worker.span_of(token);
    int64_t position = worker.position(token);
    if (position % kPageTokens != 0 && position != span.start) return;
    const int64_t page = pages(worker.step, worker.step.row_spans[token])[position / kPageTokens];
    char *key_blocks = keys(head) + page * op.page_stride, *value_blocks = key_blocks + half_bytes;
    if (position % kPageTokens == 0) memset(value_blocks, 0, half_bytes);
    const float key_unit = key_scale(), value_unit = value_scale();
    do {
      const int slot = position % kPageTokens;
      Head key(op, op.keys, token, head, op.key_norm, true);
      Head value(op, op.values, token, head, op.value_norm, false);
      if (!stays_finite(value)) [[unlikely]] {  // the key then spoils exactly the rows that see it
        memset(value.values, 0, sizeof value.values);
        key.values[0] = NAN;
      }
      for (int64_t block = 0; block < blocks; block++) {
        typename Format::Value k[kBlock], v[kBlock];
        for (int i = 0; i < kBlock; i += kLanes) {
          Format::narrow(k + i, load(key.values + block * kBlock + i) / key_unit);
          Format::narrow(v + i, load(value.values + block * kBlock + i) / value_unit);
        }
        write_column<Format>(key_blocks + block * Format::kBlockBytes, slot, k);
        for (int i = 0; i < kBlock; i++)
          store(value_blocks + block * Format::kBlockBytes + Format::offset(slot, i), v[i]);
      }
      token++, position++;
    } while (position % kPageTokens != 0 && position < span.end);
  }

  const int64_t blocks, half_bytes;  // of one head's keys, or values, in one page

 private:
  bool stays_finite(const Head& value) const {
    Ints broken{};
    if constexpr (sizeof(typename Format::Value) > 1)  // 8 bits saturate, and only they have a scale
      for (int64_t i = 0; i < op.head_size; i += kLanes) {
        typename Format::Value narrowed[kLanes];
        Format::narrow(narrowed, load(value.values + i));
        broken |= (Ints)absolute(Format::widen(narrowed)) >= 0x7f800000;
      }
    return !any(broken);
  }

  const AttentionOp& op;
};

}  // namespace
}  // namespace stoker
