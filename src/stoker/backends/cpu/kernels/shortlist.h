// The best few of a stream of scores, in memory that does not grow with the stream.
#pragma once

#include "simd.h"

namespace stoker {
namespace {

// Takes items in rising order and keeps them so. Of equal scores the earlier wins, so the best of
// a stream are the same however it is cut into parts whose shortlists are then joined.
class Shortlist {
 public:
  // With room for twice the count, each pruning is paid for by as many new items as it keeps.
  static int64_t words(int64_t count) { return 2 + 2 * capacity(count); }

  Shortlist(int32_t* at, int32_t count)
      : size(at[0]), bar(at[1]), ranks(at + 2), items(ranks + capacity(count)), count(count) {}

  void clear() const { size = 0, bar = INT32_MIN; }

  void offer(float score, int32_t item) const {
    const int32_t bits = bit_cast<int32_t>(score == score ? score + 0.f : -INFINITY);  // no NaN and no -0
    offer_rank(bits < 0 ? bits ^ INT32_MAX : bits, item);
  }

  void join(const Shortlist& later) const {
    for (int32_t i = 0; i < later.size; i++) offer_rank(later.ranks[i], later.items[i]);
  }

  // Leaves at most `count` items.
  void prune() const {
    if (size <= count) return;
    for (int32_t i = size; i % kLanes; i++) ranks[i] = INT32_MIN;
    int64_t last = INT32_MIN;  // the rank of the worst that stays, found bit by bit
    for (int64_t step = int64_t{1} << 31; step; step /= 2)
      if (count_above(last + step - 1) >= count) last += step;
    int32_t ties = count - count_above(last), kept = 0;
    for (int32_t i = 0, end = size; i < end; i++) {
      const int32_t rank = ranks[i];
      const bool is_tie = rank == last;
      ranks[kept] = rank, items[kept] = items[i];
      kept += (rank > last) | (is_tie & (ties > 0)), ties -= is_tie;
    }
    size = kept, bar = last;
  }

  int32_t &size, &bar;  // a new item must beat the second
  int32_t *const ranks, *const items;  // ranks are in the order of the scores

 private:
  static int64_t capacity(int64_t count) { return round_up(2 * count, kLanes); }

  void offer_rank(int32_t rank, int32_t item) const {
    const int32_t at = size;
    ranks[at] = rank, items[at] = item;
    if ((size = at + (rank > bar)) == capacity(count)) prune();
  }

  int32_t count_above(int32_t rank) const {
    Ints found{};
    for (int32_t i = 0; i < size; i += kLanes) found -= load<Ints>(ranks + i) > rank;
    return sum_lanes(found);
  }

  const int32_t count;
};

}  // namespace
}  // namespace stoker
