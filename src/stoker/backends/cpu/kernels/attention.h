// Paged attention, for prompts and single tokens alike.
//
// The query heads that share a KV head are rows of one matrix, token after token, so keys and
// values are read once for all of them. The context is cut into segments at fixed positions. A
// row's softmax over one segment gives a partial result, and partial results merge in order of
// position. That arithmetic is the same whichever thread does it and whatever shares the tile,
// because a key that a row cannot see adds an exact zero.
#pragma once

#include "cache.h"
#include "tile.h"

namespace stoker {
namespace {

constexpr int64_t kSegmentPages = 16, kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int64_t kTaskTiles = 48 / kTileRows;  // they take turns on a segment while it is cached
constexpr int64_t kSplitRows = 16;              // a longer span makes enough tasks as it is
constexpr int64_t kPartialSlots = 2048;

// Some rows of one span and KV head, over some segments.
struct Task {
  int32_t span, head, first_row, num_rows, first_segment, end_segment;
  int32_t slot;  // where its partial results go, or -1 if it covers all its rows' segments
};

struct TaskList {
  int64_t num_tasks, num_merges;
};

// A tile's softmax over some keys: per row the largest score, the sum of 2^(score - largest), and
// the values weighted likewise. Scores are in units of ln(2).
struct Partial {
  float *largest, *total, *weighted;

  static int64_t floats(int64_t blocks) { return 2 * kBlock + round_up(blocks, 2) * kTileBlock; }
  explicit Partial(float* at) : largest(at), total(at + kBlock), weighted(at + 2 * kBlock) {}
};

template <class Format>
class Attention {
  using Input = typename Format::Input;

 public:
  Attention(const AttentionOp& op, const Step& step, char* shared_base, char* own_base)
      : op(op), step(step), cache(op), sharing(op.num_heads / op.num_kv_heads),
        partial_floats(Partial::floats(cache.blocks)), shared{shared_base}, own{own_base} {
    const int64_t bands = step.num_spans + step.num_tokens * sharing / (kTaskTiles * kTileRows);
    list = shared.take<TaskList>(1);
    tasks = shared.take<Task>(bands * op.num_kv_heads + kPartialSlots);
    merges = shared.take<Task>(kPartialSlots);
    slots = shared.take<float>(kPartialSlots * partial_floats);
    queries = own.take<Input>(kTaskTiles * cache.blocks * kTileBlock);
    running = own.take<float>((kTaskTiles + 1) * partial_floats);
    scores = own.take<float>(kSegmentPages * kTileBlock);
    weights = own.take<Input>(kSegmentPages * kTileBlock);
  }

  Scratch scratch_bytes() const { return {shared.used, own.used}; }

  void run(const Worker& worker) const {
    if (worker.thread == 0) list_tasks(worker.pool.size());
    worker.for_each(op.keys.data ? step.num_tokens * op.num_kv_heads : 0, [&](int64_t i) {
      cache.write(worker, i / op.num_kv_heads, i % op.num_kv_heads);
    });
    const TaskList counts = *list;  // the next op may reuse the scratch as soon as this one ends
    worker.for_each(counts.num_tasks, [&](int64_t i) {
      attend(tasks[i], i + 1 < counts.num_tasks ? &tasks[i + 1] : nullptr);
    });
    if (counts.num_merges) worker.for_each(counts.num_merges, [&](int64_t i) { merge_slots(merges[i]); });
  }

 private:
  struct Range {
    int64_t begin, end;
  };

  int64_t position(const Task& task, int64_t row) const {
    return step.spans[task.span].start + uint32_t(task.first_row + row) / uint32_t(sharing);
  }

  // The keys that any of these rows can see.
  Range visible(const Task& task, int64_t first, int64_t count) const {
    const int64_t last = first + count - 1;
    return {op.window ? greater<int64_t>(0, position(task, first) - op.window + 1) : 0,
            (op.bidirectional && step.last_visible ? step.last_visible[token_of(task, last)] : position(task, last)) + 1};
  }

