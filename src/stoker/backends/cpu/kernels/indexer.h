// An indexer: it scores a sequence's cached keys for each query, and lists the best groups.
//
// Keys are the rows of the product, and the heads of a few queries are its columns. So keys are read
// as they lie, and a score has the same bits beside any others. No score is kept but in a `Shortlist`.
#pragma once

#include "cached_rows.h"
#include "shortlist.h"

namespace stoker {
namespace {

class Indexer {
  static constexpr int64_t kBandColumns = 64;  // of the queries that share a reading of the keys
  static constexpr int64_t kLeastKeys = 512, kMostLists = 512;  // of a part of a scan; of all parts
  static constexpr int64_t kAheadKeys = 4 * kTileRows;

  // Some queries of one span, over some groups. A band is a scan of all groups, perhaps in parts.
  struct Scan {
    int32_t first_row, rows, first_group, end_group;
    int32_t slot, parts;  // where its lists wait to be joined, or -1; how many follow from there
  };
  struct Counts {
    int64_t scans, bands;
  };

 public:
  Indexer(const IndexerOp& op, const Step& step, char* shared_base, char* own_base)
      : op(op), key_size(op.queries.width / op.num_heads), blocks(ceil_div(key_size, kBlock)),
        lists(op.by_largest ? op.num_heads : 1), keys_per_group(op.group / op.keys.tokens_per_row),
        columns(op.by_largest ? op.num_heads : round_up(op.num_heads, kLanes)),
        band_rows(greater<int64_t>(1, kBandColumns / columns)), shared{shared_base}, own{own_base} {
    counts = shared.take<Counts>(1);
    bands = shared.take<Scan>(step.num_tokens);
    scans = shared.take<Scan>(step.num_tokens + kMostLists);
    waiting = shared.take<int32_t>(kMostLists * Shortlist::words(op.count));
    const int64_t most_columns = round_up(band_rows * columns, 2 * kBlock);
    queries = own.take<float>(most_columns * blocks * kBlock);
    keys = own.take<float>(blocks * kTileBlock);
    products = own.take<float>(most_columns * kTileRows);
    by_column = own.take<float>(most_columns);
    positions = own.take<int32_t>(most_columns);
    running = own.take<int32_t>(band_rows * lists * Shortlist::words(op.count));
  }

  Scratch scratch_bytes() const { return {shared.used, own.used}; }

  void run(const Worker& worker) const {
    if (worker.thread == 0) plan(worker);
    worker.meet();
    const Counts listed = *counts;
    worker.for_each(listed.scans, [&](int64_t i) {
      const Scan& each = scans[i];
      int32_t* const found = each.slot < 0 ? running : list_at(waiting, each.slot);
      scan(worker, each, found);
      if (each.slot < 0) write_output(worker, each);
    });
    if (listed.scans == listed.bands) return;
    worker.for_each(listed.bands, [&](int64_t i) {
      if (bands[i].slot >= 0) join(bands[i]), write_output(worker, bands[i]);
    });
  }

 private:
  int32_t* list_at(int32_t* all, int64_t index) const { return all + index * Shortlist::words(op.count); }
  Shortlist list(int32_t* all, int64_t index) const { return Shortlist(list_at(all, index), op.count); }
  int32_t position_of(const Worker& worker, int64_t row) const {
    return worker.position(token_of(worker, op.out, row));
  }
  int32_t groups_seen(int32_t position) const { return (position + (op.by_largest ? op.group : 1)) / op.group; }

  // A band that would keep one thread busy while the rest wait is cut into parts.
  void plan(const Worker& worker) const {
    const auto span_of = [&](int64_t row) { return worker.step.row_spans[token_of(worker, op.out, row)]; };
    const auto cost = [&](const Scan& band) { return int64_t(band.rows) * band.end_group; };
    Counts listed{};
    int64_t total_cost = 0, slots = 0;
    for (int32_t row = 0, rows, count = worker.count(op.out); row < count; row += rows) {
      for (rows = 1; rows < band_rows && row + rows < count && span_of(row + rows) == span_of(row);) rows++;
      const int32_t groups = groups_seen(position_of(worker, row + rows - 1));
      total_cost += cost(bands[listed.bands++] = {row, rows, 0, groups > op.count ? groups : 0, -1, 1});
    }
    const int64_t threads = worker.pool.size(), shares = threads > 1 ? 4 * threads : 1;
    for (Scan* band = bands; band < bands + listed.bands; band++) {
      const int64_t groups = band->end_group, each = band->rows * lists;
      const int64_t most = lesser(groups / ceil_div(kLeastKeys, keys_per_group), (kMostLists - slots) / each);
      const int64_t parts = greater<int64_t>(1, lesser(most, cost(*band) * shares / greater<int64_t>(total_cost, 1)));
      if (parts > 1) band->slot = slots, band->parts = parts, slots += parts * each;
      for (int64_t i = 0; i < parts; i++)
        scans[listed.scans++] = {band->first_row, band->rows, int32_t(groups * i / parts),
                                 int32_t(groups * (i + 1) / parts), int32_t(band->slot + i * each), 1};
    }
    *counts = listed;
  }

