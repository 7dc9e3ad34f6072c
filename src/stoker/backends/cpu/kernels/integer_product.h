// A band of rows times a panel of integer codes.
//
// A run of weights is unpacked once, and all the rows pass by it. With few rows, unpacking is most of
// the work, so each quad is used as it comes. The dot products are exact, and `scaling.h` adds them up
// alike in both cases, so a row's bits do not depend on the other rows.
#pragma once

#include "finish.h"
#include "scaling.h"
#include "tile.h"

namespace stoker {
namespace {

// What the weights' bytes in the dot products are.
enum class Levels {
  wide,    // any int8, for `dot`
  narrow,  // small enough for `narrow_dots`, once a bias has made them unsigned
  offset,  // the codes as they are, also for `narrow_dots`; what they lack is in the offsets
};

template <int Run>
class IntegerProduct {
  using Row = Inputs<Run>;
  static constexpr int kQuads = Run / 4, kReach = kNarrowReach / Run;
  static constexpr int kRowsAtOnce = 4;
  static constexpr int64_t kSheetLookaheadBytes = 512;

  template <int Width, Levels Kind>
  struct Form : Codes<Width> {
    static constexpr bool kWide = Kind == Levels::wide, kHasOffsets = Kind == Levels::offset;
    static constexpr bool kLooksUp = Width == 4 && !kHasOffsets;
    static constexpr bool kBiased = kWide ? kWeightOffset != 0 : Width > 4 || kLooksUp;
    static constexpr bool kMayStayWhole = kScalesPairs && (kHasOffsets ? Width == 4 && Run == kChunk : !kWide);
    // Up to this many rows have loops of their own, unless no known format has the form.
    static constexpr bool kUnknown = Run == 16 && (Width == 5 || (Width == 6 && kHasOffsets));
    static constexpr int kFewRows = kUnknown ? 0 : kScalesPairs && !kWide ? 4 : 2;
  };

 public:
  static constexpr int64_t kBandRows = 96, kRowMultiple = 1;

  explicit IntegerProduct(const Matrix& matrix)
      : matrix(matrix), form(matrix.quantization), depth(round_up(matrix.depth, kChunk)),
        lookahead_bytes(kSheets == 1 ? matrix.panel_bytes : matrix.header_bytes),
        lookahead_lines(ceil_div(lookahead_bytes, depth / kChunk * kCacheLine)) {}

  // At most, since this is asked before the table may be read.
  int64_t row_bytes() const { return (depth / Run + ceil_div(depth, kShortestStretch)) * sizeof(Row); }

  void read_levels() {
    const bool has_offsets = form.offsets.span || form.zeros.span;
    if (form.bits == 8) {
      kind = Levels::wide, bias = kWeightOffset;
    } else if (form.bits > 4 || has_offsets) {
      bias = form.bits > 4 ? 1 << (form.bits - 1) : 0, centre = form.table[0] + bias;
      kind = has_offsets || centre != 0 ? Levels::offset : Levels::narrow;
    } else {
      read_table();
    }
    with_form([&]<class F>(F) { stretch = F::kMayStayWhole ? stretch_of(form, depth, F::kHasOffsets) : 0; });
  }

  bool is_wide() const { return kind == Levels::wide; }

  void prepare(const float* x, int64_t row, int64_t rows, char* band) const {
    const Rounder<Run> rounder{float(form.unit), bias, kind != Levels::wide};
    Row* to = reinterpret_cast<Row*>(band) + row;
    stretch ? rounder.by_stretches(x, depth, stretch, to, rows) : rounder.by_runs(x, depth, to, rows);
  }

  // The same from a band of that row alone.
  void copy_row(const char* alone, int64_t row, int64_t rows, char* band) const {
    const Row* from = reinterpret_cast<const Row*>(alone);
    Row* to = reinterpret_cast<Row*>(band) + row;
    for (int64_t i = 0, end = depth / Run + (stretch ? ceil_div(depth, stretch) : 0); i < end; i++)
      to[i * rows] = from[i];
  }

  // Hands `finish` the band's `Sums`.
  template <class Finish>
  void multiply(const char* band, int64_t rows, const Panel& panel, Finish finish) const {
    alignas(64) float sums[kBandRows][kPanel];
    alignas(64) int32_t wholes[kScalesPairs ? kBandRows : 1][kPanel];
    const Pass pass{panel, rows, depth, stretch, centre, sums[0], wholes[0]};
    with_form([&]<class F>(F) { accumulate<F, F::kFewRows>(reinterpret_cast<const Row*>(band), pass); });
    finish(Sums{0, rows, sums[0], kPanel, kBlock});
  }

