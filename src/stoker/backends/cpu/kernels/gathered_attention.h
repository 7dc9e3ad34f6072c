// Attention over a list of keys that is each query's own: those of a choice, or entries and a window.
//
// The list is cut into segments, and those into chunks, at fixed places. A chunk's rows are gathered
// as float32, a piece that fits L1 at a time, for all the heads that share them: first a page of keys,
// laid out as `latent.h` reads them, and then two strips of values.
// Chunks merge in order into a segment's result, and segments into the query's, whichever threads
// have computed them. A key that is not in the list is never read, so it may hold anything.
#pragma once

#include <algorithm>

#include "cached_rows.h"
#include "latent.h"
#include "softmax.h"

namespace stoker {
namespace {

// The cached rows that one query sees of one KV head: first entries, then its layer's own.
class KeyList {
 public:
  KeyList(const GatheredAttentionOp& op, const Worker& worker, int64_t row, int64_t head)
      : own(op.cache, worker, token_of(worker, op.attention.out, row)),
        entries(op.entries.row_bytes ? op.entries : op.cache, worker, token_of(worker, op.attention.out, row)),
        head_offset(head * kPageTokens * op.cache.row_bytes) {
    const int64_t end = worker.position(token_of(worker, op.attention.out, row)) + 1, window = op.attention.window;
    const int64_t lists = op.choice_by_head ? op.attention.num_kv_heads : 1, width = op.choice.width / lists;
    const float* const chosen = op.choice.data ? row_of(op.choice, row) + head % lists * width : nullptr;
    const auto count_below = [&](int64_t limit) {
      return std::partition_point(chosen, chosen + width, [&](float x) { return 0 <= x && x < limit; }) - chosen;
    };
    if (op.entries.row_bytes) {
      const int64_t complete = end / op.entries.tokens_per_row;
      chosen_entries = chosen, num_entries = chosen ? count_below(complete) : complete;
    } else if (chosen) {
      const int64_t count = count_below(ceil_div(end, op.choice_group));
      chosen_groups = chosen, group = op.choice_group;
      if (count) size = (count - 1) * group + lesser<int64_t>(group, end - int64_t(chosen[count - 1]) * group);
      return;
    }
    first_own = window ? greater<int64_t>(0, end - window) : 0, size = num_entries + end - first_own;
  }

  const char* operator[](uint32_t i) const {
    if (i < num_entries) return entries[chosen_entries ? uint32_t(chosen_entries[i]) : i];
    i -= num_entries;
    return own[chosen_groups ? uint32_t(chosen_groups[i / group]) * group + i % group : first_own + i] + head_offset;
  }

  int64_t size = 0;

 private:
  const SequenceRows own, entries;
  const int64_t head_offset;
  const float *chosen_entries = nullptr, *chosen_groups = nullptr;
  uint32_t num_entries = 0, first_own = 0, group = 1;
};

// Blocks lie a little apart, or a token's features would all fall into the same few cache sets.
struct GatheredPage : Float32 {
  static constexpr int kBlockBytes = Float32::kBlockBytes + 2 * kCacheLine, kBlockFloats = kBlockBytes / sizeof(float);
};

// A `Lookahead` for scattered rows. A sweep takes a line from each of a few of them.
struct RowLookahead {
  static constexpr int kStreams = 4;
  const char* const* rows;  // a whole number of sweeps
  int64_t count, bytes, sweeps_per_block;
  int64_t row = 0, offset = 0;

  [[gnu::always_inline]] void advance() {
    for (int64_t left = sweeps_per_block; left > 0 && row < count; left--) {
#pragma GCC unroll 8
      for (int i = 0; i < kStreams; i++) __builtin_prefetch(rows[row + i] + offset, 0, 2);
      if ((offset += kCacheLine) >= bytes) offset = 0, row += kStreams;
    }
  }
};

class GatheredAttention {
  static constexpr int64_t kChunkPages = 4, kChunkKeys = kChunkPages * kPageTokens, kSegmentKeys = 4 * kChunkKeys;
  static constexpr int64_t kBandHeads = 48;  // their queries and results stay in L2 beside a chunk
  static constexpr int64_t kChunkFloats = kChunkPages * kTileBlock;  // of a tile's scores
  static constexpr int64_t kMostParts = 512;

