// Divides one layer's attention into tasks.
//
// The step's queries are put in an order in which spans that share a prefix are neighbours. The
// query heads that share a KV head are rows of one matrix, query after query, and a task is some
// of its rows over some segments of the context. How rows fall into tasks changes no sum's order.
#pragma once

#include <algorithm>

#include "cache.h"
#include "softmax.h"

namespace stoker {
namespace {

constexpr int64_t kSegmentPages = 16, kSegmentTokens = kSegmentPages * kPageTokens;
constexpr int32_t kTaskRows = 48;  // their tiles take turns on a segment while it is cached

struct Range {
  int32_t begin, end;

  int32_t size() const { return end - begin; }
  bool empty() const { return begin >= end; }
  Range pages() const { return {begin / kPageTokens, int32_t(ceil_div(end, kPageTokens))}; }
  Range within(int32_t segment) const {
    return {greater<int32_t>(begin, segment * kSegmentTokens), lesser<int32_t>(end, (segment + 1) * kSegmentTokens)};
  }
};

// A token that attends.
struct Query {
  const int32_t* table;  // its sequence's pages
  Range keys;            // those that it sees
  int32_t token, row;    // the second is of the op's queries and result
  int32_t position;

  // Whether one reading of the segment serves both.
  bool shares(const Query& other, int32_t segment) const {
    const int64_t first = segment * kSegmentPages;
    return table == other.table || (lesser(keys.end, other.keys.end) >= (segment + 1) * kSegmentTokens &&
                                    !memcmp(table + first, other.table + first, kSegmentPages * sizeof *table));
  }
};

struct Task {
  Range rows, segments;
  int32_t head;
  int32_t parts;  // where its partial results go among those that are merged later, or -1
};

class AttentionTasks {
  static constexpr int64_t kMostParts = 4096;
  static constexpr int32_t kSplitRows = 16;  // a longer span makes enough tasks, unless it is latent

  struct Band {
    Task task;
    int64_t cost;
    bool joined;  // from several spans
  };
  struct Source {
    int32_t span, first_row, count;  // of its queries
  };

 public:
  struct Counts {
    int64_t tasks, merges;
  };

  AttentionTasks(const AttentionOp& op, const Step& step, Carver& shared)
      : sharing(op.num_heads / op.num_kv_heads), op(op), step(step), blocks(ceil_div(op.head_size, kBlock)),
        part_floats(kMostParts / 2 *
                    Partial::floats(op.rotary_size ? lesser<int64_t>(sharing, kTaskRows) : kTileRows, blocks)) {
    const int64_t most_bands = step.num_spans + step.num_tokens * sharing / kTaskRows;
    counts = shared.take<Counts>(1);
    sources = shared.take<Source>(step.num_spans);
    queries = shared.take<Query>(step.num_tokens);
    bands = shared.take<Band>(most_bands);
    tasks = shared.take<Task>(most_bands * op.num_kv_heads + kMostParts);
    merges = shared.take<Task>(kMostParts / 2);
    parts = shared.take<float>(part_floats);
  }

  // A few rows with a long context would keep one thread busy while the rest wait. Such a task
  // becomes one for each segment, and a merge.
  void list(int threads) const {
    const Band* const end = list_bands(threads);
    int64_t total_cost = 0, num_parts = 0, used = 0;
    for (const Band* band = bands; band < end; band++) total_cost += band->cost * op.num_kv_heads;
    Counts listed{};
    // Head by head, so that what neighbours share is still cached for the next of them.
    for (int32_t head = 0; head < op.num_kv_heads; head++)
      for (const Band* band = bands; band < end; band++) {
        Task task = band->task;
        task.head = head;
        const int64_t count = task.segments.size(), floats = floats_of(task);
        const bool is_long = threads > 1 && count > 1 && band->cost * 8 * threads >= total_cost;
        const bool is_rare = task.rows.size() <= kSplitRows || band->joined || op.rotary_size;
        if (!is_long || !is_rare || num_parts + count > kMostParts || used + count * floats > part_floats) {
          tasks[listed.tasks++] = task;
          continue;
        }
        task.parts = used, num_parts += count;
        merges[listed.merges++] = task;
        for (int32_t segment = task.segments.begin; segment < task.segments.end; segment++, used += floats)
          tasks[listed.tasks++] = {task.rows, {segment, segment + 1}, head, int32_t(used)};
      }
    *counts = listed;
  }

  const Query& query(int32_t row) const { return queries[uint32_t(row) / sharing]; }
  int64_t head_of(const Task& task, int32_t row) const { return task.head * sharing + uint32_t(row) % sharing; }

  // The partial result of a task's `index`-th segment.
  Partial part(const Task& task, int64_t index) const {
    return Partial(parts + task.parts + index * floats_of(task), task.rows.size());
  }

