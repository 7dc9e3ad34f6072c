// Paged attention, for prompts and single tokens alike.
//
// The context is cut into segments at fixed positions. A row's softmax over one segment gives a
// partial result, and partial results merge in order of position. Rows that have the same pages in
// a segment share tiles, of whichever sequences they are, so keys and values are read once for all
// of them. The arithmetic is the same whichever thread does it and whatever shares the tile,
// because a key that a row cannot see adds an exact zero.
#pragma once

#include "activation.h"
#include "attention_tasks.h"
#include "latent.h"

namespace stoker {
namespace {

// A `Lookahead` for the same part of several pages. A sweep takes a line from each of a few of them,
// since memory gives more to several streams than to one.
struct PageLookahead {
  static constexpr int kStreams = 4;
  const char* starts[kSegmentPages];  // the last is repeated up to a whole number of sweeps
  int64_t count = 0, bytes = 0, sweeps_per_block = 0;
  int64_t page = 0, offset = 0;

  [[gnu::always_inline]] void advance() {
    for (int64_t left = sweeps_per_block; left > 0 && page < count; left--) {
#pragma GCC unroll 8
      for (int i = 0; i < kStreams; i++) __builtin_prefetch(starts[page + i] + offset, 0, 2);
      if ((offset += kCacheLine) == bytes) offset = 0, page += kStreams;
    }
  }
};

template <class Format>
class Attention {
  using Input = typename Format::Input;
  using LatentFormat = typename Unpaired<Format>::type;

  static constexpr int64_t kMergeBlocks = 128;  // threads share a merge where one token has more

  // Rows that read one segment of one head together.
  struct Piece {
    Range rows;
    int32_t segment, head;
  };

 public:
  Attention(const AttentionOp& op, const Step& step, char* shared_base, char* own_base)
      : op(op), cache(op), shared{shared_base}, own{own_base}, list(op, step, shared),
        query_bytes(cache.key_blocks * kBlock * (cache.is_latent ? sizeof(float) : sizeof(Input))) {
    queries = own.take<char>(kTaskRows * query_bytes);
    tile_queries = own.take<char>(kTileRows * query_bytes);
    scores = own.take<float>(kSegmentPages * kTileBlock);
    weights = own.take<Input>(kSegmentPages * kTileBlock);
    latest = own.take<float>(Partial::floats(kTileRows, round_up(cache.blocks, 2)));
    running = own.take<float>(Partial::floats(kTaskRows, cache.blocks));
  }

  Scratch scratch_bytes() const { return {shared.used, own.used}; }

  void run(const Worker& worker) const {
    if (worker.thread == 0) list.list(worker.pool.size());
    cache.write(worker);
    const auto counts = *list.counts;  // the next op may reuse the scratch as soon as this one ends
    const Task* last = nullptr;  // the parts of one task have the same queries
    worker.for_each(counts.tasks, [&](int64_t i) {
      const Task *task = &list.tasks[i], *next = i + 1 < counts.tasks ? task + 1 : nullptr;
      if (!last || last->head != task->head || last->rows.begin != task->rows.begin) read_queries(*task, next);
      attend(*(last = task), next);
    });
    if (!counts.merges) return;
    const int64_t shares = ceil_div(lesser<int64_t>(list.sharing, kTaskRows) * cache.blocks, kMergeBlocks);
    worker.for_each(counts.merges * shares,
                    [&](int64_t i) { merge_parts(list.merges[i / shares], i % shares, shares); });
  }

 private:
  Piece piece_at(const Task& task, int32_t row, int32_t segment) const {
    return {list.sharers({row, task.rows.end}, segment), segment, task.head};
  }

  void attend(const Task& task, const Task* next_task) const {
    const Partial sum = task.parts < 0 ? begin_merging(task) : list.part(task, 0);
    if (task.parts >= 0) sum.clear(cache.blocks);

    Piece piece = piece_at(task, task.rows.begin, task.segments.begin);
    for (bool is_last = false; !is_last;) {
      Piece next{};
      if (piece.rows.end < task.rows.end)
        next = piece_at(task, piece.rows.end, piece.segment);
      else if (piece.segment + 1 < task.segments.end)
        next = piece_at(task, task.rows.begin, piece.segment + 1);
      else if (is_last = true; next_task)
        next = piece_at(*next_task, next_task->rows.begin, next_task->segments.begin);

      PageLookahead lookahead = look_at(next, piece);
      for (int32_t first = piece.rows.begin, rows; first < piece.rows.end; first += rows) {
        rows = tile_rows(piece.rows.end - first);
        const char* from = queries + (first - task.rows.begin) * query_bytes;
        if (attend_tile({{first, first + rows}, piece.segment, piece.head}, from, lookahead))
          sum.merge(Partial(latest, kTileRows), first - task.rows.begin, rows, cache.blocks);
      }
      piece = next;
    }
    if (task.parts < 0) write_output(task, sum);
  }