 private:
  void read_table() {
    Ints values[16 / kLanes], sizes{};
    for (int i = 0; i < 16 / kLanes; i++) {
      values[i] = rounded(load(form.table + i * kLanes) / float(form.unit));
      sizes = greater(sizes, greater(values[i], -values[i]));
    }
    kind = max_lane(sizes) <= kReach ? Levels::narrow : Levels::wide;
    bias = kind == Levels::narrow ? kReach : kWeightOffset;
    uint8_t bytes[sizeof table];
    for (size_t i = 0; i < sizeof table; i += kLanes) store(bytes + i, low_bytes((Bits)values[i % 16 / kLanes] + bias));
    table = load<Bytes>(bytes);
  }

  template <class Use>
  void with_form(Use use) const {
    const auto of_width = [&]<int Width>(Codes<Width>) {
      kind == Levels::offset ? use(Form<Width, Levels::offset>{}) : use(Form<Width, Levels::narrow>{});
    };
    if (form.bits == 4) return kind == Levels::wide ? use(Form<4, Levels::wide>{}) : of_width(Codes<4>{});
    if (form.bits == 5) return of_width(Codes<5>{});
    if constexpr (Run == kChunk)
      use(Form<8, Levels::wide>{});
    else
      of_width(Codes<6>{});
  }

  // Counts `Few` down to the number of rows, or else to 0, which stands for many.
  template <class F, int Few>
  void accumulate(const Row* band, const Pass& pass) const {
    if constexpr (Few > 0)
      if (pass.rows != Few) return accumulate<F, Few - 1>(band, pass);
    if constexpr (F::kMayStayWhole)
      if (stretch) return each_run<F, Few, WholeScaling<F::kHasOffsets, (Few > 0)>>(band, pass);
    each_run<F, Few, FloatScaling<F::kHasOffsets>>(band, pass);
  }

  template <class F, int Few, class Scaling>
  [[gnu::noinline]] void each_run(const Row* inputs, const Pass& pass) const {
    const Panel panel = pass.panel;  // these copies can stay in registers
    const Bytes levels = table;
    const int64_t rows = Few ? Few : pass.rows, end = depth;
    const char* chunk = panel.codes;
    Lookahead lookahead = look_beyond(panel);
    Scaling scaling(pass);
    memset(pass.sums, 0, rows * kPanel * sizeof(float));
    if (stretch) memset(pass.wholes, 0, rows * kPanel * sizeof(int32_t));
    for (int64_t at = 0; at < end; at += Run) {
      const int half = Run == kChunk ? 0 : at / Run % 2;
      if (!half) lookahead.advance(), prefetch_sheets<F>(chunk, panel.sheet_stride);
      scaling.begin_run(at);
      const auto unpack = [&](int column, int quad) __attribute__((always_inline)) {
        const Bytes codes = F::read(chunk + panel.column_offset(column), half, quad);
        return F::kLooksUp ? look_up(levels, codes) : F::kWide ? codes ^ kWeightOffset : codes;
      };
      if constexpr (Few > 0)
        add_few<F, Few>(unpack, inputs, scaling);
      else
        add_many<F>(unpack, inputs, rows, scaling);
      inputs = scaling.end_run(inputs + rows, at + Run);
      if (Run == kChunk || half) chunk += F::kChunkBytes;
    }
  }

  // What comes next is simply further on. With sheets, this is only the next panel's header.
  Lookahead look_beyond(const Panel& panel) const {
    const char* ahead = panel.start + matrix.header_bytes + (kSheets == 1 ? kStreamLookaheadBytes : 0);
    return {ahead, ahead + lookahead_bytes, lookahead_lines, kSheets == 1 && streams_past_caches};
  }

  template <class F>
  [[gnu::always_inline]] static void prefetch_sheets(const char* chunk, int64_t stride) {
    constexpr int kLines = kSheets == 1 ? 0 : kSheets * ceil_div(F::kChunkBytes, kCacheLine);
#pragma GCC unroll 16
    for (int i = 0; i < kLines; i++)
      __builtin_prefetch(chunk + i % kSheets * stride + i / kSheets * kCacheLine + kSheetLookaheadBytes);
  }

  template <class F, int Rows, class Unpack, class Scaling>
  [[gnu::always_inline]] static void add_few(Unpack unpack, const Row* inputs, const Scaling& scaling) {
    constexpr int kWanted = Rows == 1 ? 4 : 2, kVectors = kWanted * kLanes < kPanel ? kWanted : kPanel / kLanes;
    const Ints starts[kVectors] = {};
#pragma GCC unroll 1  // or the inputs of all the quads are kept for the next turn
    for (int first = 0; first < kPanel; first += kVectors * kLanes) {
      const auto weights = [&](int v, int quad) { return unpack(first + v * kLanes, quad); };
      add_tile<F, Rows, kVectors, true>(weights, starts, inputs, scaling, first, scaling.accumulators() + first);
    }
  }

