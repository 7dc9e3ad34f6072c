// How integer codes lie in a panel.
//
// A quad is four neighbours in depth, one in each byte of a lane: what a dot product takes. A chunk
// of codes is [Width][columns] such lanes, called words. With 4 bits a word holds two quads, the first
// in the low nibbles. With 5 or 6 it holds one, and its spare high bits hold pieces of the others.
#pragma once

#include <type_traits>

#include "bytes.h"

namespace stoker {
namespace {

constexpr int kPanel = 32;  // columns
constexpr int kChunk = 32;  // steps of depth; the depth is padded to a multiple of it

// Zen 3 reads memory a fifth faster as four streams than as one, though Zen 4 prefers one. So for AVX2
// a panel's columns are dealt out to sheets, which lie far apart.
#if defined(STOKER_AVX2) && !defined(STOKER_VNNI)
constexpr int kSheets = 4;
#else
constexpr int kSheets = 1;
#endif
constexpr int kSheetColumns = kPanel / kSheets, kWordBytes = 4 * kSheetColumns;

// Fields of `Width` bits, in `Width` words. `words` is at a vector of columns' lanes of the first.
template <int Width>
struct Fields {
  static constexpr uint32_t kMask = 0x01010101u * ((1 << Width) - 1);

  // A quad of either half of the chunk.
  [[gnu::always_inline]] static Bits read(const char* words, int half, int quad) {
    const Bits word = load<Bits>(words + (half * (Width / 2) + quad * Width / 8) * kWordBytes);
    return word >> quad * Width % 8 & kMask;
  }

  // From fields in order of depth. That exchanges a quad's number and a place within the quad in the
  // address of each bit, by swapping neighbouring bits of the address.
  static Bits arranged(Bits word) {
    constexpr uint32_t kMoving[] = {0x22222222, 0x0c0c0c0c, 0x00f000f0, 0x0000ff00};
    const auto swap = [&](int low) {
      const Bits difference = (word ^ word >> (1 << low)) & kMoving[low];
      word ^= difference | difference << (1 << low);
    };
#pragma GCC unroll 3
    for (int low = __builtin_ctz(Width); low < 3; low++) swap(low + 1), swap(low);
    return word;
  }

  template <class Field>
  static void write(char* words, Field field) {
    for (int word = 0, step = 0; word < Width; word++) {
      Bits fields{};
      for (int at = 0; at < 32; at += Width) fields |= (field(step++) & ((1 << Width) - 1)) << at;
      store(words + word * kWordBytes, arranged(fields));
    }
  }
};

// Spare bits of a word that belong to a quad: those that are under `mask` once it is shifted right.
//
// The quad is the exclusive or of its pieces' shifted words, which takes no mask for each. Whatever else
// the shifts bring along is cancelled when a piece is written, so the pieces are in order of dependence.
struct Piece {
  int quad, word, shift;
  uint32_t mask;
};

constexpr Piece kPiecesOf5[] = {{5, 3, 5, 0x03}, {6, 4, 5, 0x03}, {7, 3, 6, 0x02}, {7, 4, 7, 0x01},
                                {5, 0, 3, 0x1c}, {6, 1, 3, 0x1c}, {7, 2, 3, 0x1c}};
constexpr Piece kPiecesOf6[] = {{3, 0, 2, 0x30}, {3, 1, 4, 0x0c}, {3, 2, 6, 0x03}};

// The fewest quads of 5 or 6 bits that fill their words. The first `kWords` have one each.
template <int Width, const auto& Pieces>
struct Bundle {
  static constexpr int kQuads = Width == 5 ? 8 : 4, kWords = kQuads * Width / 8;

  [[gnu::always_inline]] static Bits read(const char* words, int quad) {
    Bits codes = quad < kWords ? load<Bits>(words + quad * kWordBytes) : Bits{};
#pragma GCC unroll 8
    for (const Piece& piece : Pieces)
      if (piece.quad == quad) codes ^= load<Bits>(words + piece.word * kWordBytes) >> piece.shift;
    return codes & Fields<Width>::kMask;
  }

  static void write(char* words, const Bits* quads) {
    for (int word = 0; word < kWords; word++) store(words + word * kWordBytes, quads[word]);
#pragma GCC unroll 8
    for (const Piece& piece : Pieces) {
      char* const word = words + piece.word * kWordBytes;
      const Bits wrong = (quads[piece.quad] ^ read(words, piece.quad)) & 0x01010101 * piece.mask;
      store(word, load<Bits>(word) | wrong << piece.shift);
    }
  }
};

// One chunk. `chunk` is at a vector of columns' lanes of its first word.
template <int Width>
struct Codes {
  static constexpr int kLow = Width == 8 ? 8 : 4, kHigh = Width - kLow;
  static constexpr int kChunkBytes = Width * kWordBytes, kLowBytes = kLow * kWordBytes;
  using Bundled = std::conditional_t<Width == 5, Bundle<5, kPiecesOf5>, Bundle<6, kPiecesOf6>>;

  // Quads count from the start of a half, and those of the first may run on into the second.
  [[gnu::always_inline]] static Bytes read(const char* chunk, int half, int quad) {
    if constexpr (Width == 5) return (Bytes)(half ? Bundled::read(chunk, quad + 4) : Bundled::read(chunk, quad));
    if constexpr (Width == 6) return (Bytes)Bundled::read(chunk + (half + quad / 4) * (kChunkBytes / 2), quad % 4);
    return (Bytes)Fields<kLow>::read(chunk, half, quad);
  }

  // `code` gives each step's codes for a vector of columns.
  template <class Code>
  static void write(char* chunk, Code code) {
    Bits codes[kChunk];
    for (int step = 0; step < kChunk; step++) codes[step] = (Bits)code(step);
    Fields<kLow>::write(chunk, [&](int step) { return codes[step]; });
    if constexpr (kHigh > 0) {
      Fields<kHigh>::write(chunk + kLowBytes, [&](int step) { return codes[step] >> kLow; });
      bundle(chunk);
    }
  }

  // From four words of low nibbles and then the fields of the high bits, as checkpoints have them.
  static void bundle(char* chunk) {
    Bits quads[kChunk / 4];
#pragma GCC unroll 8
    for (int quad = 0; quad < kChunk / 4; quad++)
      quads[quad] = Fields<kLow>::read(chunk, 0, quad) | Fields<kHigh>::read(chunk + kLowBytes, 0, quad) << kLow;
    for (int quad = 0; quad < kChunk / 4; quad += Bundled::kQuads)
      Bundled::write(chunk + quad * Width / 8 * kWordBytes, quads + quad);
  }
};

// Calls `use` with a value of the type for codes of so many bits.
template <class Use>
void with_codes(int64_t bits, Use use) {
  if (bits == 4) return use(Codes<4>{});
  if (bits == 5) return use(Codes<5>{});
  if (bits == 6) return use(Codes<6>{});
  use(Codes<8>{});
}

}  // namespace
}  // namespace stoker