  // Latent rows are spread evenly, since a last tile of one or two would wait for its own sums.
  int32_t tile_rows(int32_t left) const {
    return cache.is_latent ? ceil_div(left, ceil_div(left, kTileRows)) : lesser(kTileRows, left);
  }

  // One task's rows of queries and of results are far apart, so they are fetched ahead of time.
  void read_queries(const Task& task, const Task* next) const {
    for (int32_t row = task.rows.begin; row < task.rows.end; row++) {
      read_query(task, row, queries + (row - task.rows.begin) * query_bytes);
      if (task.parts < 0) prefetch<1>(head_in(op.out, task, row), op.head_size);
      if (const int32_t index = row - task.rows.begin; next && index < next->rows.size())
        prefetch<0>(head_in(op.queries, *next, next->rows.begin + index), op.head_size);
    }
  }

  void read_query(const Task& task, int32_t row, char* to) const {
    const Query& query = list.query(row);
    const auto [beta, period, offset] = op.position_scale;
    const float factor = beta ? 1 + beta * log1p((query.position + offset) / period) : 1;
    const auto append = [&]<class As>(As, const Head& head) {
      for (int64_t i = 0; i < head.padded; i += kLanes, to += kLanes * sizeof(typename As::Input))
        As::store_inputs(reinterpret_cast<typename As::Input*>(to), load(head.values + i) * factor);
    };
    Head head(head_in(op.queries, task, row), op.head_size, op.query_norm);
    if (!cache.is_latent) return head.turn(op, query.token), append(Format{}, head);
    Head rotary(row_of(op.rotary_queries, query.row) + list.head_of(task, row) * op.rotary_size, op.rotary_size);
    rotary.turn(op, query.token);
    append(LatentFormat{}, head), append(LatentFormat{}, rotary);
  }

  float* head_in(const Rows& rows, const Task& task, int32_t row) const {
    return row_of(rows, list.query(row).row) + list.head_of(task, row) * op.head_size;
  }

  Range pages_in(const Piece& piece) const {
    const Range keys = list.visible(piece.rows).within(piece.segment);
    return keys.empty() ? Range{} : keys.pages();
  }

  // The next piece's pages are fetched evenly while the present one is multiplied.
  PageLookahead look_at(const Piece& next, const Piece& present) const {
    const int64_t rows = present.rows.size(), passes = ceil_div(rows, kTileRows) * passes_per_tile(rows);
    // Latent scores fetch nothing, which leaves the half that the values take.
    const int64_t blocks = pages_in(present).size() * ceil_div(cache.blocks, 1 + cache.is_latent) * passes;
    if (next.rows.empty() || blocks == 0) return {};
    const Range pages = pages_in(next);
    const int32_t* table = list.query(next.rows.begin).table;
    const int64_t count = round_up(pages.size(), PageLookahead::kStreams), bytes = cache.head_bytes;
    PageLookahead ahead{{}, count, bytes, ceil_div(count * bytes, blocks * PageLookahead::kStreams * kCacheLine)};
    for (int32_t i = 0; i < count; i++)
      ahead.starts[i] = cache.keys(next.head) + table[lesser(pages.begin + i, pages.end - 1)] * op.page_stride;
    return ahead;
  }

  // Leaves the result in `latest`, unless the rows see nothing of the segment.
  bool attend_tile(const Piece& tile, const char* from, PageLookahead& lookahead) const {
    const Range pages = pages_in(tile);
    if (pages.empty()) return false;
    const int32_t rows = tile.rows.size(), count = pages.size();
    const int32_t* table = list.query(tile.rows.begin).table + pages.begin;
    float scale = float(op.scale) * cache.key_scale();
    if (cache.is_latent) {
      score_latent_pages(rows, as_tile<float>(from, rows), table, count);
      scale *= LatentFormat::kUnit;
    } else {
      score_keys(tile, as_tile<Input>(from, rows), table, count, lookahead);
      scale *= Format::kUnit;
    }
    if (op.cap) squash(rows, count, scale / float(op.cap)), scale = op.cap;
    const int32_t first_key = pages.begin * kPageTokens, num_keys = count * kPageTokens;
    for (int32_t row = 0; row < rows; row++) {
      if (op.distance_bias) add_distance_bias(tile, row, pages, 1 / scale);
      const Range seen = list.query(tile.rows.begin + row).keys;
      if (seen.begin > first_key) hide(row, 0, lesser(seen.begin - first_key, num_keys));
      if (seen.end < first_key + num_keys) hide(row, greater(seen.end - first_key, 0), num_keys);
    }
    const Partial result(latest, kTileRows);
    softmax<Format>(scores, scale * kLog2E, 0, rows, count, weights, result);
    for (int64_t block = 0; block < cache.blocks; block += 2) {
      const Strips strips{cache.values(tile.head) + block * Format::kBlockBytes,
                          block + 1 < cache.blocks ? Format::kBlockBytes : 0, op.page_stride, table, count};
      multiply_tile<Format>(rows, weights, strips, false, result.weighted + block * kTileBlock, lookahead);
    }
    return true;
  }

