// Linear layers and experts, with the norm before them and the bias, activation and residual after.
//
// Rows are gathered into bands, each for one expert. A task is one band times one panel, and the
// band's inputs stay in L2 from panel to panel. How rows fall into bands changes no sum's order.
//
// A token that goes to several experts is rounded only once. Each thread then copies those rows into
// a band of its own as it comes to an expert, so no band is ever written to memory.
#pragma once

#include "adapters.h"
#include "fixed_product.h"
#include "float_product.h"
#include "integer_product.h"
#include "worker.h"

namespace stoker {
namespace {

template <class Product>
class Linear {
  // So few rows are quicker for every thread to prepare for itself than to meet at a barrier for.
  static constexpr int64_t kPrivateRows = 8;
  static constexpr int64_t kPartsPerBand = 8;
  static constexpr bool kRounds = requires { &Product::copy_row; };

  struct Band {
    int64_t expert, first, rows;
    char* inputs;
  };

 public:
  Linear(const LinearOp& op, int64_t rows, char* shared_base, char* own_base)
      : op(op), product(op.matrix), rows(rows), shared{shared_base}, own{own_base},
        adapters(op.adapters, rows, shared, own) {
    normalised = own.take<float>(round_up(op.matrix.depth, kChunk));
    reordered = own.take<float>(round_up(op.matrix.depth, kChunk));
    bands = own.take<Band>(most_bands(rows));
    own_inputs = own.take<char>(most_input_bytes(rounds_once() ? Product::kBandRows : kPrivateRows));
    own_rounded = own.take<char>(rounds_once() ? kPrivateRows * product.row_bytes() : 0);
    shared_inputs = shared.take<char>(most_input_bytes(rounds_once() ? rows / slots_per_input() : rows));
  }

  Scratch scratch_bytes() const { return {shared.used, own.used}; }

  void run(const Worker& worker) {
    if constexpr (kRounds) product.read_levels();
    adapted = adapters.in_use();
    const bool is_private = rows <= kPrivateRows && !adapted;
    const int64_t num_bands = list_bands(is_private || rounds_once() ? own_inputs : shared_inputs);
    const int64_t panels = op.matrix.num_panels;
    if (num_bands == 0) return worker.meet();  // every token chose other ranks' experts
    // Memory can get going on this thread's first panel while the inputs are prepared.
    const int64_t first = num_bands * panels * worker.thread / worker.pool.size();
    const Panel panel(op.matrix, bands[first / panels].expert * panels + first % panels);
    const auto fetch = [](const char* from, int64_t bytes) {
      Lookahead{from, from + bytes, bytes / kCacheLine, streams_past_caches}.advance();
    };
    fetch(panel.start, op.matrix.header_bytes);
    const int sheets = panel.sheet_stride ? kSheets : 1;
    for (int sheet = 0; sheet < sheets; sheet++)
      fetch(panel.codes + sheet * panel.sheet_stride, kStreamLookaheadBytes / sheets);

    char* const rounded = is_private ? own_rounded : shared_inputs;
    if (adapted) {
      adapters.prefetch_up(first % panels);
      worker.for_each(adapters.num_tiles(), [&](int64_t task) { prepare(adapters.tile(task)); });
    } else if (rounds_once()) {
      const int64_t tokens = rows / slots_per_input();
      const auto round = [&](int64_t token) {
        const float* x = read(row_of(op.x, token), token + 1 < tokens ? row_of(op.x, token + 1) : nullptr);
        product.prepare(x, 0, 1, rounded + token * product.row_bytes());
      };
      if (is_private)
        for (int64_t token = 0; token < tokens; token++) round(token);
      else
        worker.for_each<true>(tokens, round);
    } else if (is_private) {
      for (int64_t i = 0; i < num_bands; i++) prepare(bands[i], 0, bands[i].rows);
    } else {
      worker.for_each(num_bands * kPartsPerBand, [&](int64_t task) {
        const Band& band = bands[task / kPartsPerBand];
        const int64_t part = task % kPartsPerBand;
        prepare(band, band.rows * part / kPartsPerBand, band.rows * (part + 1) / kPartsPerBand);
      });
    }
    const Band* gathered = nullptr;
    const auto work = [&](int64_t task) {
      const Band& band = bands[task / panels];
      if (rounds_once() && gathered != &band) gather(rounded, *(gathered = &band));
      multiply(band, task % panels);
    };
    is_private ? worker.for_each<true>(num_bands * panels, work) : worker.for_each(num_bands * panels, work);
  }

 private:
  int64_t slots_per_input() const { return op.out.repeat / op.x.repeat; }
  bool rounds_once() const { return kRounds && op.out.repeat > op.x.repeat && !op.matrix.order; }

  int64_t most_bands(int64_t count) const {
    return lesser(count, count / Product::kBandRows + greater<int64_t>(op.routing.num_held, 1));
  }

  int64_t most_input_bytes(int64_t count) const {
    const int64_t padding = (Product::kRowMultiple - 1) * product.row_bytes() + kCacheLine;
    return count * product.row_bytes() + most_bands(count) * padding;
  }

