// bfloat16 panels in 12 bits a weight, without loss.
//
// A weight's high byte, its sign and most of its exponent, takes few values within one panel. So it
// is stored as a 4-bit code into a table of the panel's sixteen usual ones, and the rare rest are
// listed apart. A panel with too many of those stays as it is. The panels close ranks, so the last
// quarter of a matrix is address space alone, and yet the layout is known beforehand.
//
//   header      table, count, and the exceptions in order, up to a whole number of cache lines
//   for each pair of blocks, whose values are four quarters a, b, c and d:
//     128 x (low byte of a, low byte of b)
//     128 x (low byte of c, low byte of d)
//     128 x (codes of b and d, codes of a and c)
#pragma once

#include "bytes.h"
#include "panel.h"

namespace stoker {
namespace {

struct CompressedHeader {
  uint8_t table[16];
  uint32_t bytes;  // of the header with its exceptions; 0 in a panel that is not compressed
};

constexpr int kPairValues = kPanel * kBlock, kQuarter = kPairValues / 4;
constexpr int kCompressedPairBytes = kPairValues * 3 / 2;
constexpr uint32_t kNoException = ~0u;  // an exception is (index of a value << 8 | its high byte)

inline bool is_compressed(const Panel& panel) {
  return panel.matrix.saved && load<CompressedHeader>(panel.start).bytes;
}

// Gives back a compressed panel's pairs of blocks, in order.
class Expander {
 public:
  explicit Expander(const Panel& panel)
      : next(panel.start + load<CompressedHeader>(panel.start).bytes),
        exception(reinterpret_cast<const uint32_t*>(panel.start + sizeof(CompressedHeader))) {
    for (size_t at = 0; at < sizeof table; at += 16) memcpy(reinterpret_cast<char*>(&table) + at, panel.start, 16);
  }

  const char* position() const { return next; }

  [[gnu::always_inline]] void expand_pair(char* __restrict to) {
    using Words = Vector<uint16_t, 2 * kLanes>;
    constexpr int kPlane = 2 * kQuarter;
#pragma GCC unroll 4
    for (int at = 0; at < kPlane; at += sizeof(Words)) {
      const Words codes = load<Words>(next + 2 * kPlane + at);
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        const Words low = load<Words>(next + half * kPlane + at);
        const Words high = (Words)look_up(table, (Bytes)((codes >> 4 * half) & 0x0f0f));
        store(to + 2 * half * kPlane + at, ((low ^ high) & 0x00ff) ^ high);
        store(to + (2 * half + 1) * kPlane + at, low >> 8 | high << 8);
      }
    }
    for (; (*exception >> 8) < done + kPairValues; exception++)
      to[2 * ((*exception >> 8) - done) + 1] = char(*exception);
    next += kCompressedPairBytes;
    done += kPairValues;
  }

 private:
  const char* next;
  const uint32_t* exception;
  uint32_t done = 0;
  Bytes table;
};

// Makes a panel's compressed bytes in scratch, since their place depends on the panels before it.
class Compressor {
 public:
  explicit Compressor(const Matrix& matrix)
      : count(round_up(matrix.depth, kChunk) * kPanel), most_exceptions(count / 128),
        header_room(round_up(sizeof(CompressedHeader) + (most_exceptions + kPairValues) * sizeof(uint32_t), 64)) {}

  int64_t staged_bytes() const { return header_room + 2 * count; }

  void stage(const Panel& panel, char* staged) const {
    const uint16_t* values = reinterpret_cast<const uint16_t*>(panel.block(0, 0));
    if (count < kNoException >> 8 && compress(values, staged)) return;
    memset(staged, 0, panel.matrix.header_bytes);
    memcpy(staged + header_room, values, 2 * count);
  }

  int64_t saved_bytes(const Matrix& matrix, const char* staged) const {
    const int64_t header_bytes = load<CompressedHeader>(staged).bytes;
    return header_bytes ? matrix.header_bytes - header_bytes + count / 2 : 0;
  }

