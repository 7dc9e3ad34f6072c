// What Python hands to the library. The build writes `abi.py` from this file, and has the compiler
// check that both lay out every field alike. So it holds only plain structs, enums and constants.
#pragma once

#include <stdint.h>

namespace stoker {

// `nibble` is a code of 4 to 6 bits, and `e8m0` is 2^(byte - 127).
enum class Element : int64_t { bfloat16, float16, float32, e4m3, e5m2, int8, nibble, e8m0, fixed16 };

// Activations, in float32. Rows are padded, so kernels may read and write whole vectors up to a
// multiple of 32 values. What they read past `width` is arbitrary.
struct Rows {
  float* data;
  int64_t width;
  int64_t stride;
  int64_t per_output;  // rows for each output of the step, not for each token
  int64_t repeat;      // how many for each: 1, or one for each of its experts
};

// One value for each column and each `span` of inputs, in a panel's header.
struct Plane {
  Element element;
  int64_t span;   // 0 if the matrix has no such plane
  int64_t start;  // within a panel
};

// A quantised weight is (value of its code - zero) * scale - offset, as `checkpoint/quantized.py` says.
struct Quantization {
  int64_t bits;  // of a code; 0 if the matrix is not quantised
  Plane scales, zeros, offsets, super_scales, super_offsets;
  const float* table;  // the values of codes below 8 bits
  double unit;         // integer kernels take them as multiples of this
};

// Packed weights: [expert][panel], as `panel.h` describes.
struct Matrix {
  char* data;
  Element element;
  int64_t num_panels;  // of one expert
  int64_t depth;
  int64_t panel_bytes, header_bytes, block_bytes;
  Quantization quantization;
  const int32_t* order;  // null, or [expert][depth]: which input each step of depth multiplies
  int64_t* saved;        // null, or for each panel, and for the end, how far compression has moved it forward
};

enum class NormKind : int64_t { none, rms, centered };

struct Norm {
  NormKind kind;
  const float *weight, *bias;  // null, or padded like a row
  double eps;
};

enum class Function : int64_t { none, silu, gelu, gelu_tanh, relu, relu2, sigmoid, tanh, clamped, clamped_silu };

struct Activation {
  Function function;
  double alpha, limit;
};

// Slot `token * k + j` is a token's j-th choice of expert.
struct Routing {
  int64_t num_experts, k;  // 0 and 1 where there are no experts
  int32_t* experts;        // for each slot
  float* weights;          // for each slot
  int32_t* slots;          // sorted by expert
  int32_t* starts;         // where each expert's begin among those, and then their end
  int64_t first_held, num_held;  // the experts that this rank's matrices have
};

// A two-dimensional array of a checkpoint. Strides are in bytes.
struct Source {
  const char* data;
  Element element;
  int64_t row_stride, column_stride;
};

// Writes the rows of an [out, in] tensor into strips `first_strip + i * strip_step`. Floats that
// go into a quantised matrix are quantised on the way.
struct PackOp {
  Source values, high, scales, zeros, offsets, super_scales, super_offsets;
  int64_t num_rows;
  Matrix matrix;
  int64_t first_strip;
  int64_t strip_step;
  int64_t search_scales;
};

// Compresses the next panels of a bfloat16 matrix that has room for headers, as `compression.h` describes.
struct CompressOp {
  Matrix matrix;
  int64_t first_panel, num_panels;  // counted through all the experts
  const PackOp* parts;              // what to make them of; with none, they have been packed in place
  int64_t num_parts, num_threads;
};

enum class IntDefault : int64_t { zero, token, position, shifted };

// An integer for each token.
struct IntInput {
  int64_t input;         // which of `Step::inputs`, or -1 for none
  IntDefault otherwise;  // for a token that the step gives no value
};

struct EmbedOp {
  Matrix table;
  IntInput ids;
  int64_t first_id, num_ids;  // those in the table; any other gives zeros
  Rows out;
  int64_t per_adapter;  // the table has an expert for each, and a token with none gives zeros
};

struct InputOp {
  int64_t input;   // which of `Step::inputs`
  Rows otherwise;  // `data` may be null
  Rows out;
};

struct AdapterSlotOp {
  Rows out;
};

// Each token's cosines, then its sines.
struct RopeTableOp {
  IntInput positions;
  const float* frequencies;
  double magnitude;
  Rows out;
};

struct SelectOp {
  Rows x;
  Rows out;
};

enum class PoolKind : int64_t { mean, first, max, joined };

struct PoolOp {
  Rows x;
  PoolKind kind;
  Rows out;
};

// out = clamp(cap(activation(norm(x), up) * factor * factors + bias)) + addend.
// Any part may be null or 0.
struct MapOp {
  Rows x;
  Norm norm;
  Activation activation;
  Rows up;
  double factor;
  const float *factors, *bias;
  double cap;
  const float *low, *high;
  Rows addend;
  Rows out;
};

// Normalises each run of `group_size` columns.
struct GroupNormOp {
  Rows x;
  int64_t group_size;
  Norm norm;
  int64_t weight_stride;  // from one group's to the next
  Rows out;
};

// Each factor is for a run of columns.
struct MultiplyOp {
  Rows x, factors, out;
};

struct ConcatOp {
  Rows left, right, out;
};

// From a row for each token to one for each of its heads, which `routing` sends to that expert.
struct SplitHeadsOp {
  Rows x, out;
  Routing routing;  // has only `slots` and `starts`
};

struct JoinHeadsOp {
  Rows x, out;
};

constexpr int64_t kMaxStreams = 8;

struct ReadStreamsOp {
  Rows streams, gates;
  const float *scale, *bias;  // may be null
  double eps;
  Rows out;
};

struct WriteStreamsOp {
  Rows streams, branch, gates;
  const float *scales, *bias;  // may be null
  int64_t rounds;
  double eps;
  Rows out;
};

enum class Scoring : int64_t { softmax, sigmoid, sqrtsoftplus };

struct RouteOp {
  Rows logits;
  Scoring scoring;
  int64_t renormalise;
  double scale, eps;
  const float *expert_scales, *choice_bias;  // may be null
  int64_t num_groups, top_groups;
  const float* table;  // null, or [token id / 16][k][16]: the experts of each
  Routing routing;
};

// Follows a `RouteOp`, for each of its matrices, where experts stay on disk.
struct ReadAheadOp {
  Routing routing;
  Matrix matrix;
};

struct ChosenOp {
  Routing routing;
  Rows out;
};

struct CombineOp {
  Rows x;
  Routing routing;
  Rows out;
};

// Sends each choice of an expert on to its copy for the token's adapter: `expert * adapters +
// adapter`, or else the last of `routing`, which no matrix has.
struct AdapterRouteOp {
  Rows slots;      // one-hot
  Routing chosen;  // with no `experts`, each token has chosen all in order
  Routing routing;
};

struct AdapterScaleOp {
  Rows x, slots;
  const float *gains, *shifts;  // `shifts` may be null
  int64_t stride;               // from one adapter's to the next
  Rows out;
};

// These strips of `up` multiply what `down` gives from strip `first_low` on.
struct AdapterTerm {
  int64_t first_strip, end_strip, strip_step, first_low;
};

// Slot `n` has expert `n - 1`, and slot 0 none. A panel of these matrices is a single strip, and
// those of `up` are numbered as the linear layer's.
struct AdapterSlots {
  Matrix down, up;
  const AdapterTerm* terms;
  int64_t num_terms;  // 0 for no adapters, as wherever there are experts
  Routing routing;
};

// out = activation(norm(x) * matrix + bias + adapter) + residual. If `gated`, a panel's first strip
// is the gate and its second the values, so it yields 16 columns instead of 32.
struct LinearOp {
  Rows x;
  Norm norm;
  Matrix matrix;
  int64_t exact;  // multiply quantised weights in float32
  Routing routing;
  const float* bias;  // null, or one value for each packed column
  Activation activation;
  int64_t gated;
  Rows residual;  // `data` may be null
  Rows out;
  AdapterSlots adapters;
};

// 1 + beta * ln(1 + (position + offset) / period), by integer division.
struct PositionScale {
  double beta;  // 0 for none
  int64_t period, offset;
};

// In a page, a layer has for each KV head its K blocks (depth: features, columns: tokens) and
// then its V blocks (depth: tokens, columns: features). `queries` and `out` may be `per_output`.
// A latent layer has only V blocks: those of its key, and then those of the key's rotary part.
struct AttentionOp {
  Rows queries, keys, values, rope, out;  // no keys or values where another layer wrote them
  Norm query_norm, key_norm, value_norm;
  int64_t num_heads, num_kv_heads, head_size;
  double scale;
  int64_t window;      // 0 for none
  const float* sinks;  // null, or a logit for each head
  int64_t group;       // which of a span's page tables
  char* cache;         // this layer's part of page 0
  int64_t page_stride;
  Element cache_element;
  const float *key_scale, *value_scale;  // null, or what the cache's contents are divided by
  int64_t bidirectional, rope_parts, chunked;
  double cap;  // 0 for none
  PositionScale position_scale;
  int64_t rotary_size;  // 0 unless it is latent
  Rows rotary_queries, rotary_keys;
  int64_t two_way_window;
  const float* distance_bias;  // null, or [head][num_distances]
  int64_t num_distances;
  int64_t has_key_ranges;  // if so, the next two say which keys each token sees
  IntInput first_key, last_key;
};

// One layer's cache of whole rows. A row is for so many tokens, and lies in the page of their last.
struct RowCache {
  char* data;     // in page 0
  int64_t group;  // which of a span's page tables
  int64_t page_stride, row_bytes, tokens_per_row;
  Element element;
};

// In a page, each KV head has 16 rows of `[key | value]`, or of `[key | rotary key]` if it is latent.
struct GatheredAttentionOp {
  AttentionOp attention;
  RowCache cache, entries;  // the second may be all zeros, like the next
  Rows choice;
  int64_t choice_group, choice_by_head;
};

// The next four are the ops of `graph/ops/indexing.py`, where a `PoolGroupsOp` is a `Compress`.
struct RotateOp {
  Rows x, rope;
  int64_t head_size, start, adjacent, backwards;
  Rows out;
};

struct PoolGroupsOp {
  Rows x, gates, carried;
  const float* bias;
  int64_t group, overlaps;
  RowCache cache;
  Rows out;
};

struct EntriesOp {
  Rows x;
  RowCache cache;
};

struct IndexerOp {
  Rows queries, weights;
  RowCache keys;
  int64_t num_heads, count, group;
  int64_t by_largest, local;  // of a `MaxIndexer`
  Rows out;
};

// One recurrent layer's part of every slot, in float32. It is aligned to a cache line.
struct States {
  char* data;  // in slot 0
  int64_t slot_bytes;
};

// A state is the last `num_taps - 1` rows of `x`, each padded to a multiple of 16.
struct ConvolutionOp {
  Rows x;
  const float* taps;  // [width / 16][num_taps][16], the oldest row's first
  int64_t num_taps;
  const float* bias;  // may be null
  Activation activation;
  States states;
  Rows out;
};

// What the two ops of `scan.h` share. Consecutive heads of `values` share a head of the other two.
struct Scan {
  Rows queries, keys, values;
  int64_t num_heads, key_size;
  Rows dt;  // like `dt_bias`, a column for each head or, in the delta rule, for each of its keys
  const float *a_log, *dt_bias;
  States states;
  Rows out;
};

struct DeltaRuleOp {
  Scan scan;
  Rows beta;
  double log_decay_bound;  // 0 for none
};

// Mamba-2's C, B and x are the queries, keys and values.
struct SelectiveScanOp {
  Scan scan;
  const float* d;
  double least_step, most_step;
};

// Each rank of a host has a mailbox in shared memory, which starts as zeros. See `exchange.h`.
constexpr int64_t kSlotFloats = 1 << 19, kPipeSlots = 16;
constexpr int64_t kMailboxBytes = 4096 + (2 + kPipeSlots) * kSlotFloats * 4;

enum class ExchangeKind : int64_t { sum, gather, send, receive };

struct ExchangeOp {
  ExchangeKind kind;
  Rows x, out;
  char* mailboxes;  // of this stage's ranks, which follow those of the stage before
  int64_t rank, num_ranks;
  const int32_t* widths;  // of the rows that each rank writes, at most `kSlotFloats`
};

struct Sampled {
  int64_t token_id;  // -1 if no token is possible
  int64_t rank;
  double logprob;
};

// Ends a step. Output `i` has its best tokens at `top_*[i * top_stride]`.
struct SampleOp {
  Rows logits;
  int64_t report_processed, report_logits;
  Sampled* sampled;
  int32_t* top_token_ids;
  float* top_logprobs;
};

// The two probes behind `stoker bench`. Each leaves a result, so that its work cannot be elided.
struct ReadProbeOp {
  const char* data;
  int64_t bytes;  // a multiple of 1 MiB
  float* results;  // one for each thread
};

struct MultiplyProbeOp {
  Matrix matrix;  // of the form whose product is probed; no weight is read
  int64_t exact;
  int64_t rounds;
  float* results;
  int64_t* flops_per_thread;
};

// The arguments of `read_probe` are a `ReadProbeOp`, and so on.
enum class Kind : int64_t {
  pack, compress, embed, input, adapter_slot, rope_table, select, pool, map, group_norm, multiply,
  concat, split_heads, join_heads, route, chosen, combine, linear, attention, convolution, delta_rule,
  selective_scan, exchange, sample, read_probe, multiply_probe, read_ahead, read_streams, write_streams,
  gathered_attention, rotate, pool_groups, entries, indexer, adapter_route, adapter_scale
};

struct Op {
  Kind kind;
  const void* arguments;
};

struct TokenIds {
  const int32_t* data;
  int64_t size;
};

struct Watermark {
  uint64_t key;
  int64_t context_width;  // 0 for no watermark
  int64_t history, searches_prompt;
};

struct Sampling {
  double temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
  int64_t top_k;
  uint64_t seed;
  int64_t logprobs, prompt_logprobs;  // -1 for none
  TokenIds allowed;                   // size -1 for all
  TokenIds biased;
  const float* biases;
  const int32_t* named;  // null, or the `logprobs` tokens that a sample reports in place of the best
  TokenIds candidates;   // [position - candidates_start][candidates_width], scored after the best
  int64_t candidates_start, candidates_width;
  Watermark watermark;
  int64_t penalises_prompt;
};

struct Span {
  TokenIds tokens;
  int64_t num_prompt_tokens;
  int64_t start, end;
  int64_t first_row;
  const Sampling* sampling;
  TokenIds banned;
  const uint32_t* masks;  // null, or for each sample a bit for each token that it may be
  int64_t num_drafts;     // the last of `tokens`, which are sampled again and not scored
  int64_t first_output, adapter_slot;
  int64_t state_slot;  // holds the recurrent state before `start`; -1 for zeros
  int64_t lead;        // added to a position where it keys the sampler's noise
  int64_t rope_shift;  // and where it is `IntDefault::shifted`
};

struct Step {
  int64_t num_spans, num_tokens, num_outputs;
  const Span* spans;
  const int32_t* const* page_tables;  // [span][group]
  int64_t num_groups;
  const int32_t* row_spans;    // for each token, its span
  const int32_t* output_rows;  // for each output, its token
  int64_t top_stride;
  const int32_t* last_visible;  // null, or for each token the last position that it attends to
  // The graph's named inputs. Null, or [input][token]: null, or the token's float32 row or int32.
  const void* const* inputs;
  // Null, or for each token the slot that takes the state after it, or -1. A span's last has one.
  const int32_t* state_writes;
};

// Bytes of working memory: one part that all threads share, and one for each thread.
struct Scratch {
  int64_t shared, each;
};

struct Program {
  const Op* ops;
  int64_t num_ops;
  char* scratch;  // aligned to 64 bytes, as both sizes are
  Scratch scratch_bytes;
};

}  // namespace stoker