  template <class F, class Unpack, class Scaling>
  [[gnu::always_inline]] static void add_many(Unpack unpack, const Row* inputs, int64_t rows, const Scaling& scaling) {
    constexpr int kVectors = 2;  // with one, loading the inputs would hold up the products
    for (int first = 0; first < kPanel; first += kVectors * kLanes) {
      std::conditional_t<F::kWide, SplitWeights, Bytes> unpacked[kQuads][kVectors];
      Words shortfalls[kVectors] = {};
#pragma GCC unroll 16
      for (int i = 0; i < kQuads * kVectors; i++) {
        const int v = i / kQuads, quad = i % kQuads;
        shortfalls[v] += shortfall(unpacked[quad][v] = unpack(first + v * kLanes, quad));
      }
      const Ints starts[] = {widened((Ints)shortfalls[0]), widened((Ints)shortfalls[1])};
      const auto weights = [&](int v, int quad) { return unpacked[quad][v]; };
      const Row* next = inputs;
      auto* sums = scaling.accumulators() + first;
      const auto add_tiles = [&]<int Rows>() __attribute__((always_inline)) {
        for (; inputs + rows - next >= Rows; next += Rows, sums += Rows * kPanel) {
          if constexpr (kSumRegisters < 24) asm volatile("" : "+m"(unpacked));  // they must wait in L1
          add_tile<F, Rows, kVectors, false>(weights, starts, next, scaling, first, sums);
        }
      };
      add_tiles.template operator()<kRowsAtOnce>();
      add_tiles.template operator()<1>();
    }
  }

  // A run of some rows, times some vectors of columns from `first` on.
  template <class F, int Rows, int Vectors, bool Few, class Weights, class Scaling>
  [[gnu::always_inline]] static void add_tile(Weights weights, const Ints (&starts)[Vectors], const Row* inputs,
                                              const Scaling& scaling, int64_t first, auto* sums) {
    Ints dots[Rows][Vectors];
    const auto each = [&](auto use) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int i = 0; i < Rows * Vectors; i++) use(i / Vectors, i % Vectors);
    };
    each([&](int row, int v) { dots[row][v] = starts[v] + (F::kBiased ? inputs[row].start : 0); });
#if defined(STOKER_I8MM)
    if constexpr (Rows % 2 == 0 && !Few) {
      each([&](int row, int v) __attribute__((always_inline)) {
        if (row % 2) return;
        const auto columns = [&](int quad) { return weights(v, quad); };
        dot_two_rows(columns, inputs[row].quads, inputs[row + 1].quads, dots[row][v], dots[row + 1][v]);
      });
    } else
#endif
    {
#pragma GCC unroll 8
      for (int quad = 0; quad < kQuads; quad++) {
        decltype(weights(0, 0)) levels[Vectors];
        each([&](int row, int v) __attribute__((always_inline)) {
          if (row == 0) levels[v] = weights(v, quad);
          const Bytes x = (Bytes)(Bits{} + inputs[row].quads[quad]);
          Ints& sum = dots[row][v];
          if constexpr (F::kWide && Few && F::kLooksUp)
            sum = settled(dot_with_shared(sum, levels[v], x));
          else if constexpr (F::kWide)
            sum = settled(dot(sum, levels[v], x));
          else if (v == Vectors - 1)
            narrow_dots(dots[row], levels, x);
        });
      }
    }
    const auto sum = [&](int row, int v) { return sums + row * kPanel + v * kLanes; };
    each([&](int row, int v) __attribute__((always_inline)) {
      Ints& dot = dots[row][v];
      dot = (Ints)scaling.template added<!F::kWide>(sum(row, v), dot, inputs[row], first + v * kLanes);
    });
    each([&](int row, int v) { store(sum(row, v), dots[row][v]); });
  }

  const Matrix& matrix;
  const Quantization& form;
  const int64_t depth;  // padded
  const int64_t lookahead_bytes, lookahead_lines;  // for a panel, and for each of its chunks
  Levels kind{};
  int bias = 0;         // what a weight's byte has beyond its level
  float centre = 0;     // the value of a code whose level is 0
  int64_t stretch = 0;  // if the scaling is `WholeScaling`
  Bytes table{};        // the bytes of the sixteen 4-bit codes
};

}  // namespace
}  // namespace stoker
