// What Python hands to the library. `abi.py` mirrors every struct here, field for field.
// All fields are eight bytes wide, so that neither side has padding to get wrong.
#pragma once

#include <stdint.h>

namespace stoker {

enum class Element : int64_t { bfloat16, float16, float32 };

// Activations: float32, one row a token. Rows are padded to a multiple of 32 values, so kernels
// may read and write whole vectors past `width`. What they read there is arbitrary.
struct Rows {
  float* data;
  int64_t width;
  int64_t stride;
  int64_t per_output;  // a row for each output of the step, not for each token
};

// Packed weights: [panel][depth / 16][2 strips][block], as `formats.h` describes.
struct Matrix {
  char* data;
  Element element;
  int64_t num_panels;
  int64_t depth;
};

struct Norm {
  const float* weight;  // null for no norm; padded like a row
  double eps;
};

// Writes rows of a checkpoint's [out, in] tensor into strips `first_strip + i * strip_step`.
struct PackOp {
  const char* source;
  Element source_element;
  int64_t num_rows;
  Matrix matrix;
  int64_t first_strip;
  int64_t strip_step;
};

struct EmbedOp {
  Matrix table;
  Rows out;
};

// Each token's cosines, then its sines.
struct RotationOp {
  const float* frequencies;
  double magnitude;
  Rows out;
};

struct SelectOp {
  Rows in;
  Rows out;
};

enum class Gate : int64_t { none, silu };

// out = gate(norm(in) * matrix + bias) + residual. With a gate, a panel's first strip is the gate
// and its second the values, so it yields 16 columns instead of 32.
struct LinearOp {
  Rows in;
  Norm norm;
  Matrix matrix;
  const float* bias;  // null, or one value for each packed column
  Gate gate;
  Rows residual;  // `data` may be null
  Rows out;
};

// In a page, a layer has for each KV head its K blocks (depth: features, columns: tokens) and
// then its V blocks (depth: tokens, columns: features).
struct AttentionOp {
  Rows queries, keys, values, rotation, out;
  Norm query_norm, key_norm;
  int64_t num_heads, num_kv_heads, head_size;
  double scale;
  int64_t window;  // 0 for none
  int64_t group;   // which of a span's page tables
  char* cache;     // this layer's part of page 0
  int64_t page_stride;
  Element cache_element;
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
  Element element;
  int64_t rounds;
  float* results;
  int64_t* flops_per_thread;
};

enum class Kind : int64_t {
  pack, embed, rotation, select, linear, attention, sample, read_probe, multiply_probe
};

struct Op {
  Kind kind;
  const void* arguments;
};

struct TokenIds {
  const int32_t* data;
  int64_t size;
};

struct Sampling {
  double temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
  int64_t top_k;
  uint64_t seed;
  int64_t logprobs, prompt_logprobs;  // -1 for none
  TokenIds allowed;                   // size -1 for all
  TokenIds biased;
  const float* biases;
};

struct Span {
  TokenIds tokens;
  int64_t num_prompt_tokens;
  int64_t start, end;
  int64_t first_row;
  const Sampling* sampling;
  TokenIds banned;
};

struct Step {
  int64_t num_spans, num_tokens, num_outputs;
  const Span* spans;
  const int32_t* const* page_tables;  // [span][group]
  int64_t num_groups;
  const int32_t* row_spans;    // for each token, its span
  const int32_t* output_rows;  // for each output, its token
  int64_t top_stride;
};

// Bytes of working memory: one piece that all threads share, and one for each thread.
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
