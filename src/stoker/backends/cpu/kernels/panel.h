// A weight matrix is a row of panels. A panel is two strips, laid out so that a pass over it reads
// memory in order:
//
//   scales  [group][32 columns]    these two are the header of a quantised panel
//   zeros   [group][32 columns]
//   blocks  [depth / 16][2 strips]
//
// The depth is padded to a multiple of 32. The layout is the same for every instruction set.
#pragma once

#include "formats.h"

namespace stoker {
namespace {

constexpr int kPanel = 2 * kBlock;
constexpr int kChunk = 32;  // steps of depth; groups and padding are multiples of it

constexpr int64_t bytes_of_scale(Element element) {
  return element == Element::float32 ? 4 : element == Element::e8m0 ? 1 : 2;
}

struct Panel {
  const Matrix& matrix;
  char* const start;

  Panel(const Matrix& matrix, int64_t index)
      : matrix(matrix),
        start(matrix.data + index * matrix.panel_bytes - (matrix.saved ? matrix.saved[index] : 0)) {}

  // The block that has this step of depth and this column.
  char* block(int64_t depth, int column) const {
    return start + matrix.header_bytes + (depth / kBlock * 2 + column / kBlock) * matrix.block_bytes;
  }

  char* scale_address(int64_t group, int column) const {
    return start + (group * kPanel + column) * bytes_of_scale(matrix.quantization.scale_element);
  }

  char* zero_address(int64_t group, int column) const {
    return start + matrix.quantization.zeros_offset + group * kPanel + column;
  }

  // The following give a vector of columns, from `column` on.

  [[gnu::always_inline]] Vec scales(int64_t group, int column) const {
    const char* at = scale_address(group, column);
    switch (matrix.quantization.scale_element) {
      case Element::bfloat16: return BFloat16::widen(at);
      case Element::float16: return Float16::widen(at);
      case Element::e8m0: return bit_cast<Vec>(zero_extend(load<Octets>(at)) << 23);
      default: return load(at);
    }
  }

  [[gnu::always_inline]] Bits zeros(int64_t group, int column) const {
    if (!matrix.quantization.zeros_offset) return Bits{};
    return zero_extend(load<Octets>(zero_address(group, column)));
  }

  // Hands `use` each step of the block that starts at `depth`, and its weights in float32.
  template <class Use>
  void decode(int64_t depth, int column, Use use) const {
    const char* from = block(depth, column);
    const int lane = column % kBlock;
    const auto each_step = [&](auto value) {
#pragma GCC unroll 4
      for (int step = 0; step < kBlock; step++) use(step, value(step));
    };
    const auto plain = [&]<class Format>(Format) {
      each_step([&](int step) { return Format::weights(from, step, lane); });
    };
    if (matrix.element == Element::bfloat16) return plain(WidenedBFloat16{});
    if (matrix.element == Element::float16) return plain(Float16{});
    if (matrix.element == Element::float32) return plain(Float32{});

    const int64_t group = depth / matrix.quantization.group_size;
    const Vec scale = scales(group, column);
    if (matrix.element == Element::e4m3) {
      using Format = WidenedFloat8<3>;
      each_step([&](int step) { return Format::weights(from, step, lane) * Format::kUnit * scale; });
    } else if (matrix.element == Element::int8) {
      each_step([&](int step) {
        const Bits four = load<Bits>(from + Int8::offset(step & ~3, lane));
        return __builtin_convertvector((Ints)(four << (24 - step % 4 * 8)) >> 24, Vec) * scale;
      });
    } else {
      const Vec zero = __builtin_convertvector((Ints)zeros(group, column), Vec);
      each_step([&](int step) {
        const Ints codes = load<Ints>(from + Nibbles::lane_offset(step, lane)) >> Nibbles::shift(step);
        return (look_up(matrix.quantization.table, codes) - zero) * scale;
      });
    }
  }
};

}  // namespace
}  // namespace stoker
