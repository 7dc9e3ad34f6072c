// Checkpoint tensors into packed matrices. A destination starts as zeros, which is its padding.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "compression.h"
#include "fixed_product.h"
#include "quantize.h"
#include "worker.h"

namespace stoker {
namespace {

class StripPacker {
 public:
  StripPacker(const PackOp& op, int64_t strip, const Panel& panel)
      : op(op), matrix(op.matrix), first_row(strip * kBlock), columns(lesser<int64_t>(kBlock, op.num_rows - first_row)),
        panel(panel), first_column((op.first_strip + strip * op.strip_step) % 2 * kBlock) {}

  void run(float* scratch) const {
    if (op.scales.data) return copy_quantized();
    with_format(op.values.element, [&]<class From>(From) {
      if (matrix.quantization.bits || matrix.element == Element::fixed16) return quantize<From>(scratch);
      with_format(matrix.element, [&]<class To>(To) {
        if constexpr (std::is_same_v<From, To> && To::kRun * sizeof(typename To::Value) == 4)
          if (columns == kBlock && matrix.depth % kBlock == 0) return transpose<To>();
        convert<From, To>([&](int64_t depth) { return panel.block(depth, first_column); });
      });
    });
  }

 private:
  // Hands `use` the bytes of each column for each `Steps` of depth, with zeros after the end of a row.
  template <int Steps, int Bytes, class Use>
  void each_run(const Source& from, Use use) const {
    const int64_t row_bytes = ceil_div(matrix.depth * Bytes, Steps), stride = from.row_stride;
    const char* rows = from.data + first_row * stride;
    for (int64_t depth = 0, at = 0; at < row_bytes; depth += Steps, at += Bytes)
      for (int column = 0; column < columns; column++) {
        const char* run = rows + column * stride + at;
        char padded[Bytes];
        if (row_bytes - at < Bytes) run = static_cast<char*>(memcpy(memset(padded, 0, Bytes), run, row_bytes - at));
        use(depth, column, run);
      }
  }

  // Whole blocks, of a format that has 32 bits of each column side by side. Four columns at a time
  // take their turn in L1, since rows that are a power of two apart would evict each other.
  template <class Format>
  void transpose() const {
    using Four = Vector<uint32_t, 4>;
    constexpr int kValueBytes = sizeof(typename Format::Value), kRunBytes = kChunk * kValueBytes;
    const int64_t stride = op.values.row_stride, depth = matrix.depth, gap = 2 * matrix.block_bytes;
    const char *const rows = op.values.data + first_row * stride, *ahead = rows + kBlock * stride;
    char* const first_block = panel.block(0, first_column);
    for (int64_t begin = 0; begin < depth; begin += kChunk)
      for (int column = 0; column < kBlock; column += 4) {
        for (int i = 0; i < 4 * kRunBytes; i += 64, ahead += 64) __builtin_prefetch(ahead, 0, 2);  // the next strip
        for (int64_t at = begin; at < lesser(depth, begin + kChunk); at += kBlock) {
          const char* from = rows + column * stride + at * kValueBytes;
          char* to = first_block + at / kBlock * gap + 4 * column;
#pragma GCC unroll 4
          for (int i = 0; i < kBlock * kValueBytes; i += sizeof(Four)) {
            const auto row = [&](int which) { return load<Four>(from + which * stride + i); };
            const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
            const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
            const Four halves[] = {low(row(0), row(2)), low(row(1), row(3)),
                                   high(row(0), row(2)), high(row(1), row(3))};
            store(to + kBlock * i, low(halves[0], halves[1]));
            store(to + kBlock * (i + 4), high(halves[0], halves[1]));
            store(to + kBlock * (i + 8), low(halves[2], halves[3]));
            store(to + kBlock * (i + 12), high(halves[2], halves[3]));
          }
        }
      }
  }