  // Some heads of one query, which share a KV head. They are spread evenly over its tiles.
  struct Band {
    int64_t row, kv_head, first_head, heads;

    int64_t tiles() const { return ceil_div(heads, kTileRows); }
    int64_t start(int64_t tile) const { return heads * tile / tiles(); }
    int64_t rows(int64_t tile) const { return start(tile + 1) - start(tile); }
  };

  // Beyond the end of the list, its last row is repeated.
  struct Chunk {
    const char* rows[kChunkKeys];
    int64_t count;

    Chunk(const KeyList& keys, int64_t first) : count(lesser(kChunkKeys, keys.size - first)) {
      for (int64_t i = 0; i < kChunkKeys; i++) rows[i] = keys[lesser(first + i, keys.size - 1)];
    }
    int64_t pages() const { return ceil_div(count, kPageTokens); }
  };

 public:
  GatheredAttention(const GatheredAttentionOp& whole, char* shared_base, char* own_base)
      : whole(whole), op(whole.attention), blocks(ceil_div(op.head_size, kBlock)),
        key_blocks(blocks + ceil_div(op.rotary_size, kBlock)), row_blocks(op.values.width ? 2 * blocks : key_blocks),
        sharing(op.num_heads / op.num_kv_heads), bands_per_head(ceil_div(sharing, kBandHeads)),
        band_heads(ceil_div(sharing, bands_per_head)), part_floats(Partial::floats(band_heads, blocks)),
        result_floats(Partial::floats(kTileRows, round_up(blocks, 2))), shared{shared_base}, own{own_base} {
    const int64_t tiles = ceil_div(band_heads, kTileRows);
    parts = shared.take<float>(kMostParts * part_floats);
    queries = own.take<float>(tiles * key_blocks * kTileBlock);
    gathered = own.take<float>(greater(key_blocks, 2 * kChunkPages) * GatheredPage::kBlockFloats);
    scores = own.take<float>(tiles * kChunkFloats);
    weights = own.take<float>(tiles * kChunkFloats);
    latest = own.take<float>(tiles * result_floats);
    of_segment = own.take<float>(part_floats);
    running = own.take<float>(part_floats);
  }

  Scratch scratch_bytes() const { return {shared.used, own.used}; }

  // With too few bands for the threads, each segment of each is a task.
  void run(const Worker& worker) const {
    worker.for_each<true>(worker.step.num_tokens, [&](int64_t token) { write(worker, token); });
    const int64_t bands = worker.count(op.out) * op.num_kv_heads * bands_per_head, threads = worker.pool.size();
    int64_t segments = 0;
    for (int64_t i = 0; threads > 1 && bands < 4 * threads && bands % threads && i < bands; i += bands_per_head)
      segments = greater(segments, ceil_div(keys_of(worker, band_at(i)).size, kSegmentKeys));
    const bool in_parts = segments > 1 && bands * segments <= kMostParts;
    if (in_parts)
      worker.for_each(bands * segments, [&](int64_t i) {
        const Band band = band_at(i / segments);
        read_queries(worker, band);
        attend(band, keys_of(worker, band), i % segments, Partial(parts + i * part_floats, band.heads));
      });
    worker.for_each(bands, [&](int64_t i) {
      const Band band = band_at(i);
      const KeyList keys = keys_of(worker, band);
      const Partial sum = begin_merging(band);
      if (!in_parts) read_queries(worker, band);
      for (int64_t segment = 0; segment * kSegmentKeys < keys.size; segment++) {
        const Partial part(in_parts ? parts + (i * segments + segment) * part_floats : of_segment, band.heads);
        if (!in_parts) attend(band, keys, segment, part);
        sum.merge(part, 0, band.heads, blocks);
      }
      write_output(band, sum);
    });
  }