  int64_t list_bands(char* next_inputs) const {
    const int32_t* starts = op.routing.starts ? op.routing.starts + op.routing.first_held : nullptr;
    int64_t num_bands = 0;
    for (int64_t expert = 0; expert < (starts ? op.routing.num_held : 1); expert++) {
      int64_t first = starts ? starts[expert] : 0;
      const int64_t end = starts ? starts[expert + 1] : rows;
      for (int64_t left = ceil_div(end - first, Product::kBandRows); left > 0; left--) {
        const int64_t count = lesser(end - first, round_up((end - first) / left, kTileRows));
        bands[num_bands++] = {expert, first, count, next_inputs};
        if (!rounds_once())
          next_inputs += round_up(round_up(count, Product::kRowMultiple) * product.row_bytes(), kCacheLine);
        first += count;
      }
    }
    return num_bands;
  }

  int64_t slot_of(const Band& band, int64_t row) const {
    return op.routing.slots ? op.routing.slots[band.first + row] : band.first + row;
  }

  void prepare(const Band& band, int64_t begin, int64_t end) const {
    const auto input = [&](int64_t row) { return row_of(op.x, slot_of(band, row) / slots_per_input()); };
    for (int64_t row = begin; row < end; row++)
      place(read(input(row), row + 1 < end ? input(row + 1) : nullptr), band, row);
  }

  void gather(const char* rounded, const Band& band) const {
    const int64_t bytes = product.row_bytes();
    const auto input = [&](int64_t row) { return rounded + slot_of(band, row) / slots_per_input() * bytes; };
    for (int64_t row = 0; row < band.rows; row++) {
      if (row + 1 < band.rows) Lookahead{input(row + 1), input(row + 1) + bytes, bytes / kCacheLine}.advance();
      if constexpr (kRounds) product.copy_row(input(row), row, band.rows, band.inputs);
    }
  }

  void prepare(const Adapters::Tile& tile) const {
    const Band* band = bands;
    for (int64_t i = 0; i < tile.count; i++) {
      const int64_t row = tile.rows[i];  // these ascend
      while (row >= band->first + band->rows) band++;
      const float* x = read(row_of(op.x, row), i + 1 < tile.count ? row_of(op.x, tile.rows[i + 1]) : nullptr);
      place(x, *band, row - band->first);
      if (tile.expert >= 0) adapters.prepare(x, i);
    }
    if (tile.expert >= 0) adapters.multiply_down(tile);
  }

  // A row after its norm, padded with zeros.
  const float* read(const float* x, const float* next) const {
    const int64_t depth = op.matrix.depth;
    for (int64_t i = 0; next && i < depth; i += kBlock) __builtin_prefetch(next + i, 0, 2);
    if (op.norm.kind == NormKind::none && depth % kChunk == 0) return x;
    normalise(x, depth, op.norm, normalised);
    return normalised;
  }

  void place(const float* x, const Band& band, int64_t row) const {
    if (const int64_t depth = op.matrix.depth; op.matrix.order) {
      for (int64_t i = 0; i < round_up(depth, kChunk); i++)
        reordered[i] = i < depth ? x[op.matrix.order[band.expert * depth + i]] : 0;
      x = reordered;
    }
    product.prepare(x, row, band.rows, band.inputs);
  }

  void multiply(const Band& band, int64_t number) const {
    const int64_t index = band.expert * op.matrix.num_panels + number;
    alignas(64) float terms[Product::kBandRows * kPanel];
    if (adapted) adapters.multiply_up(number, band.first, band.rows, terms), adapters.prefetch_up(number + 1);
    const Finisher finisher(op, band.first, number, index);
    finisher.prefetch(band.rows);
    const auto finish = [&](const Sums& sums) { finisher.finish(sums, adapted ? terms : nullptr, band.rows); };
    product.multiply(band.inputs, band.rows, Panel(op.matrix, index), finish);
  }

  const LinearOp& op;
  Product product;
  const int64_t rows;
  Carver shared, own;
  Adapters adapters;
  bool adapted = false;
  float *normalised, *reordered;
  Band* bands;
  char *own_inputs, *own_rounded, *shared_inputs;
};

template <class Use>
auto with_product(const Matrix& matrix, bool exact, Use use) {
  const auto floats = [&]<class Format>(Format) { return use(std::type_identity<FloatProduct<Format>>{}); };
  if (exact) return floats(Float32{});
  if (matrix.element == Element::fixed16) return use(std::type_identity<FixedProduct>{});
  if (matrix.element == Element::e4m3) return floats(Float8<3>{});
  if (const Quantization& form = matrix.quantization; form.bits) {
    if (form.bits == 6 || form.scales.span == 16) return use(std::type_identity<IntegerProduct<16>>{});
    return use(std::type_identity<IntegerProduct<32>>{});
  }
  return with_format(matrix.element, floats);
}

inline Scratch scratch_bytes(const LinearOp& op, const Step& largest) {
  return with_product(op.matrix, op.exact, [&]<class Product>(std::type_identity<Product>) {
    return Linear<Product>(op, largest.num_tokens * op.out.repeat, nullptr, nullptr).scratch_bytes();
  });
}

inline void run(const LinearOp& op, const Worker& worker) {
  if (const int64_t rows = worker.count(op.out))
    with_product(op.matrix, op.exact, [&]<class Product>(std::type_identity<Product>) {
      Linear<Product>(op, rows, worker.shared, worker.own).run(worker);
    });
}

}  // namespace
}  // namespace stoker
