// Caches that are read a row at a time, in any order, and so keep each row whole.
//
// A row is padded with zeros to a multiple of 16 values. Readers widen the rows that they want to
// float32, in the layout that their product takes, so no product is compiled for each type.
#pragma once

#include "cache.h"

namespace stoker {
namespace {

template <class Format>
Vec widen_at(const char* row, int64_t column) {
  const char* from = row + column * sizeof(typename Format::Value);
  if constexpr (sizeof(typename Format::Value) == 1)
    return Format::Codec::widen(load<Octets>(from));
  else
    return Format::widen(from);
}

// Block `b` of the row goes to `to + b * stride`.
template <class Format>
void widen_row(const char* row, int64_t blocks, float* to, int64_t stride) {
  for (int64_t column = 0; column < blocks * kBlock; column += kBlock, to += stride)
#pragma GCC unroll 4
    for (int i = 0; i < kBlock; i += kLanes) store(to + i, widen_at<Format>(row, column + i));
}

// Writes `values / scale`, with its padding, and returns the end of that.
inline char* narrow_row(Element element, const float* values, int64_t width, char* to, float scale = 1) {
  return with_cache_format(element, [&]<class Format>(Format) {
    auto* at = reinterpret_cast<typename Format::Value*>(to);
    for (int64_t i = 0; i < round_up(width, kBlock); i += kLanes, at += kLanes)
      Format::narrow(at, first_lanes(load(values + i), width - i) / scale);
    return reinterpret_cast<char*>(at);
  });
}

inline void prefetch_row(const char* row, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(row + i, 0, 2);
}

// The token that a row of an op's queries belongs to.
inline int64_t token_of(const Worker& worker, const Rows& rows, int64_t row) {
  return rows.per_output ? worker.step.output_rows[row] : row;
}

// A `RowCache` as one token's sequence has it.
class SequenceRows {
 public:
  SequenceRows(const RowCache& cache, const Worker& worker, int64_t token)
      : cache(cache),
        table(worker.step.page_tables[worker.step.row_spans[token] * worker.step.num_groups + cache.group]) {}

  char* operator[](uint32_t row) const {
    const uint32_t tokens = cache.tokens_per_row, last = (row + 1) * tokens - 1;
    return cache.data + table[last / kPageTokens] * cache.page_stride + last % kPageTokens / tokens * cache.row_bytes;
  }

 private:
  const RowCache& cache;
  const int32_t* table;
};

}  // namespace
}  // namespace stoker