 private:
  float key_scale() const { return op.key_scale ? *op.key_scale : 1; }
  float value_scale() const { return !op.values.data ? key_scale() : op.value_scale ? *op.value_scale : 1; }
  KeyList keys_of(const Worker& worker, const Band& band) const { return {whole, worker, band.row, band.kv_head}; }

  Band band_at(int64_t index) const {
    const int64_t band = index % bands_per_head, kv_head = index / bands_per_head % op.num_kv_heads;
    const int64_t first = sharing * band / bands_per_head, end = sharing * (band + 1) / bands_per_head;
    return {index / bands_per_head / op.num_kv_heads, kv_head, kv_head * sharing + first, end - first};
  }

  void write(const Worker& worker, int64_t token) const {
    char* const row = SequenceRows(whole.cache, worker, token)[worker.position(token)];
    for (int64_t head = 0; head < op.num_kv_heads; head++) {
      char* to = row + head * kPageTokens * whole.cache.row_bytes;
      const auto append = [&](const Head& part, float scale) {
        to = narrow_row(whole.cache.element, part.values, part.padded, to, scale);
      };
      Head key(row_of(op.keys, token) + head * op.head_size, op.head_size, op.key_norm);
      if (op.values.data) {
        key.turn(op, token), append(key, key_scale());
        append(Head(row_of(op.values, token) + head * op.head_size, op.head_size, op.value_norm), value_scale());
      } else {
        Head rotary(row_of(op.rotary_keys, token), op.rotary_size);
        rotary.turn(op, token), append(key, key_scale()), append(rotary, key_scale());
      }
    }
  }

  void read_queries(const Worker& worker, const Band& band) const {
    const int64_t token = token_of(worker, op.out, band.row);
    for (int64_t tile = 0; tile < band.tiles(); tile++)
      for (int64_t i = band.start(tile); i < band.start(tile + 1); i++) {
        float* to = queries + tile * key_blocks * kTileBlock + (i - band.start(tile)) * kBlock;
        const auto append = [&](const Head& part) {
          for (int64_t at = 0; at < part.padded; at += kBlock, to += kTileBlock)
            memcpy(to, part.values + at, kBlock * sizeof(float));
        };
        const int64_t head = band.first_head + i;
        Head plain(row_of(op.queries, band.row) + head * op.head_size, op.head_size, op.query_norm);
        Head rotary(row_of(op.rotary_queries, band.row) + head * op.rotary_size, op.rotary_size);
        (op.values.data ? plain : rotary).turn(op, token);
        append(plain), append(rotary);
      }
  }

  // The next chunk is fetched evenly while the present one is multiplied.
  void attend(const Band& band, const KeyList& keys, int64_t segment, const Partial& sum) const {
    const int64_t bytes = whole.cache.row_bytes, steps = kChunkKeys + band.tiles() * kChunkPages * blocks;
    const int64_t sweeps = ceil_div(kChunkKeys * bytes, steps * RowLookahead::kStreams * kCacheLine);
    const int64_t begin = segment * kSegmentKeys, end = lesser(keys.size, begin + kSegmentKeys);
    sum.clear(blocks);
    if (begin >= end) return;
    Chunk next(keys, begin);
    for (int64_t first = begin; first < end; first += kChunkKeys) {
      const Chunk chunk = next;
      next = Chunk(keys, first + kChunkKeys);
      RowLookahead ahead{next.rows, kChunkKeys, bytes, sweeps};
      score(band, chunk, ahead);
      for (int64_t tile = 0; tile < band.tiles(); tile++) weigh(tile, band.rows(tile), chunk);
      add_values(band, chunk, ahead);
      for (int64_t tile = 0; tile < band.tiles(); tile++)
        sum.merge(result_of(tile), band.start(tile), band.rows(tile), blocks);
    }
  }

  Partial result_of(int64_t tile) const { return Partial(latest + tile * result_floats, kTileRows); }

