// Rows between the ranks of one host, through memory that they share.
//
// A rank writes only to its own mailbox, but for the count of what it has taken from the stage
// before. Rows go a slot at a time. Nothing here gives up waiting: whoever started the ranks ends
// them all when one fails.
#pragma once

#include <algorithm>

#include "worker.h"

namespace stoker {
namespace {

struct Mailbox {
  // Counts of slots since the start. Slot `n` is at `n` modulo the length of its array.
  alignas(128) std::atomic<int64_t> posted;
  alignas(128) std::atomic<int64_t> sent;
  alignas(128) std::atomic<int64_t> taken;
  // Two are enough: a rank posts `n + 1` only after reading everyone's `n`, and writes `n + 2` only
  // after everyone has posted `n + 1`.
  alignas(4096) float posts[2][kSlotFloats];
  float pipe[kPipeSlots][kSlotFloats];
};
static_assert(sizeof(Mailbox) == kMailboxBytes && std::atomic<int64_t>::is_always_lock_free);

class Exchange {
 public:
  Exchange(const ExchangeOp& op, const Worker& worker)
      : op(op), worker(worker), boxes(reinterpret_cast<Mailbox*>(op.mailboxes)), own(boxes[op.rank]),
        stride(round_up(*std::max_element(op.widths, op.widths + op.num_ranks), kBlock)) {}

  void run() const {
    const int64_t rows = worker.count(op.kind == ExchangeKind::send ? op.x : op.out);
    for (int64_t first = 0, most = kSlotFloats / stride; first < rows; first += most) {
      const int64_t count = lesser(most, rows - first);
      switch (op.kind) {
        case ExchangeKind::sum: sum(first, count); break;
        case ExchangeKind::gather: gather(first, count); break;
        case ExchangeKind::send: send(first, count); break;
        case ExchangeKind::receive: receive(first, count); break;
      }
    }
  }

 private:
  // In the order of the ranks, so that all get the same bits.
  void sum(int64_t first, int64_t count) const {
    const int slot = post(first, count);
    worker.for_each(count, [&](int64_t row) {
      float* out = row_of(op.out, first + row);
      for (int64_t i = 0, at = row * stride; i < op.out.width; i += kLanes, at += kLanes) {
        Vec total = load(boxes[0].posts[slot] + at);
        for (int64_t rank = 1; rank < op.num_ranks; rank++) total += load(boxes[rank].posts[slot] + at);
        store(out + i, total);
      }
    });
  }

  void gather(int64_t first, int64_t count) const {
    const int slot = post(first, count);
    worker.for_each(count, [&](int64_t row) {
      float* out = row_of(op.out, first + row);
      for (int64_t rank = 0; rank < op.num_ranks; out += op.widths[rank++])
        memcpy(out, boxes[rank].posts[slot] + row * stride, op.widths[rank] * sizeof(float));
    });
  }

  // Returns the slot, once every rank has its rows there.
  int post(int64_t first, int64_t count) const {
    const int64_t number = own.posted.load();
    write(own.posts[number % 2], first, count);
    once([&] {
      own.posted.store(number + 1);
      for (int64_t rank = 0; rank < op.num_ranks; rank++) wait_for(boxes[rank].posted, number + 1);
    });
    return number % 2;
  }

  void send(int64_t first, int64_t count) const {
    const int64_t number = own.sent.load();
    once([&] { wait_for(own.taken, number + 1 - kPipeSlots); });
    write(own.pipe[number % kPipeSlots], first, count);
    once([&] { own.sent.store(number + 1); });
  }

  void receive(int64_t first, int64_t count) const {
    Mailbox& sender = boxes[op.rank - op.num_ranks];
    const int64_t number = sender.taken.load();
    once([&] { wait_for(sender.sent, number + 1); });
    const float* slot = sender.pipe[number % kPipeSlots];
    worker.for_each(count, [&](int64_t row) {
      memcpy(row_of(op.out, first + row), slot + row * stride, op.out.width * sizeof(float));
    });
    once([&] { sender.taken.store(number + 1); });
  }

  void write(float* slot, int64_t first, int64_t count) const {
    worker.for_each(count, [&](int64_t row) {
      memcpy(slot + row * stride, row_of(op.x, first + row), op.x.width * sizeof(float));
    });
  }

  // On the caller's thread, whose processor time tells a rank that waits from one that hangs.
  template <class Work>
  void once(Work work) const {
    if (worker.thread == 0) work();
    worker.meet();
  }

  const ExchangeOp& op;
  const Worker& worker;
  Mailbox* const boxes;
  Mailbox& own;
  const int64_t stride;  // of the rows in a slot
};

inline void run(const ExchangeOp& op, const Worker& worker) { Exchange(op, worker).run(); }

}  // namespace
}  // namespace stoker