  void write(const char* staged, const Panel& panel) const {
    const int64_t compressed = load<CompressedHeader>(staged).bytes;
    const int64_t header_bytes = compressed ? compressed : panel.matrix.header_bytes;
    memcpy(panel.start, staged, header_bytes);
    memcpy(panel.start + header_bytes, staged + header_room, compressed ? count * 3 / 2 : count * 2);
  }

 private:
  static constexpr int64_t kSamples = 4096;

  // Eight sizes in a row, with either sign. A size is a high byte without its sign.
  struct Table {
    Bytes bytes;  // repeated
    uint8_t smallest;

    Bytes codes(Bytes high) const {
      const Bytes steps = greater(high & 0x7f, Bytes{} + smallest) - smallest;
      return (steps & 7) | ((Bytes)((Words)high >> 4) & 8);
    }
  };

  // Returns whether the exceptions are few enough.
  bool compress(const uint16_t* values, char* staged) const {
    const Table table = choose_table(values);
    bool is_usual[256] = {};
    for (int code = 0; code < 16; code++) is_usual[table.bytes[code]] = true;
    uint32_t* const exceptions = reinterpret_cast<uint32_t*>(staged + sizeof(CompressedHeader));
    int64_t found = 0;
    for (int64_t first = 0; first < count; first += kPairValues) {
      if (write_pair(values + first, table, staged + header_room + first * 3 / 2)) continue;
      for (int64_t i = first; i < first + kPairValues; i++)
        if (!is_usual[values[i] >> 8]) exceptions[found++] = i << 8 | values[i] >> 8;
      if (found >= most_exceptions) return false;
    }
    do exceptions[found++] = kNoException;
    while ((sizeof(CompressedHeader) + found * sizeof *exceptions) % 64);
    CompressedHeader header{{}, uint32_t(sizeof header + found * sizeof *exceptions)};
    memcpy(header.table, &table.bytes, sizeof header.table);
    store(staged, header);
    return true;
  }

  // From a sample. Its stride is odd, so that it meets every column. Zero may take the smallest size's place.
  Table choose_table(const uint16_t* values) const {
    int32_t seen[128] = {}, most = -1;
    for (int64_t i = 0, stride = count / kSamples | 1; i < count; i += stride) seen[values[i] >> 8 & 0x7f]++;
    Table table{};
    for (int smallest = 0; smallest + 8 <= 128; smallest++) {
      int32_t covered = greater(seen[0], seen[smallest]);
      for (int step = 1; step < 8; step++) covered += seen[smallest + step];
      if (covered > most) most = covered, table.smallest = smallest;
    }
    const uint8_t lowest = seen[0] > seen[table.smallest] ? 0 : table.smallest;
    for (size_t i = 0; i < sizeof table.bytes; i++)
      table.bytes[i] = (i & 8) << 4 | (i % 8 ? table.smallest + i % 8 : lowest);
    return table;
  }

  // Returns whether every high byte is in the table. One that is not gets an arbitrary code.
  static bool write_pair(const uint16_t* values, const Table table, char* to) {
    Bytes wrong{};
    const auto codes = [&](Words upper, Words lower) {
      const Bytes high = (Bytes)((upper & 0xff00) | lower >> 8), found = table.codes(high);
      wrong |= look_up(table.bytes, found) ^ high;
      return (Words)found;
    };
    for (int i = 0; i < kQuarter; i += 2 * kLanes) {
      const auto quarter = [&](int which) { return load<Words>(values + which * kQuarter + i); };
      const Words a = quarter(0), b = quarter(1), c = quarter(2), d = quarter(3);
      store(to + 2 * i, (a & 0xff) | b << 8);
      store(to + 2 * (kQuarter + i), (c & 0xff) | d << 8);
      store(to + 2 * (2 * kQuarter + i), codes(a, b) | codes(c, d) << 4);
    }
    return !any((Ints)wrong);
  }

  const int64_t count, most_exceptions, header_room;
};

}  // namespace
}  // namespace stoker