  static Range within(Range keys, int64_t segment) {
    return {greater(keys.begin, segment * kSegmentTokens), lesser(keys.end, (segment + 1) * kSegmentTokens)};
  }

  static Range pages_of(Range keys) { return {keys.begin / kPageTokens, ceil_div(keys.end, kPageTokens)}; }
  static int64_t tiles_in(const Task& task) { return ceil_div(task.num_rows, kTileRows); }
  static int64_t rows_in(const Task& task, int64_t tile) {
    return lesser<int64_t>(kTileRows, task.num_rows - tile * kTileRows);
  }
  Partial partial(float* from, int64_t index) const { return Partial(from + index * partial_floats); }

  template <class Use>
  void each_band(Use use) const {
    // Head by head, so that a prefix which the spans share is still cached for the next of them.
    for (int32_t head = 0; head < op.num_kv_heads; head++)
      for (int32_t span = 0; span < step.num_spans; span++) {
        const int32_t rows = (step.spans[span].end - step.spans[span].start) * sharing;
        for (int32_t row = 0; row < rows; row += kTaskTiles * kTileRows) {
          Task task{span, head, row, lesser<int32_t>(kTaskTiles * kTileRows, rows - row), 0, 0, -1};
          const Range keys = visible(task, 0, task.num_rows);
          task.first_segment = keys.begin / kSegmentTokens;
          task.end_segment = ceil_div(keys.end, kSegmentTokens);
          use(task, (keys.end - keys.begin) * tiles_in(task));
        }
      }
  }

  // A few rows with a long context would keep one thread busy while the rest wait. Such a task
  // becomes one for each segment, and a merge.
  void list_tasks(int threads) const {
    int64_t total_cost = 0, used_slots = 0;
    each_band([&](const Task&, int64_t cost) { total_cost += cost; });
    *list = {};
    each_band([&](Task task, int64_t cost) {
      const int64_t segments = task.end_segment - task.first_segment;
      if (threads == 1 || segments == 1 || task.num_rows > kSplitRows || cost * 8 * threads < total_cost ||
          used_slots + segments * tiles_in(task) > kPartialSlots) {
        tasks[list->num_tasks++] = task;
        return;
      }
      task.slot = used_slots;
      merges[list->num_merges++] = task;
      for (int32_t segment = task.first_segment, end = task.end_segment; segment < end; segment++) {
        tasks[list->num_tasks++] = {task.span, task.head, task.first_row, task.num_rows,
                                    segment, segment + 1, int32_t(used_slots)};
        used_slots += tiles_in(task);
      }
    });
  }

  void attend(const Task& task, const Task* next) const {
    const int64_t tiles = tiles_in(task), query_stride = cache.blocks * kTileBlock;
    for (int64_t row = 0; row < task.num_rows; row++) {
      const Head query(op, op.queries, token_of(task, row), head_of(task, row), op.query_norm, true);
      for (int64_t i = 0; i < cache.blocks * kBlock; i += kLanes)
        Format::store_inputs(queries + row / kTileRows * query_stride + tile_offset(row % kTileRows, i),
                             load(query.values + i));
    }
    if (task.slot < 0) begin_merging(task);

    for (int64_t segment = task.first_segment; segment < task.end_segment; segment++) {
      Lookahead lookahead;
      if (segment + 1 < task.end_segment)
        lookahead = look_at(task, segment + 1);
      else if (next)
        lookahead = look_at(*next, next->first_segment);
      // Each block of keys or values that is multiplied pays for the lines of one that is fetched.
      lookahead.lines_per_block =
          ceil_div(2 * Format::kBlockBytes / kCacheLine, tiles * passes_per_tile(rows_in(task, 0)));

      for (int64_t tile = 0; tile < tiles; tile++) {
        const Partial result = task.slot < 0 ? partial(running, kTaskTiles) : partial(slots, task.slot + tile);
        attend_segment(task, tile, segment, queries + tile * query_stride, result, lookahead);
        if (task.slot < 0) merge(result, partial(running, tile), rows_in(task, tile));
      }
    }
    if (task.slot < 0) write_output(task);
  }

