// The numbers behind a Gumbel watermark's noise. A detector computes them again from the key and
// the text, so they are fixed: vLLM calls this function "philox4x32-10-v1".
#pragma once

#include <algorithm>
#include <array>

#include "worker.h"

namespace stoker {
namespace {

using PhiloxWords = std::array<uint32_t, 4>;

// Philox4x32-10, of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
inline PhiloxWords philox(PhiloxWords x, uint64_t key) {
  uint32_t low = uint32_t(key), high = uint32_t(key >> 32);
#pragma GCC unroll 10
  for (int round = 0; round < 10; round++, low += 0x9e3779b9, high += 0xbb67ae85) {
    const uint64_t a = uint64_t{0xd2511f53} * x[0], b = uint64_t{0xcd9e8d57} * x[2];
    x = {uint32_t(b >> 32) ^ x[1] ^ low, uint32_t(b), uint32_t(a >> 32) ^ x[3] ^ high, uint32_t(a)};
  }
  return x;
}

// Whether the token at `position` is marked. Its context must be all output, and new: the same
// noise a second time would favour the same token, and the text would loop.
inline bool is_marked(const Span& span, int64_t position) {
  const Watermark& mark = span.sampling->watermark;
  const int64_t width = mark.context_width;
  if (width == 0 || position - width < span.num_prompt_tokens) return false;
  const int32_t *tokens = span.tokens.data, *context = tokens + position - width;
  const int32_t* first = tokens + greater(mark.searches_prompt ? 0 : span.num_prompt_tokens,
                                          position - width - lesser(mark.history, position));
  return std::search(first, context + width, context, context + width) == context;
}

// For the tokens from some multiple of 4, one less the number that a detector scores.
class MarkedUniform {
 public:
  MarkedUniform(const Span& span, int64_t position) {
    const Watermark& mark = span.sampling->watermark;
    const uint32_t width = uint32_t(mark.context_width);
    const int32_t* context = span.tokens.data + position - width;
    state = {0x574d4358, width, 0, 0};
    for (uint32_t at = 0; at < width; at += 4) {
      for (uint32_t i = 0; i < 4; i++) state[i] ^= at + i < width ? uint32_t(context[at + i]) : ~i;
      state = philox(state, mark.key ^ at);
    }
    key = mark.key ^ (uint64_t{0x574d544b} << 32 | state[3]);
  }

  Vec operator()(int64_t first) const {
    PhiloxWords words[kLanes / 4];
    for (int i = 0; i < kLanes / 4; i++)
      words[i] = philox({uint32_t(first / 4 + i), state[0], state[1], state[2]}, key);
    const Vec whole = __builtin_convertvector(bit_cast<Ints>(load<Bits>(words) >> 8), Vec);
    return 1.f - greater(whole, splat(1)) * 0x1p-24f;
  }

 private:
  PhiloxWords state;
  uint64_t key;
};

}  // namespace
}  // namespace stoker