  template <class T>
  const T* as_tile(const char* from, int32_t rows) const {
    T* tile = reinterpret_cast<T*>(tile_queries);
    for (int32_t row = 0; row < rows; row++)
      for (int64_t block = 0; block < cache.key_blocks; block++, from += kBlock * sizeof(T))
        memcpy(tile + block * kTileBlock + row * kBlock, from, kBlock * sizeof(T));
    return tile;
  }

  // Strips go in pairs. An odd one out is paired with itself.
  void score_keys(const Piece& tile, const Input* inputs, const int32_t* table, int64_t count,
                  PageLookahead& lookahead) const {
    for (int64_t page = 0; page < count; page += 2) {
      const int64_t gap = page + 1 < count ? (table[page + 1] - table[page]) * op.page_stride : 0;
      const Strips strips{cache.keys(tile.head) + table[page] * op.page_stride, gap, Format::kBlockBytes,
                          nullptr, cache.blocks};
      multiply_tile<Format>(tile.rows.size(), inputs, strips, false, scores + page * kTileBlock, lookahead);
    }
  }

  void score_latent_pages(int64_t rows, const float* inputs, const int32_t* table, int64_t count) const {
    const auto page = [&](int64_t i) { return cache.keys(0) + table[lesser(i, count - 1)] * op.page_stride; };
    for (int64_t i = 0; i < count; i++)
      score_latents<LatentFormat>(rows, inputs, page(i), page(i + 1), cache.key_blocks, scores + i * kTileBlock);
  }

  // score = tanh(score * scale)
  void squash(int64_t rows, int64_t pages, float scale) const {
    for (float* page = scores; page < scores + pages * kTileBlock; page += kTileBlock)
      for (int64_t i = 0; i < rows * kBlock; i += kLanes) store(page + i, tanh(load(page + i) * scale));
  }

  // A vector that would reach past an end of the table is among the equal values there.
  void add_distance_bias(const Piece& tile, int32_t row, Range pages, float factor) const {
    const int64_t head = tile.head * list.sharing + (tile.rows.begin + row) % list.sharing;
    const float* bias = op.distance_bias + head * op.num_distances;
    const int64_t first = op.num_distances / 2 + pages.begin * kPageTokens - list.query(tile.rows.begin + row).position;
    for (int32_t i = 0; i < pages.size() * kPageTokens; i += kLanes) {
      float* at = scores + tile_offset(row, i);
      const Vec added = load(bias + std::clamp<int64_t>(first + i, 0, op.num_distances - kLanes));
      store(at, multiply_add(added, splat(factor), load(at)));
    }
  }

  void hide(int32_t row, int32_t begin, int32_t end) const {
    for (int32_t i = begin / kLanes * kLanes; i < end; i += kLanes) {
      const Ints key = lane_numbers() + i;
      float* at = scores + tile_offset(row, i);
      store(at, ((key >= begin) & (key < end)) ? splat(-INFINITY) : load(at));
    }
  }

  Partial begin_merging(const Task& task) const {
    const Partial sum(running, task.rows.size());
    sum.clear(cache.blocks);
    for (int32_t i = 0; op.sinks && i < task.rows.size(); i++)
      sum.add_sink(i, op.sinks[list.head_of(task, task.rows.begin + i)]);
    return sum;
  }

  // For one of so many shares of its rows.
  void merge_parts(const Task& whole, int32_t share, int32_t shares) const {
    const int32_t first = whole.rows.size() * share / shares, end = whole.rows.size() * (share + 1) / shares;
    Task task = whole;
    task.rows = {whole.rows.begin + first, whole.rows.begin + end};
    const Partial sum = begin_merging(task);
    for (int32_t i = 0; i < whole.segments.size(); i++)
      sum.merge(list.part(whole, i).from(first), 0, task.rows.size(), cache.blocks);
    write_output(task, sum);
  }

  void write_output(const Task& task, const Partial& sum) const {
    const float factor = cache.value_scale() * Format::kUnit;
    for (int32_t row = 0; row < task.rows.size(); row++)
      sum.write_row(row, factor, op.head_size, head_in(op.out, task, task.rows.begin + row));
  }

  const AttentionOp& op;
  const Cache<Format> cache;
  Carver shared, own;
  const AttentionTasks list;
  const int64_t query_bytes;     // of one row: `Input`s, or floats where the cache is latent
  char *queries, *tile_queries;  // a task's are row after row
  Input* weights;
  float *scores, *latest, *running;
};

inline Scratch scratch_bytes(const AttentionOp& op, const Step& largest) {
  return with_cache_format(op.cache_element, [&]<class Format>(Format) {
    return Attention<Format>(op, largest, nullptr, nullptr).scratch_bytes();
  });
}

inline void run(const AttentionOp& op, const Worker& worker) {
  with_cache_format(op.cache_element, [&]<class Format>(Format) {
    Attention<Format>(op, worker.step, worker.shared, worker.own).run(worker);
  });
}

}  // namespace
}  // namespace stoker