  Lookahead look_at(const Task& task, int64_t segment) const {
    const Range pages = pages_of(within(visible(task, 0, task.num_rows), segment));
    const int32_t* table = cache.pages(step, task.span);
    return {.pages = table + pages.begin, .pages_end = table + pages.end, .base = cache.keys(task.head),
            .page_stride = op.page_stride, .bytes_per_page = 2 * cache.half_bytes};
  }

  void attend_segment(const Task& task, int64_t tile, int64_t segment, const Input* tile_queries,
                      const Partial& result, Lookahead& lookahead) const {
    const int64_t rows = rows_in(task, tile);
    for (int64_t row = 0; row < rows; row++) result.total[row] = 0;
    const Range keys = within(visible(task, tile * kTileRows, rows), segment);
    if (keys.begin >= keys.end) return;
    const Range pages = pages_of(keys);
    const int32_t* table = cache.pages(step, task.span) + pages.begin;
    const int64_t count = pages.end - pages.begin, first_key = pages.begin * kPageTokens;

    // Strips go in pairs. An odd one out is paired with itself.
    for (int64_t page = 0; page < count; page += 2) {
      const int64_t gap = page + 1 < count ? (table[page + 1] - table[page]) * op.page_stride : 0;
      const Strips strips{cache.keys(task.head) + table[page] * op.page_stride, gap, Format::kBlockBytes,
                          nullptr, cache.blocks};
      multiply_tile<Format>(rows, tile_queries, strips, false, scores + page * kTileBlock, lookahead);
    }
    const int64_t first_row = tile * kTileRows, num_keys = count * kPageTokens;
    const bool all_seen = visible(task, first_row + rows - 1, 1).begin <= first_key &&
                          visible(task, first_row, 1).end >= first_key + num_keys;
    for (int64_t row = 0; row < rows && !all_seen; row++) {
      const Range seen = visible(task, first_row + row, 1);
      hide(row, 0, lesser(seen.begin - first_key, num_keys));
      hide(row, greater<int64_t>(seen.end - first_key, 0), num_keys);
    }
    softmax(rows, count, result);
    for (int64_t block = 0; block < cache.blocks; block += 2) {
      const Strips strips{cache.values(task.head) + block * Format::kBlockBytes,
                          block + 1 < cache.blocks ? Format::kBlockBytes : 0, op.page_stride, table, count};
      multiply_tile<Format>(rows, weights, strips, false, result.weighted + block * kTileBlock, lookahead);
    }
  }

  void hide(int64_t row, int64_t begin, int64_t end) const {
    for (int64_t i = begin / kLanes * kLanes; i < end; i += kLanes) {
      const Ints key = lane_numbers() + int32_t(i);
      float* at = scores + tile_offset(row, i);
      store(at, ((key >= int32_t(begin)) & (key < int32_t(end))) ? splat(-INFINITY) : load(at));
    }
  }

  // Turns `scores` into `weights`. A row that sees none of the keys gets a total of 0.
  void softmax(int64_t rows, int64_t pages, const Partial& result) const {
    int64_t row = 0;
    for (; row + 3 <= rows; row += 3) softmax<3>(row, pages, result);
    for (; row < rows; row++) softmax<1>(row, pages, result);
  }