  // From the first key that any of these rows sees to the last.
  Range visible(Range rows) const {
    Range keys = query(rows.begin).keys;
    for (const Query *each = &query(rows.begin), *last = &query(rows.end - 1); each++ < last;)
      keys = {lesser(keys.begin, each->keys.begin), greater(keys.end, each->keys.end)};
    return keys;
  }

  // The first of these rows, and the following ones that have the same pages in this segment.
  Range sharers(Range rows, int32_t segment) const {
    const Query *each = &query(rows.begin), *last = &query(rows.end - 1);
    while (each < last && each->shares(each[1], segment)) each++;
    return {rows.begin, lesser<int32_t>(rows.end, (each + 1 - queries) * sharing)};
  }

  const uint32_t sharing;  // so many query heads read one KV head
  Counts* counts;
  Task *tasks, *merges;

 private:
  int64_t floats_of(const Task& task) const { return Partial::floats(task.rows.size(), blocks); }
  const int32_t* table_of(int32_t span) const { return step.page_tables[span * step.num_groups + op.group]; }

  // Sorts the spans by their whole segments, as words are by their letters, and counts the queries.
  int64_t order_spans() const {
    int32_t row = 0;
    for (int32_t span = 0; span < step.num_spans; span++) {
      const Span& each = step.spans[span];
      const int32_t count = greater<int64_t>(0, each.end - (op.out.per_output ? each.first_output : each.start));
      sources[span] = {span, row, count};
      row += count;
    }
    std::sort(sources, sources + step.num_spans, [&](const Source& a, const Source& b) {
      const int64_t a_pages = step.spans[a.span].end / kSegmentTokens * kSegmentPages;
      const int64_t b_pages = step.spans[b.span].end / kSegmentTokens * kSegmentPages;
      const int32_t *a_table = table_of(a.span), *b_table = table_of(b.span);
      for (int64_t page = kSegmentPages - 1; page < lesser(a_pages, b_pages); page += kSegmentPages)
        if (a_table[page] != b_table[page]) return a_table[page] < b_table[page];
      return a_pages != b_pages ? a_pages < b_pages : a.span < b.span;
    });
    return row;
  }

  void list_queries(const Source& source, Query* to) const {
    const Span& span = step.spans[source.span];
    for (int32_t i = 0, position = span.end - source.count; i < source.count; i++, position++) {
      const int32_t token = span.first_row + position - span.start;
      int32_t last = op.bidirectional && step.last_visible ? step.last_visible[token] : position;
      if (op.two_way_window) last = lesser<int64_t>(last, position + op.window - 1);
      to[i] = {table_of(source.span), {first_visible(position), last + 1}, token, source.first_row + i, position};
      if (op.has_key_ranges)
        to[i].keys = {key_of(op.first_key, token, position), key_of(op.last_key, token, position) + 1};
    }
  }

  int32_t key_of(const IntInput& source, int32_t token, int32_t position) const {
    const void* given = step.inputs ? step.inputs[source.input * step.num_tokens + token] : nullptr;
    return given ? *static_cast<const int32_t*>(given) : position;
  }

  int32_t first_visible(int64_t position) const {
    if (!op.window) return 0;
    return op.chunked ? position / op.window * op.window : greater<int64_t>(0, position - op.window + 1);
  }

  // A band is a task for any head. Short spans with a segment in common join, unless that would
  // leave the threads too few tasks.
  const Band* list_bands(int threads) const {
    const int64_t all_rows = order_spans() * op.num_heads;
    const int64_t most_joined = std::clamp<int64_t>(all_rows / (2 * threads), kTileRows, kTaskRows);
    Band* end = bands;
    int32_t listed = 0;
    for (const Source* source = sources; source < sources + step.num_spans; source++) {
      Query* const first = queries + listed;
      list_queries(*source, first);
      const Range rows{int32_t(listed * sharing), int32_t((listed + source->count) * sharing)};
      listed += source->count;
      if (!rows.empty() && end > bands && rows.end - end[-1].task.rows.begin <= most_joined &&
          first->shares(first[-1], ceil_div(greater(first->keys.begin, first[-1].keys.begin), kSegmentTokens))) {
        end[-1].task.rows.end = rows.end, end[-1].joined = true;
        continue;
      }
      for (int32_t row = rows.begin; row < rows.end; row += kTaskRows)
        *end++ = {{{row, lesser(row + kTaskRows, rows.end)}, {}, 0, -1}, 0, false};
    }
    for (Band* band = bands; band < end; band++) {
      const Range keys = visible(band->task.rows);
      band->task.segments = {int32_t(keys.begin / kSegmentTokens), int32_t(ceil_div(keys.end, kSegmentTokens))};
      band->cost = int64_t(keys.size()) * ceil_div(band->task.rows.size(), kTileRows);
    }
    return end;
  }

  const AttentionOp& op;
  const Step& step;
  const int64_t blocks, part_floats;
  Source* sources;
  Query* queries;
  Band* bands;
  float* parts;
};

}  // namespace
}  // namespace stoker
