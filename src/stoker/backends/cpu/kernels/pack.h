// Checkpoint tensors into packed matrices, and rows back out of them for embeddings.
#pragma once

#include <type_traits>

#include "formats.h"
#include "worker.h"

namespace stoker {
namespace {

// The destination starts as zeros, which is what its padding has to be.
template <class From, class To>
void pack_strip(const PackOp& op, int64_t strip) {
  using Source = typename From::Value;
  const int64_t depth = op.matrix.depth, columns = lesser<int64_t>(kBlock, op.num_rows - strip * kBlock);
  for (int64_t k = 0; k < depth; k += kBlock) {
    char* block = block_of<To>(op.matrix, op.first_strip + strip * op.strip_step, k / kBlock);
    for (int column = 0; column < columns; column++) {
      const char* source = op.source + ((strip * kBlock + column) * depth + k) * sizeof(Source);
      Source padded[kBlock] = {};
      if (depth - k < kBlock)
        source = static_cast<char*>(memcpy(padded, source, (depth - k) * sizeof(Source)));
      if constexpr (std::is_same_v<From, To>) {
        write_column<To>(block, column, source);
      } else {
        typename To::Value converted[kBlock];
        for (int i = 0; i < kBlock; i += kLanes)
          To::narrow(converted + i, From::widen(source + i * sizeof(Source)));
        write_column<To>(block, column, converted);
      }
    }
  }
}

inline void run(const PackOp& op, const Worker& worker) {
  with_format(op.source_element, [&]<class From>(From) {
    with_format(op.matrix.element, [&]<class To>(To) {
      worker.for_each(ceil_div(op.num_rows, kBlock), [&](int64_t strip) { pack_strip<From, To>(op, strip); });
    });
  });
}

// The table is packed like any matrix, so a model whose head is tied to it holds it once.
inline void run(const EmbedOp& op, const Worker& worker) {
  with_format(op.table.element, [&]<class Format>(Format) {
    worker.for_each(worker.step.num_tokens, [&](int64_t token) {
      const int32_t id = worker.span_of(token).tokens.data[worker.position(token)];
      for (int64_t k = 0; k < op.table.depth; k += kBlock) {
        typename Format::Value values[kBlock];
        read_column<Format>(block_of<Format>(op.table, id / kBlock, k / kBlock), id % kBlock, values);
        for (int i = 0; i < kBlock; i += kLanes) store(row_of(op.out, token) + k + i, Format::widen(values + i));
      }
    });
  });
}

}  // namespace
}  // namespace stoker
