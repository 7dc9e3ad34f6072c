// What a linear layer does to a product's sums: bias, adapters, activation and residual.
#pragma once

#include <type_traits>

#include "activation.h"
#include "tile.h"
#include "worker.h"

namespace stoker {
namespace {

// Some rows of a band times a panel. A row's second strip is `gap` floats after its first.
struct Sums {
  int64_t first_row, rows;
  float* data;
  int64_t stride, gap;
};

// Finishes a band's outputs for one panel. What varies with the layer is decided outside the loops
// over the rows, since an activation's long chain is quick only if several rows' are under way.
class Finisher {
 public:
  // The band's rows are `first_row` and the following, in the order of the routing. The panel is
  // `number` of its expert, and `index` of all.
  Finisher(const LinearOp& op, int64_t first_row, int64_t number, int64_t index)
      : op(op), slots(op.routing.slots), first_row(first_row), width(op.gated ? kBlock : 2 * kBlock),
        bias(op.bias ? op.bias + index * 2 * kBlock : nullptr), out(op.out.data + number * width),
        residual(op.residual.data ? op.residual.data + number * width : nullptr), out_stride(op.out.stride),
        residual_stride(op.residual.stride) {}

  // The rows of the result are far apart, and the product leaves time to fetch them.
  void prefetch(int64_t rows) const {
    for (int64_t row = 0; row < rows; row++)
      for (int i = 0; i < width; i += kBlock) {
        __builtin_prefetch(out + slot_of(row) * out_stride + i, 1, 2);
        if (residual && residual != out) __builtin_prefetch(residual + slot_of(row) * residual_stride + i, 0, 2);
      }
  }

  // `terms` is null, or what adapters add, as [strip][`band_rows`][16].
  [[gnu::noinline]] void finish(const Sums& sums, const float* terms, int64_t band_rows) const {
    if (bias) add(sums, bias, 0, kBlock);
    if (terms) add(sums, terms + sums.first_row * kBlock, kBlock, band_rows * kBlock);
    switch (op.activation.function) {
      case Function::none: return write(sums, std::integral_constant<Function, Function::none>{});
      case Function::silu: return write(sums, std::integral_constant<Function, Function::silu>{});
      case Function::gelu: return write(sums, std::integral_constant<Function, Function::gelu>{});
      case Function::gelu_tanh: return write(sums, std::integral_constant<Function, Function::gelu_tanh>{});
      default: return write(sums, op.activation.function);
    }
  }

 private:
  int64_t slot_of(int64_t row) const { return slots ? slots[first_row + row] : first_row + row; }

  static void add(const Sums sums, const float* terms, int64_t stride, int64_t gap) {
    for (int64_t row = 0; row < sums.rows; row++)
      for (int strip = 0; strip < 2; strip++)
        for (int i = 0; i < kBlock; i += kLanes) {
          float* sum = sums.data + row * sums.stride + strip * sums.gap + i;
          store(sum, load(sum) + load(terms + row * stride + strip * gap + i));
        }
  }

  void write(const Sums sums, auto function) const {
    const Finisher self = *this;  // these copies can stay in registers
    const Activation activation{function, op.activation.alpha, op.activation.limit};
    const auto each_row = [&](auto use) __attribute__((always_inline)) {
      for (int64_t row = 0; row < sums.rows; row++) {
        const int64_t slot = self.slot_of(sums.first_row + row);
        const float* first = sums.data + row * sums.stride;
        const auto put = [&](int i, Vec x) __attribute__((always_inline)) {
          if (self.residual) x += load(self.residual + slot * self.residual_stride + i);
          store(self.out + slot * self.out_stride + i, x);
        };
#pragma GCC unroll 2
        for (int i = 0; i < kBlock; i += kLanes) use(put, i, load(first + i), load(first + sums.gap + i));
      }
    };
    if (op.gated)
      each_row([&](auto put, int i, Vec x, Vec up) __attribute__((always_inline)) { put(i, gate(activation, x, up)); });
    else
      each_row([&](auto put, int i, Vec first, Vec second) __attribute__((always_inline)) {
        put(i, activate(activation, first)), put(kBlock + i, activate(activation, second));
      });
  }

  const LinearOp& op;
  const int32_t* const slots;
  const int64_t first_row, width;
  const float* const bias;
  float* const out;
  const float* const residual;
  const int64_t out_stride, residual_stride;
};

}  // namespace
}  // namespace stoker
