// Checkpoint tensors into packed matrices. A destination starts as zeros, which is its padding.
#pragma once

#include <type_traits>

#include "quantize.h"
#include "worker.h"

namespace stoker {
namespace {

class StripPacker {
 public:
  StripPacker(const PackOp& op, int64_t strip)
      : op(op), matrix(op.matrix), first_row(strip * kBlock), columns(lesser<int64_t>(kBlock, op.num_rows - first_row)),
        panel(matrix, (op.first_strip + strip * op.strip_step) / 2),
        first_column((op.first_strip + strip * op.strip_step) % 2 * kBlock) {}

  void run(float* scratch) const {
    if (op.scales.data) return copy_quantized();
    with_format(op.values.element, [&]<class From>(From) {
      if (matrix.quantization.group_size) return quantize<From>(scratch);
      with_format(matrix.element, [&]<class To>(To) {
        convert<From, To>([&](int64_t depth) { return panel.block(depth, first_column); });
      });
    });
  }

 private:
  // Hands `use` the bytes of each column of each block, with zeros after the end of a row.
  template <int Bytes, class Use>
  void each_run(Use use) const {
    const int64_t row_bytes = ceil_div(matrix.depth * Bytes, kBlock), stride = op.values.row_stride;
    const char* rows = op.values.data + first_row * stride;
    for (int64_t depth = 0, at = 0; at < row_bytes; depth += kBlock, at += Bytes)
      for (int column = 0; column < columns; column++) {
        const char* run = rows + column * stride + at;
        char padded[Bytes];
        if (row_bytes - at < Bytes) run = static_cast<char*>(memcpy(memset(padded, 0, Bytes), run, row_bytes - at));
        use(depth, column, run);
      }
  }

  template <class From, class To, class Block>
  void convert(Block block) const {
    constexpr int kBytes = sizeof(typename From::Value);
    each_run<kBlock * kBytes>([&](int64_t depth, int column, const char* run) {
      if constexpr (std::is_same_v<From, To>) return write_column<To>(block(depth), column, run);
      typename To::Value converted[kBlock];
      for (int i = 0; i < kBlock; i += kLanes) To::narrow(converted + i, From::widen(run + i * kBytes));
      write_column<To>(block(depth), column, converted);
    });
  }

  template <class From>
  void quantize(float* values) const {
    if (columns < kBlock || matrix.depth % kChunk)
      memset(values, 0, round_up(matrix.depth, kChunk) * kBlock * sizeof(float));
    convert<From, Float32>([&](int64_t depth) { return reinterpret_cast<char*>(values + depth * kBlock); });
    Quantizer(values, panel, first_column, op.search_scales).run();
  }

  void copy_quantized() const {
    const auto copy_bytes = [&]<class Format>(Format) {
      each_run<kBlock>([&](int64_t depth, int column, const char* run) {
        write_column<Format>(panel.block(depth, first_column), column, run);
      });
    };
    if (matrix.element == Element::int8) copy_bytes(Int8{});
    if (matrix.element == Element::e4m3) copy_bytes(Float8<3>{});
    if (matrix.element == Element::nibble)
      each_run<kBlock / 2>([&](int64_t depth, int column, const char* run) {
        const uint64_t codes = interleave_nibbles(load<uint64_t>(run));
        char* block = panel.block(depth, first_column);
        store(block + Nibbles::lane_offset(0, column), uint32_t(codes));
        store(block + Nibbles::lane_offset(8, column), uint32_t(codes >> 32));
      });

    const auto scales = [&](int64_t group) { return panel.scale_address(group, first_column); };
    const int64_t bytes = bytes_of_scale(op.scales.element);
    if (bytes == 1) copy_groups<uint8_t>(op.scales, scales);
    if (bytes == 2) copy_groups<uint16_t>(op.scales, scales);
    if (bytes == 4) copy_groups<uint32_t>(op.scales, scales);
    if (op.zeros.data)
      copy_groups<uint8_t>(op.zeros, [&](int64_t group) { return panel.zero_address(group, first_column); });
  }

  // In each half, nibbles 0 to 7 come out in the order 0, 4, 1, 5, 2, 6, 3, 7.
  static uint64_t interleave_nibbles(uint64_t x) {
    const auto swap = [&](uint64_t mask, int distance) {
      const uint64_t difference = (x ^ x >> distance) & mask;
      x ^= difference | difference << distance;
    };
    swap(0x0000ff000000ff00, 8);
    swap(0x00f000f000f000f0, 4);
    return x;
  }

  template <class T, class Address>
  void copy_groups(const Source& from, Address address) const {
    for (int64_t group = 0; group < ceil_div(matrix.depth, matrix.quantization.group_size); group++) {
      const char* first = from.data + first_row * from.row_stride + group * from.column_stride;
      char* to = address(group);
      for (int column = 0; column < columns; column++)
        store(to + column * sizeof(T), load<T>(first + column * from.row_stride));
    }
  }

  const PackOp& op;
  const Matrix& matrix;
  const int64_t first_row, columns;
  const Panel panel;
  const int first_column;
};

inline float* take_strip(const PackOp& op, Carver& own) {
  return own.take<float>(round_up(op.matrix.depth, kChunk) * kBlock);
}

inline Scratch scratch_bytes(const PackOp& op, const Step&) {
  Carver own;
  take_strip(op, own);
  return {0, own.used};
}

inline void run(const PackOp& op, const Worker& worker) {
  Carver own{worker.own};
  float* scratch = take_strip(op, own);
  worker.for_each(ceil_div(op.num_rows, kBlock), [&](int64_t strip) { StripPacker(op, strip).run(scratch); });
}

}  // namespace
}  // namespace stoker
