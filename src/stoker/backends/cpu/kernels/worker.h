// What a kernel sees of the step and of its thread.
#pragma once

#include "abi.h"
#include "simd.h"
#include "thread_pool.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace stoker {
namespace {

struct Worker {
  ThreadPool& pool;
  int thread;
  const Step& step;
  // Scratch, which keeps nothing from one op to the next. An op that carves it ends at a barrier.
  char* shared;
  char* own;

  template <bool Alike = false, class Work>
  void for_each(int64_t count, Work work) const { pool.for_each<Alike>(thread, count, work); }
  void meet() const { for_each(0, [](int64_t) {}); }

  int64_t count(const Rows& rows) const {
    return (rows.per_output ? step.num_outputs : step.num_tokens) * rows.repeat;
  }
  const Span& span_of(int64_t token) const { return step.spans[step.row_spans[token]]; }
  int64_t position(int64_t token) const {
    return span_of(token).start + token - span_of(token).first_row;
  }
  // The slot that takes the recurrent state after this token, or -1.
  int64_t slot_after(int64_t token) const { return step.state_writes ? step.state_writes[token] : -1; }
  // Null if the step gives the token no value.
  const void* input(int64_t number, int64_t token) const {
    return step.inputs && number >= 0 ? step.inputs[number * step.num_tokens + token] : nullptr;
  }
  int64_t integer(const IntInput& source, int64_t token) const {
    if (const void* value = input(source.input, token)) return *static_cast<const int32_t*>(value);
    if (source.otherwise == IntDefault::token) return span_of(token).tokens.data[position(token)];
    if (source.otherwise == IntDefault::shifted) return position(token) + span_of(token).rope_shift;
    return source.otherwise == IntDefault::position ? position(token) : 0;
  }
};

inline float* row_of(const Rows& rows, int64_t row) { return rows.data + row * rows.stride; }

// Null for slot -1.
inline float* state_in(const States& states, int64_t slot) {
  return slot < 0 ? nullptr : reinterpret_cast<float*>(states.data + slot * states.slot_bytes);
}

// Deals out scratch. Starting from null, it measures what the same calls will need.
struct Carver {
  char* base = nullptr;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* piece = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(count * sizeof(T), 64);
#if defined(__SANITIZE_ADDRESS__)  // a gap that nothing may touch follows each piece
    used += 256;
    if (piece) {
      ASAN_UNPOISON_MEMORY_REGION(piece, count * sizeof(T));
      ASAN_POISON_MEMORY_REGION(piece + count, base + used - reinterpret_cast<char*>(piece + count));
    }
#endif
    return piece;
  }
};

// Writes norm(x), with zeros up to a whole vector.
inline void normalise_vectors(const float* x, int64_t width, const Norm& norm, float* out) {
  const int64_t whole = round_up(width, kLanes);
  if (norm.kind == NormKind::none) {
    for (int64_t i = 0; i < whole; i += kLanes) store(out + i, first_lanes(load(x + i), width - i));
    return;
  }
  Vec sum{}, squares{};
  if (norm.kind == NormKind::centered)
    for (int64_t i = 0; i < whole; i += kLanes) sum += first_lanes(load(x + i), width - i);
  const float mean = sum_lanes(sum) / float(width);
  for (int64_t i = 0; i < whole; i += kLanes) {
    const Vec value = first_lanes(load(x + i) - mean, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1 / sqrtf(sum_lanes(squares) / float(width) + float(norm.eps));
  const float *const weight = norm.weight, *const bias = norm.bias;
  for (int64_t i = 0; i < whole; i += kLanes) {
    Vec value = (load(x + i) - mean) * scale;
    if (weight) value *= load(weight + i);
    if (bias) value += load(bias + i);
    store(out + i, first_lanes(value, width - i));
  }
}

// The same, with zeros up to a multiple of 32.
inline void normalise(const float* x, int64_t width, const Norm& norm, float* out) {
  for (int64_t i = round_up(width, kLanes); i < round_up(width, 32); i += kLanes) store(out + i, Vec{});
  normalise_vectors(x, width, norm, out);
}

}  // namespace
}  // namespace stoker