  template <class From, class To, class Block>
  void convert(Block block) const {
    constexpr int kBytes = sizeof(typename From::Value);
    each_run<kBlock, kBlock * kBytes>(op.values, [&](int64_t depth, int column, const char* run) {
      // A strip is every other block, which the processor does not foresee.
      __builtin_prefetch(block(depth + 4 * kBlock) + column * kBlock * sizeof(typename To::Value), 1);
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
    if (matrix.element == Element::fixed16) return FixedProduct(matrix).pack(values, panel, first_column);
    Quantizer(values, panel, first_column, op.search_scales).run();
  }

  void copy_quantized() const {
    const Quantization& form = matrix.quantization;
    if (matrix.element == Element::e4m3) {
      each_run<kBlock, kBlock>(op.values, [&](int64_t depth, int column, const char* run) {
        write_column<Float8<3>>(panel.block(depth, first_column), column, run);
      });
    } else {
      with_codes(form.bits, [&]<class Layout>(Layout) {
        copy_fields<Layout::kLow>(op.values, 0);
        if constexpr (Layout::kHigh > 0) {
          copy_fields<Layout::kHigh>(op.high, Layout::kLowBytes);
          for (int64_t depth = 0; depth < matrix.depth; depth += kChunk)
            for (int lane = 0; lane < kBlock; lane += kLanes) Layout::bundle(panel.chunk(depth, first_column + lane));
        }
      });
    }
    copy_plane(op.scales, form.scales), copy_plane(op.super_scales, form.super_scales);
    copy_plane(op.offsets, form.offsets), copy_plane(op.super_offsets, form.super_offsets);
    copy_plane(op.zeros, form.zeros);
  }

  // They go `start` bytes into each chunk.
  template <int Width>
  void copy_fields(const Source& from, int start) const {
    uint32_t words[Width][kBlock] = {};
    each_run<kChunk, 4 * Width>(from, [&](int64_t depth, int column, const char* run) {
#pragma GCC unroll 8
      for (int word = 0; word < Width; word++) words[word][column] = load<uint32_t>(run + 4 * word);
      if (column + 1 < columns) return;
      for (int lane = 0; lane < kBlock; lane += kLanes) {
        char* to = panel.chunk(depth, first_column + lane) + start;
        for (int word = 0; word < Width; word++)
          store(to + word * kWordBytes, Fields<Width>::arranged(load<Bits>(words[word] + lane)));
      }
    });
  }

  void copy_plane(const Source& from, const Plane& plane) const {
    const auto copy = [&]<class T>(T) {
      for (int64_t index = 0, count = ceil_div(matrix.depth, plane.span); index < count; index++) {
        const char* first = from.data + first_row * from.row_stride + index * from.column_stride;
        char* to = panel.address(plane, index, first_column);
        for (int column = 0; column < columns; column++)
          store(to + column * sizeof(T), load<T>(first + column * from.row_stride));
      }
    };
    const int64_t bytes = bytes_of(plane.element);
    if (plane.span) bytes == 1 ? copy(uint8_t{}) : bytes == 2 ? copy(uint16_t{}) : copy(uint32_t{});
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
  worker.for_each(ceil_div(op.num_rows, kBlock), [&](int64_t strip) {
    StripPacker(op, strip, Panel(op.matrix, (op.first_strip + strip * op.strip_step) / 2)).run(scratch);
  });
}

// Packs and compresses a batch of panels in the caches, and only then writes them. New memory is
// most of what a first start costs, and this touches three quarters of it, once.
class CompressingPacker {
  // Enough that several threads each have huge pages to themselves, which they fault in side by side.
  static constexpr int64_t kBatchBytes = 16 << 20;

 public:
  CompressingPacker(const CompressOp& op, char* shared_base, char* own_base)
      : op(op), compressor(op.matrix),
        batch(lesser(op.num_panels, round_up(ceil_div(kBatchBytes, op.matrix.panel_bytes), op.num_threads))),
        shared{shared_base}, own{own_base}, staging(shared.take<char>(batch * compressor.staged_bytes())),
        plain(own.take<char>(op.matrix.panel_bytes)) {}

  Scratch scratch_bytes() const { return {shared.used, own.used}; }

  void run(const Worker& worker) const {
    const Matrix& matrix = op.matrix;
    for (int64_t first = op.first_panel, end = first + op.num_panels; first < end; first += batch) {
      const int64_t count = lesser(batch, end - first);
      worker.for_each(count, [&](int64_t i) { stage(first + i, staged(i)); });
      worker.for_each(1, [&](int64_t) {
        int64_t* const saved = matrix.saved + first;
        for (int64_t i = 0; i < count; i++) saved[i + 1] = saved[i] + compressor.saved_bytes(matrix, staged(i));
      });
      worker.for_each(count, [&](int64_t i) { compressor.write(staged(i), Panel(matrix, first + i)); });
    }
  }

 private:
  char* staged(int64_t i) const { return staging + i * compressor.staged_bytes(); }

  void stage(int64_t index, char* to) const {
    Matrix alone = op.matrix;
    alone.data = op.num_parts ? plain : alone.data + index * alone.panel_bytes;
    alone.saved = nullptr;
    const Panel panel(alone, 0);
    if (op.num_parts) {
      int64_t columns = 0;
      each_strip(index, [&](const PackOp& part, int64_t strip) {
        columns += lesser<int64_t>(kBlock, part.num_rows - strip * kBlock);
      });
      if (columns < kPanel || alone.depth % kChunk) memset(plain, 0, alone.panel_bytes);
      each_strip(index, [&](const PackOp& part, int64_t strip) { StripPacker(part, strip, panel).run(nullptr); });
    }
    compressor.stage(panel, to);
  }

  // Hands `use` the part that each strip of a panel comes from, and the strip's number in that.
  template <class Use>
  void each_strip(int64_t index, Use use) const {
    for (const PackOp* part = op.parts; part < op.parts + op.num_parts; part++)
      for (const int64_t strip : {2 * index - part->first_strip, 2 * index + 1 - part->first_strip})
        if (strip >= 0 && strip % part->strip_step == 0 && strip / part->strip_step * kBlock < part->num_rows)
          use(*part, strip / part->strip_step);
  }

  const CompressOp& op;
  const Compressor compressor;
  const int64_t batch;  // panels, as many for each thread
  Carver shared, own;
  char *const staging, *const plain;
};

inline Scratch scratch_bytes(const CompressOp& op, const Step&) {
  return CompressingPacker(op, nullptr, nullptr).scratch_bytes();
}

inline void run(const CompressOp& op, const Worker& worker) {
  CompressingPacker(op, worker.shared, worker.own).run(worker);
}

}  // namespace
}  // namespace stoker
