// One layer's part of the paged KV cache, and how a step's keys and values get there.
//
// Every value in a page that is in use is finite. A row multiplies the values that it cannot see by
// zero, so a NaN there would spread to the tokens before it, whose pages other requests may share.
// Keys may be anything, since the score of a key that a row cannot see is replaced. Of a latent
// layer's, that goes for the rotary part alone.
#pragma once

#include <type_traits>

#include "tile.h"
#include "worker.h"

namespace stoker {
namespace {

constexpr int kPageTokens = kBlock;
constexpr int kMaxHeadSize = 512;

// A head, or one part of a latent one, after its norm and with zeros up to a multiple of 16.
struct Head {
  alignas(64) float values[kMaxHeadSize];
  const int64_t padded;

  Head(const float* from, int64_t size, const Norm& norm = {}) : padded(round_up(size, kBlock)) {
    normalise(from, size, norm, values);
  }

  // By RoPE, if the layer has it.
  void turn(const AttentionOp& op, int64_t token) {
    if (!op.rope.data) return;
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
  using Value = typename Format::Value;

 public:
  explicit Cache(const AttentionOp& op)
      : is_latent(op.rotary_size), blocks(ceil_div(op.head_size, kBlock)),
        key_blocks(blocks + ceil_div(op.rotary_size, kBlock)),
        values_start(is_latent ? 0 : blocks * Format::kBlockBytes),
        head_bytes(values_start + key_blocks * Format::kBlockBytes), op(op) {}

  float key_scale() const { return op.key_scale ? *op.key_scale : 1; }
  float value_scale() const { return is_latent ? key_scale() : op.value_scale ? *op.value_scale : 1; }

  // In page 0.
  char* keys(int64_t head) const { return op.cache + head * head_bytes; }
  char* values(int64_t head) const { return keys(head) + values_start; }

  // Writes the step's keys and values, if the layer has its own. It ends at a barrier.
  void write(const Worker& worker) const {
    const int64_t tokens = op.keys.data ? worker.step.num_tokens : 0, heads = op.num_kv_heads;
    worker.for_each(ceil_div(tokens, kPageTokens) * heads, [&](int64_t task) {
      const int64_t first = task / heads * kPageTokens;
      for (int64_t token = first; token < lesser(tokens, first + kPageTokens); token++)
        write(worker, token, task % heads);
    });
  }

  const bool is_latent;
  const int64_t blocks, key_blocks;        // of a value; of a key, with its rotary part
  const int64_t values_start, head_bytes;  // of one KV head in one page

 private:
  // Tokens of one page share cache lines, so the first of them in the step writes for all.
  void write(const Worker& worker, int64_t token, int64_t head) const {
    const Span& span = worker.span_of(token);
    int64_t position = worker.position(token);
    if (position % kPageTokens != 0 && position != span.start) return;
    const Step& step = worker.step;
    const int64_t page = step.page_tables[step.row_spans[token] * step.num_groups + op.group][position / kPageTokens];
    char* const start = keys(head) + page * op.page_stride;
    if (position % kPageTokens == 0) memset(start + values_start, 0, head_bytes - values_start);
    do {
      const int slot = position % kPageTokens;
      is_latent ? write_latent(start, slot, token) : write_pair(start, slot, token, head);
      token++, position++;
    } while (position % kPageTokens != 0 && position < span.end);
  }

  void write_pair(char* start, int slot, int64_t token, int64_t head) const {
    const float* raw_key = row_of(op.keys, token) + head * op.head_size;
    const float* raw_value = row_of(op.values, token) + head * op.head_size;
    if (head + 1 < op.num_kv_heads)  // for the next task
      prefetch<0>(raw_key + op.head_size, op.head_size), prefetch<0>(raw_value + op.head_size, op.head_size);
    Head key(raw_key, op.head_size, op.key_norm);
    key.turn(op, token);
    Value k[kMaxHeadSize], v[kMaxHeadSize];
    narrow_both(key, Head(raw_value, op.head_size, op.value_norm), k, v);
    for (int64_t block = 0; block < blocks; block++, start += Format::kBlockBytes) {
      write_column<Format>(start, slot, k + block * kBlock);
      write_step(start + values_start, slot, v + block * kBlock);
    }
  }

  void write_latent(char* start, int slot, int64_t token) const {
    Head rotary(row_of(op.rotary_keys, token), op.rotary_size);
    rotary.turn(op, token);
    Value both[2 * kMaxHeadSize];
    narrow_both(rotary, Head(row_of(op.keys, token), op.head_size, op.key_norm), both + blocks * kBlock, both);
    for (int64_t block = 0; block < key_blocks; block++, start += Format::kBlockBytes)
      write_step(start, slot, both + block * kBlock);
  }

  void narrow_both(Head& key, const Head& value, Value* k, Value* v) const {
    narrow(value, value_scale(), v);
    if (!is_finite(v)) [[unlikely]] {  // the key then spoils exactly the rows that see it
      memset(v, 0, value.padded * sizeof(Value));
      key.values[0] = NAN;
    }
    narrow(key, key_scale(), k);
  }

  // Only 8 bits have a scale, and they saturate.
  static void narrow(const Head& head, float scale, Value* to) {
    for (int64_t i = 0; i < head.padded; i += kLanes)
      Format::narrow(to + i, sizeof(Value) == 1 ? load(head.values + i) / scale : load(head.values + i));
  }

  bool is_finite(const Value* values) const {
    Ints broken{};
    if constexpr (sizeof(Value) > 1)
      for (int64_t i = 0; i < op.head_size; i += kLanes)
        broken |= (Ints)absolute(Format::widen(values + i)) >= 0x7f800000;
    return !any(broken);
  }

  // One step of depth of a block, for its 16 columns.
  static void write_step(char* block, int depth, const Value* values) {
    if constexpr (Format::kRun == 1) {
      memcpy(block + Format::offset(depth, 0), values, kBlock * sizeof(Value));
    } else {  // a lane also has the step before, or else the next, which is yet to come
      using Pair = std::conditional_t<sizeof(Value) == 2, uint32_t, uint16_t>;
      constexpr int kBits = 8 * sizeof(Value);
      for (int i = 0; i < kBlock; i += kLanes) {
        char* at = block + Format::offset(depth & ~1, i);
        const auto fresh = __builtin_convertvector(load<Vector<Value>>(values + i), Vector<Pair>);
        store(at, depth & 1 ? (load<Vector<Pair>>(at) & ((1 << kBits) - 1)) | fresh << kBits : fresh);
      }
    }
  }

  const AttentionOp& op;
};

}  // namespace
}  // namespace stoker