  void scan(const Worker& worker, const Scan& part, int32_t* found) const {
    for (int64_t i = 0; i < part.rows * lists; i++) list(found, i).clear();
    if (part.first_group == part.end_group) return;
    const int64_t strips = ceil_div(part.rows * columns, kBlock), strip_bytes = blocks * Float32::kBlockBytes;
    read_queries(worker, part, strips);
    const SequenceRows cached(op.keys, worker, token_of(worker, op.out, part.first_row));
    const int64_t all_keys = (positions[(part.rows - 1) * columns] + 1) / op.keys.tokens_per_row;
    const int64_t end = lesser(part.end_group * keys_per_group, all_keys);
    Lookahead nothing;
    for (int64_t first = part.first_group * keys_per_group; first < end; first += kTileRows) {
      const int64_t count = lesser<int64_t>(kTileRows, end - first);
      with_format(op.keys.element, [&]<class Format>(Format) {
        for (int64_t i = 0; i < count; i++) {
          prefetch_row(cached[lesser(first + i + kAheadKeys, end - 1)], op.keys.row_bytes);
          widen_row<Format>(cached[first + i], blocks, keys + i * kBlock, kTileBlock);
        }
      });
      for (int64_t strip = 0; strip < strips; strip += 2) {
        const Strips pair{reinterpret_cast<char*>(queries) + strip * strip_bytes, strip + 1 < strips ? strip_bytes : 0,
                          Float32::kBlockBytes, nullptr, blocks};
        multiply_tile<Float32>(count, keys, pair, false, products + strip * kTileBlock, nothing);
      }
      op.by_largest ? offer_largest(part, first, count, end, found) : offer_sums(part, first, count, found);
    }
    for (int64_t i = 0; i < part.rows * lists; i++) list(found, i).prune();
  }

  // Each column gets a head, its query's position, and its weight or its largest product so far.
  void read_queries(const Worker& worker, const Scan& part, int64_t strips) const {
    memset(queries, 0, strips * blocks * Float32::kBlockBytes);
    memset(by_column, 0, strips * kBlock * sizeof(float));
    for (int64_t row = part.first_row; row < part.first_row + part.rows; row++)
      for (int64_t head = 0; head < op.num_heads; head++) {
        const int64_t column = (row - part.first_row) * columns + head;
        const float* from = row_of(op.queries, row) + head * key_size;
        float* to = queries + column / kBlock * blocks * kBlock * kBlock + column % kBlock;
        for (int64_t i = 0; i < key_size; i++) to[i * kBlock] = from[i];
        positions[column] = position_of(worker, row);
        by_column[column] = op.by_largest ? -INFINITY : op.weights.data ? row_of(op.weights, row)[head] : 1;
      }
  }

  void offer_sums(const Scan& part, int64_t first, int64_t count, int32_t* found) const {
    for (int64_t row = 0; row < part.rows; row++) {
      const Shortlist best = list(found, row);
      const int64_t seen = lesser(count, groups_seen(positions[row * columns]) - first);
      for (int64_t key = 0; key < seen; key++) {
        Vec sum{};
        for (uint32_t column = row * columns; column < (row + 1) * columns; column += kLanes) {
          const Vec product = load(products + tile_offset(key, column));
          sum = multiply_add(greater(product, Vec{}), load(by_column + column), sum);
        }
        best.offer(sum_lanes(sum), first + key);
      }
    }
  }

  void offer_largest(const Scan& part, int32_t first, int32_t count, int32_t end, int32_t* found) const {
    const uint32_t used = part.rows * columns, size = op.group;
    for (int32_t key = first; key < first + count; key++) {
      for (uint32_t column = 0; column < used; column += kLanes) {
        const Vec product = load(products + tile_offset(key - first, column)), old = load(by_column + column);
        store(by_column + column, load<Ints>(positions + column) >= key ? greater(old, product) : old);
      }
      if ((key + 1) % size && key + 1 < end) continue;
      for (uint32_t column = 0; column < used; column++) {
        const int32_t group = key / size, back = positions[column] / size - group;
        if (back >= 0) list(found, column).offer(back < op.local ? INFINITY : by_column[column], group);
        by_column[column] = -INFINITY;
      }
    }
  }

  void join(const Scan& band) const {
    const int64_t each = band.rows * lists;
    for (int64_t i = 0; i < each; i++) {
      const Shortlist best = list(running, i);
      best.clear();
      for (int64_t part = 0; part < band.parts; part++) best.join(list(waiting, band.slot + part * each + i));
      best.prune();
    }
  }

  // A band that is within the budget has not been scored, and takes all.
  void write_output(const Worker& worker, const Scan& band) const {
    const int64_t width = op.out.width / lists;
    for (int64_t i = 0; i < band.rows * lists; i++) {
      const int32_t row = band.first_row + i / lists, position = position_of(worker, row);
      const int32_t seen = groups_seen(position), *items = list(running, i).items;
      float* const out = row_of(op.out, row) + i % lists * width;
      int64_t at = 0;
      for (; at < lesser<int64_t>(seen, op.count); at++) out[at] = band.end_group ? items[at] : at;
      if (seen * op.group <= position) out[at++] = seen;  // unfinished, and so without a key
      while (at < width) out[at++] = -1;
    }
  }

  const IndexerOp& op;
  const int64_t key_size, blocks, lists, keys_per_group, columns, band_rows;  // `lists` and `columns` are a query's
  Carver shared, own;
  Counts* counts;
  Scan *bands, *scans;
  int32_t *waiting, *running, *positions;
  float *queries, *keys, *products, *by_column;
};

inline Scratch scratch_bytes(const IndexerOp& op, const Step& largest) {
  return Indexer(op, largest, nullptr, nullptr).scratch_bytes();
}

inline void run(const IndexerOp& op, const Worker& worker) {
  Indexer(op, worker.step, worker.shared, worker.own).run(worker);
}

}  // namespace
}  // namespace stoker