  // Some blocks of a page's rows.
  template <class Ahead>
  void gather(const char* const* rows, int64_t first_block, int64_t count, float* to, Ahead& ahead) const {
    with_cache_format(whole.cache.element, [&]<class Format>(Format) {
      const int64_t offset = first_block * kBlock * sizeof(typename Format::Value);
      for (int64_t i = 0; i < kPageTokens; i++, ahead.advance())
        widen_row<Format>(rows[i] + offset, count, to + i * kBlock, GatheredPage::kBlockFloats);
    });
  }

  void score(const Band& band, const Chunk& chunk, RowLookahead& ahead) const {
    const char* const keys = reinterpret_cast<char*>(gathered);
    for (int64_t page = 0; page < chunk.pages(); page++) {
      gather(chunk.rows + page * kPageTokens, 0, key_blocks, gathered, ahead);
      for (int64_t tile = 0; tile < band.tiles(); tile++)
        score_latents<GatheredPage>(band.rows(tile), queries + tile * key_blocks * kTileBlock, keys, keys, key_blocks,
                                    scores + tile * kChunkFloats + page * kTileBlock);
    }
  }

  void weigh(int64_t tile, int64_t rows, const Chunk& chunk) const {
    float* const own_scores = scores + tile * kChunkFloats;
    for (int64_t i = chunk.count; i % kPageTokens; i++)
      for (int64_t row = 0; row < rows; row++) own_scores[tile_offset(row, i)] = -INFINITY;
    softmax<Float32>(own_scores, float(op.scale) * key_scale() * kLog2E, 0, rows, chunk.pages(),
                     weights + tile * kChunkFloats, result_of(tile));
  }

  void add_values(const Band& band, const Chunk& chunk, RowLookahead& ahead) const {
    Lookahead nothing;
    for (int64_t block = 0; block < blocks; block += 2) {
      const int64_t count = lesser<int64_t>(2, blocks - block), first = row_blocks - key_blocks + block;
      float* to = gathered;
      for (int64_t page = 0; page < chunk.pages(); page++, to += 2 * GatheredPage::kBlockFloats)
        gather(chunk.rows + page * kPageTokens, first, count, to, nothing);
      const Strips strips{reinterpret_cast<char*>(gathered), (count - 1) * GatheredPage::kBlockBytes,
                          2 * GatheredPage::kBlockBytes, nullptr, chunk.pages()};
      for (int64_t tile = 0; tile < band.tiles(); tile++)
        multiply_tile<Float32>(band.rows(tile), weights + tile * kChunkFloats, strips, false,
                               result_of(tile).weighted + block * kTileBlock, ahead);
    }
  }

  Partial begin_merging(const Band& band) const {
    const Partial sum(running, band.heads);
    sum.clear(blocks);
    for (int64_t i = 0; op.sinks && i < band.heads; i++) sum.add_sink(i, op.sinks[band.first_head + i]);
    return sum;
  }

  void write_output(const Band& band, const Partial& sum) const {
    for (int64_t i = 0; i < band.heads; i++)
      sum.write_row(i, value_scale(), op.head_size, row_of(op.out, band.row) + (band.first_head + i) * op.head_size);
  }

  const GatheredAttentionOp& whole;
  const AttentionOp& op;
  const int64_t blocks, key_blocks, row_blocks;  // of a value; of a key, with its rotary part; of both
  const int64_t sharing, bands_per_head, band_heads, part_floats, result_floats;
  Carver shared, own;
  float *parts, *queries, *gathered, *scores, *weights, *latest, *of_segment, *running;
};

inline Scratch scratch_bytes(const GatheredAttentionOp& op, const Step&) {
  return GatheredAttention(op, nullptr, nullptr).scratch_bytes();
}

inline void run(const GatheredAttentionOp& op, const Worker& worker) {
  GatheredAttention(op, worker.shared, worker.own).run(worker);
}

}  // namespace
}  // namespace stoker
