// How matrices lie in memory, for weights and for the KV cache alike.
//
// A matrix has columns (outputs) and a depth (the inputs that each column sums over). A strip is
// 16 columns, and a block is 16 inputs of a strip. Within a block the columns run along the vector
// lanes, so each lane owns one output and adds its products in order of depth. No sum ever crosses
// lanes or threads, which is why an output's bits do not depend on what is computed beside it.
#pragma once

#include "abi.h"
#include "simd.h"

namespace stoker {
namespace {

constexpr int kBlock = 16;
constexpr int kStripVectors = kBlock / kLanes;

// A format that is widened to float32 and multiplied with float32 inputs, one at a time.
struct Widened {
  using Input = float;
  using Operand = Vec;
  static constexpr int kInputsPerStep = 1;
  static void store_inputs(Input* to, Vec inputs) { store(to, inputs); }
  static Operand broadcast(const Input* input) { return splat(*input); }
  static Vec accumulate(Vec sum, Operand a, Operand b) { return multiply_add(a, b, sum); }
};

// A block is [16 / kRun][16 columns][kRun] values.
template <class T, int Run>
struct Layout {
  using Value = T;
  static constexpr int kRun = Run, kBlockBytes = kBlock * kBlock * sizeof(T);
  static constexpr int offset(int depth, int column) {
    return ((depth / Run * kBlock + column) * Run + depth % Run) * sizeof(T);
  }
};

struct Float32 : Widened, Layout<float, 1> {
  static Vec widen(const void* from) { return load(from); }
  static void narrow(Value* to, Vec x) { store(to, x); }
  static Operand weights(const char* block, int depth, int column) {
    return widen(block + offset(depth, column));
  }
};

struct Float16 : Widened, Layout<uint16_t, 1> {
  static Vec widen(const void* from) { return from_float16(load<Halves>(from)); }
  static void narrow(Value* to, Vec x) { store(to, to_float16(x)); }
  static Operand weights(const char* block, int depth, int column) {
    return widen(block + offset(depth, column));
  }
};

// Each lane holds two neighbours in depth: what `vdpbf16ps` takes, and a shift or a mask away
// from float32 where that instruction is missing.
struct BFloat16Layout : Layout<uint16_t, 2> {
  static Vec widen(const void* from) { return from_bfloat16(load<Halves>(from)); }
  static void narrow(Value* to, Vec x) { store(to, to_bfloat16(x)); }
};

#if defined(STOKER_AVX512_BF16)
struct BFloat16 : BFloat16Layout {
  using Input = uint16_t;
  using Operand = Bits;
  static constexpr int kInputsPerStep = 2;
  static void store_inputs(Input* to, Vec inputs) { narrow(to, inputs); }
  static Operand broadcast(const Input* pair) { return Bits{} + load<uint32_t>(pair); }
  static Operand weights(const char* block, int depth, int column) {
    return load<Bits>(block + offset(depth, column));
  }
  static Vec accumulate(Vec sum, Operand a, Operand b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};
#else
struct BFloat16 : Widened, BFloat16Layout {
  static Operand weights(const char* block, int depth, int column) {
    const Bits pairs = load<Bits>(block + offset(depth & ~1, column));
    return bit_cast<Vec>(depth & 1 ? pairs & 0xffff0000 : pairs << 16);
  }
};
#endif

// Calls `use` with a value of the format's type.
template <class Use>
auto with_format(Element element, Use use) {
  if (element == Element::bfloat16) return use(BFloat16{});
  if (element == Element::float16) return use(Float16{});
  return use(Float32{});
}

// One column of a block, from or to 16 consecutive values.
template <class Format>
void write_column(char* block, int column, const void* values) {
  constexpr int kBytes = sizeof(typename Format::Value);
  for (int depth = 0; depth < kBlock; depth += Format::kRun)
    memcpy(block + Format::offset(depth, column), static_cast<const char*>(values) + depth * kBytes,
           Format::kRun * kBytes);
}

template <class Format>
void read_column(const char* block, int column, typename Format::Value* values) {
  for (int depth = 0; depth < kBlock; depth += Format::kRun)
    memcpy(values + depth, block + Format::offset(depth, column), Format::kRun * sizeof *values);
}

// A weight matrix keeps two strips, a panel, side by side, so that a pass over it reads in order.
template <class Format>
char* block_of(const Matrix& matrix, int64_t strip, int64_t block) {
  const int64_t pair = strip / 2 * ceil_div(matrix.depth, kBlock) + block;
  return matrix.data + (2 * pair + strip % 2) * Format::kBlockBytes;
}

}  // namespace
}  // namespace stoker
