// The second product of LoRA, within the linear layer that it adds to. As an op of its own it would
// write a matrix as wide as that layer's for the sake of a few multiplications.
#pragma once

#include "panel.h"
#include "tile.h"
#include "worker.h"

namespace stoker {
namespace {

class Adapters {
 public:
  explicit Adapters(const LinearOp& op) : op(op), routing(op.adapters) {}

  bool in_use() const {
    return op.num_terms && routing.starts[routing.first_held] < routing.starts[routing.first_held + routing.num_held];
  }

  // Asks memory for what `multiply` will read for this panel.
  [[gnu::noinline]] void prefetch(int64_t panel) const {
    const int32_t* starts = routing.starts + routing.first_held;
    for (int half = 0; half < 2; half++) {
      const Strip strip = find(2 * panel + half);
      for (int64_t expert = 0; strip.term && expert < routing.num_held; expert++)
        for (int64_t depth = 0; starts[expert] < starts[expert + 1] && depth < strip.term->up.depth; depth += kBlock) {
          const char* block = strip.block(expert, depth);
          for (int64_t at = 0; at < strip.term->up.block_bytes; at += kCacheLine) __builtin_prefetch(block + at, 0, 2);
        }
    }
  }

  // Writes [count][32]: what each row's adapter adds to this panel, or zeros.
  [[gnu::noinline]] void multiply(int64_t panel, int64_t first_row, int64_t count, float* out) const {
    with_format(op.terms->up.element, [&]<class Format>(Format) {
      for (int half = 0; half < 2; half++) {
        const Strip strip = find(2 * panel + half);
        for (int64_t row = 0; row < count; row++)
          multiply_row<Format>(strip, first_row + row, out + row * kPanel + half * kBlock);
      }
    });
  }

 private:
  struct Strip {
    const AdapterTerm* term;  // null where no adapter reaches
    int64_t number;           // within its matrix

    const char* block(int64_t expert, int64_t depth) const {
      return Panel(term->up, expert * term->up.num_panels + number / 2).block(depth, number % 2 * kBlock);
    }
  };

  Strip find(int64_t strip) const {
    for (const AdapterTerm* term = op.terms; term < op.terms + op.num_terms; term++) {
      const int64_t offset = strip - term->first_strip, number = offset / term->strip_step;
      if (offset >= 0 && offset % term->strip_step == 0 && number < term->num_strips) return {term, number};
    }
    return {};
  }

  template <class Format>
  [[gnu::always_inline]] void multiply_row(const Strip& strip, int64_t row, float* out) const {
    const int64_t expert = routing.experts[row] - routing.first_held;
    Vec sums[kStripVectors]{};
    for (int64_t depth = 0; strip.term && expert >= 0 && depth < strip.term->up.depth; depth += kBlock) {
      alignas(64) typename Format::Input inputs[kBlock];
      const float* low = row_of(strip.term->low, row) + depth;  // zeros past the rank, as its weights are
      for (int i = 0; i < kBlock; i += kLanes) Format::store_inputs(inputs + i, load(low + i));
      asm volatile("" : "+m"(inputs));  // a broadcast is free from memory, and a shuffle from a register
      const char* block = strip.block(expert, depth);
#pragma GCC unroll 16
      for (int step = 0; step < kBlock; step += Format::kInputsPerStep)
        for (int v = 0; v < kStripVectors; v++)
          sums[v] = Format::accumulate(sums[v], Format::weights(block, step, v * kLanes), Format::broadcast(inputs + step));
    }
    for (int v = 0; v < kStripVectors; v++) store(out + v * kLanes, sums[v]);
  }

  const LinearOp& op;
  const Routing& routing;
};

}  // namespace
}  // namespace stoker