  template <int Rows>
  void softmax(int64_t first, int64_t pages, const Partial& result) const {
    const float scale = float(op.scale) * cache.key_scale() * Format::kUnit * kLog2E;
    const float* from = scores + first * kBlock;
    Input* to = weights + first * kBlock;
    const auto each_row = [](auto use) __attribute__((always_inline)) {
#pragma GCC unroll 3
      for (int row = 0; row < Rows; row++) use(row);
    };
    const auto each_vector = [&](auto use) __attribute__((always_inline)) {
      for (int64_t page = 0; page < pages; page++)
#pragma GCC unroll 4
        for (int i = 0; i < kBlock; i += kLanes)
          each_row([&](int row) { use(row, page * kTileBlock + row * kBlock + i); });
    };
    Vec largest[Rows], total[Rows];
    each_row([&](int row) { largest[row] = splat(-1e30f), total[row] = Vec{}; });
    each_vector([&](int row, int64_t at) { largest[row] = greater(largest[row], load(from + at)); });
    each_row([&](int row) { largest[row] = splat(max_lane(largest[row])); });
    each_vector([&](int row, int64_t at) {
      const Vec exponent = (load(from + at) - largest[row]) * scale;
      const Vec weight = sizeof(Input) == 2 ? rough_exp2(exponent) : exp2(exponent);
      total[row] += weight;
      Format::store_inputs(to + at, weight);
    });
    each_row([&](int row) {
      result.largest[first + row] = largest[row][0] * scale;
      result.total[first + row] = sum_lanes(total[row]);
    });
  }

  // A sink is a first key that has no value.
  void begin_merging(const Task& task) const {
    memset(running, 0, tiles_in(task) * partial_floats * sizeof(float));
    for (int64_t row = 0; row < task.num_rows; row++) {
      const Partial start = partial(running, row / kTileRows);
      start.largest[row % kTileRows] = op.sinks ? op.sinks[head_of(task, row)] * kLog2E : -INFINITY;
      start.total[row % kTileRows] = op.sinks ? 1 : 0;
    }
  }

  void merge(const Partial& from, const Partial& into, int64_t rows) const {
    float kept[kBlock], added[kBlock];
    for (int64_t row = 0; row < rows; row += kLanes) {
      const Vec old = load(into.largest + row), fresh = load(from.largest + row), total = load(from.total + row);
      const Vec largest = greater(old, fresh), keep = exp2(old - largest), add = exp2(fresh - largest);
      store(into.largest + row, total == 0.f ? old : largest);
      store(into.total + row, total == 0.f ? load(into.total + row) : load(into.total + row) * keep + total * add);
      store(kept + row, keep);
      store(added + row, add);
    }
    for (int64_t row = 0; row < rows; row++) {
      if (from.total[row] == 0) continue;
      const Vec keep = splat(kept[row]), add = splat(added[row]);
      for (int64_t block = 0, at = row * kBlock; block < cache.blocks; block++, at += kTileBlock)
        for (int i = 0; i < kBlock; i += kLanes)
          store(into.weighted + at + i,
                multiply_add(load(from.weighted + at + i), add, load(into.weighted + at + i) * keep));
    }
  }

  void merge_slots(const Task& task) const {
    begin_merging(task);
    int64_t slot = task.slot;
    for (int64_t segment = task.first_segment; segment < task.end_segment; segment++)
      for (int64_t tile = 0; tile < tiles_in(task); tile++)
        merge(partial(slots, slot++), partial(running, tile), rows_in(task, tile));
    write_output(task);
  }

  void write_output(const Task& task) const {
    for (int64_t row = 0; row < task.num_rows; row++) {
      const Partial result = partial(running, row / kTileRows);
      const float inverse = cache.value_scale() * Format::kUnit / result.total[row % kTileRows];
      alignas(64) float values[kMaxHeadSize];
      for (int64_t i = 0; i < op.head_size; i += kLanes)
        store(values + i, load(result.weighted + tile_offset(row % kTileRows, i)) * inverse);
      memcpy(row_of(op.out, token_of(task, row)) + head_of(task, row) * op.head_size, values,
             op.head_size * sizeof(float));
    }
  }

  int64_t token_of(const Task& task, int64_t row) const {
    return step.spans[task.span].first_row + uint32_t(task.first_row + row) / uint32_t(sharing);
  }
  int64_t head_of(const Task& task, int64_t row) const {
    return task.head * sharing + uint32_t(task.first_row + row) % uint32_t(sharing);
  }

  const AttentionOp& op;
  const Step& step;
  const Cache<Format> cache;
  const int64_t sharing, partial_floats;  // `sharing` query heads read one KV head
  Carver shared, own;
  TaskList* list;
  Task *tasks, *merges;
  float *slots, *running, *scores;
  Input *queries, *weights;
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
