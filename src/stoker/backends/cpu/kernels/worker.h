// What a kernel sees of the step and of its thread.
#pragma once

#include "abi.h"
#include "simd.h"
#include "team.h"

namespace stoker {
namespace {

struct Worker {
  Team& team;
  int thread;
  const Step& step;
  char* shared;  // scratch; neither piece keeps its contents from one op to the next
  char* own;

  template <class Work>
  void for_each(int64_t count, Work work) const { team.for_each(thread, count, work); }

  int64_t count(const Rows& rows) const { return rows.per_output ? step.num_outputs : step.num_tokens; }
  const Span& span_of(int64_t token) const { return step.spans[step.row_spans[token]]; }
  int64_t position(int64_t token) const {
    return span_of(token).start + token - span_of(token).first_row;
  }
};

inline float* row_of(const Rows& rows, int64_t row) { return rows.data + row * rows.stride; }

// Deals out scratch. Starting from null, it measures what the same calls will need.
struct Carver {
  char* base = nullptr;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* piece = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(count * sizeof(T), 64);
    return piece;
  }
};

// Hands `use` the index and value of each vector of norm(x), with zeros up to a multiple of 16.
template <class Use>
void normalise(const float* x, int64_t width, const Norm& norm, Use use) {
  const int64_t padded = round_up(width, 16);
  if (!norm.weight) {
    for (int64_t i = 0; i < padded; i += kLanes) use(i, load_first(x + i, width - i));
    return;
  }
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec value = load_first(x + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1 / sqrtf(sum_lanes(squares) / float(width) + float(norm.eps));
  for (int64_t i = 0; i < padded; i += kLanes)
    use(i, load_first(x + i, width - i) * scale * load(norm.weight + i));
}

}  // namespace
}  // namespace stoker
