"""Written by the build from `kernels/abi.h`, which says what these mean."""

from ctypes import Structure, c_double, c_int64, c_uint64

ELEMENT = {'bfloat16': 0, 'float16': 1, 'float32': 2, 'e4m3': 3, 'e5m2': 4, 'int8': 5, 'nibble': 6, 'e8m0': 7, 'fixed16': 8}
class Rows(Structure):
    _fields_ = [('data', c_uint64), ('width', c_int64), ('stride', c_int64), ('per_output', c_int64), ('repeat', c_int64)]
class Plane(Structure):
    _fields_ = [('element', c_int64), ('span', c_int64), ('start', c_int64)]
class Quantization(Structure):
    _fields_ = [('bits', c_int64), ('scales', Plane), ('zeros', Plane), ('offsets', Plane), ('super_scales', Plane), ('super_offsets', Plane), ('table', c_uint64), ('unit', c_double)]
class Matrix(Structure):
    _fields_ = [('data', c_uint64), ('element', c_int64), ('num_panels', c_int64), ('depth', c_int64), ('panel_bytes', c_int64), ('header_bytes', c_int64), ('block_bytes', c_int64), ('quantization', Quantization), ('order', c_uint64), ('saved', c_uint64)]
NORM_KIND = {'none': 0, 'rms': 1, 'centered': 2}
class Norm(Structure):
    _fields_ = [('kind', c_int64), ('weight', c_uint64), ('bias', c_uint64), ('eps', c_double)]
FUNCTION = {'none': 0, 'silu': 1, 'gelu': 2, 'gelu_tanh': 3, 'relu': 4, 'relu2': 5, 'sigmoid': 6, 'tanh': 7, 'clamped': 8, 'clamped_silu': 9}
class Activation(Structure):
    _fields_ = [('function', c_int64), ('alpha', c_double), ('limit', c_double)]
class Routing(Structure):
    _fields_ = [('num_experts', c_int64), ('k', c_int64), ('experts', c_uint64), ('weights', c_uint64), ('slots', c_uint64), ('starts', c_uint64), ('first_held', c_int64), ('num_held', c_int64)]
class Source(Structure):
    _fields_ = [('data', c_uint64), ('element', c_int64), ('row_stride', c_int64), ('column_stride', c_int64)]
class PackOp(Structure):
    _fields_ = [('values', Source), ('high', Source), ('scales', Source), ('zeros', Source), ('offsets', Source), ('super_scales', Source), ('super_offsets', Source), ('num_rows', c_int64), ('matrix', Matrix), ('first_strip', c_int64), ('strip_step', c_int64), ('search_scales', c_int64)]
class CompressOp(Structure):
    _fields_ = [('matrix', Matrix), ('first_panel', c_int64), ('num_panels', c_int64), ('parts', c_uint64), ('num_parts', c_int64), ('num_threads', c_int64)]
INT_DEFAULT = {'zero': 0, 'token': 1, 'position': 2, 'shifted': 3}
class IntInput(Structure):
    _fields_ = [('input', c_int64), ('otherwise', c_int64)]
class EmbedOp(Structure):
    _fields_ = [('table', Matrix), ('ids', IntInput), ('first_id', c_int64), ('num_ids', c_int64), ('out', Rows), ('per_adapter', c_int64)]
class InputOp(Structure):
    _fields_ = [('input', c_int64), ('otherwise', Rows), ('out', Rows)]
class AdapterSlotOp(Structure):
    _fields_ = [('out', Rows)]
class RopeTableOp(Structure):
    _fields_ = [('positions', IntInput), ('frequencies', c_uint64), ('magnitude', c_double), ('out', Rows)]
class SelectOp(Structure):
    _fields_ = [('x', Rows), ('out', Rows)]
POOL_KIND = {'mean': 0, 'first': 1, 'max': 2, 'joined': 3}
class PoolOp(Structure):
    _fields_ = [('x', Rows), ('kind', c_int64), ('out', Rows)]
class MapOp(Structure):
    _fields_ = [('x', Rows), ('norm', Norm), ('activation', Activation), ('up', Rows), ('factor', c_double), ('factors', c_uint64), ('bias', c_uint64), ('cap', c_double), ('low', c_uint64), ('high', c_uint64), ('addend', Rows), ('out', Rows)]
class GroupNormOp(Structure):
    _fields_ = [('x', Rows), ('group_size', c_int64), ('norm', Norm), ('weight_stride', c_int64), ('out', Rows)]
class MultiplyOp(Structure):
    _fields_ = [('x', Rows), ('factors', Rows), ('out', Rows)]
class ConcatOp(Structure):
    _fields_ = [('left', Rows), ('right', Rows), ('out', Rows)]
class SplitHeadsOp(Structure):
    _fields_ = [('x', Rows), ('out', Rows), ('routing', Routing)]
class JoinHeadsOp(Structure):
    _fields_ = [('x', Rows), ('out', Rows)]
MAX_STREAMS = 8
class ReadStreamsOp(Structure):
    _fields_ = [('streams', Rows), ('gates', Rows), ('scale', c_uint64), ('bias', c_uint64), ('eps', c_double), ('out', Rows)]
class WriteStreamsOp(Structure):
    _fields_ = [('streams', Rows), ('branch', Rows), ('gates', Rows), ('scales', c_uint64), ('bias', c_uint64), ('rounds', c_int64), ('eps', c_double), ('out', Rows)]
SCORING = {'softmax': 0, 'sigmoid': 1, 'sqrtsoftplus': 2}
class RouteOp(Structure):
    _fields_ = [('logits', Rows), ('scoring', c_int64), ('renormalise', c_int64), ('scale', c_double), ('eps', c_double), ('expert_scales', c_uint64), ('choice_bias', c_uint64), ('num_groups', c_int64), ('top_groups', c_int64), ('table', c_uint64), ('routing', Routing)]
class ReadAheadOp(Structure):
    _fields_ = [('routing', Routing), ('matrix', Matrix)]
class ChosenOp(Structure):
    _fields_ = [('routing', Routing), ('out', Rows)]
class CombineOp(Structure):
    _fields_ = [('x', Rows), ('routing', Routing), ('out', Rows)]
class AdapterRouteOp(Structure):
    _fields_ = [('slots', Rows), ('chosen', Routing), ('routing', Routing)]
class AdapterScaleOp(Structure):
    _fields_ = [('x', Rows), ('slots', Rows), ('gains', c_uint64), ('shifts', c_uint64), ('stride', c_int64), ('out', Rows)]
class AdapterTerm(Structure):
    _fields_ = [('first_strip', c_int64), ('end_strip', c_int64), ('strip_step', c_int64), ('first_low', c_int64)]
class AdapterSlots(Structure):
    _fields_ = [('down', Matrix), ('up', Matrix), ('terms', c_uint64), ('num_terms', c_int64), ('routing', Routing)]
class LinearOp(Structure):
    _fields_ = [('x', Rows), ('norm', Norm), ('matrix', Matrix), ('exact', c_int64), ('routing', Routing), ('bias', c_uint64), ('activation', Activation), ('gated', c_int64), ('residual', Rows), ('out', Rows), ('adapters', AdapterSlots)]
class PositionScale(Structure):
    _fields_ = [('beta', c_double), ('period', c_int64), ('offset', c_int64)]
class AttentionOp(Structure):
    _fields_ = [('queries', Rows), ('keys', Rows), ('values', Rows), ('rope', Rows), ('out', Rows), ('query_norm', Norm), ('key_norm', Norm), ('value_norm', Norm), ('num_heads', c_int64), ('num_kv_heads', c_int64), ('head_size', c_int64), ('scale', c_double), ('window', c_int64), ('sinks', c_uint64), ('group', c_int64), ('cache', c_uint64), ('page_stride', c_int64), ('cache_element', c_int64), ('key_scale', c_uint64), ('value_scale', c_uint64), ('bidirectional', c_int64), ('rope_parts', c_int64), ('chunked', c_int64), ('cap', c_double), ('position_scale', PositionScale), ('rotary_size', c_int64), ('rotary_queries', Rows), ('rotary_keys', Rows), ('two_way_window', c_int64), ('distance_bias', c_uint64), ('num_distances', c_int64), ('has_key_ranges', c_int64), ('first_key', IntInput), ('last_key', IntInput)]
class RowCache(Structure):
    _fields_ = [('data', c_uint64), ('group', c_int64), ('page_stride', c_int64), ('row_bytes', c_int64), ('tokens_per_row', c_int64), ('element', c_int64)]
class GatheredAttentionOp(Structure):
    _fields_ = [('attention', AttentionOp), ('cache', RowCache), ('entries', RowCache), ('choice', Rows), ('choice_group', c_int64), ('choice_by_head', c_int64)]
class RotateOp(Structure):
    _fields_ = [('x', Rows), ('rope', Rows), ('head_size', c_int64), ('start', c_int64), ('adjacent', c_int64), ('backwards', c_int64), ('out', Rows)]
class PoolGroupsOp(Structure):
    _fields_ = [('x', Rows), ('gates', Rows), ('carried', Rows), ('bias', c_uint64), ('group', c_int64), ('overlaps', c_int64), ('cache', RowCache), ('out', Rows)]
class EntriesOp(Structure):
    _fields_ = [('x', Rows), ('cache', RowCache)]
class IndexerOp(Structure):
    _fields_ = [('queries', Rows), ('weights', Rows), ('keys', RowCache), ('num_heads', c_int64), ('count', c_int64), ('group', c_int64), ('by_largest', c_int64), ('local', c_int64), ('out', Rows)]
class States(Structure):
    _fields_ = [('data', c_uint64), ('slot_bytes', c_int64)]
class ConvolutionOp(Structure):
    _fields_ = [('x', Rows), ('taps', c_uint64), ('num_taps', c_int64), ('bias', c_uint64), ('activation', Activation), ('states', States), ('out', Rows)]
class Scan(Structure):
    _fields_ = [('queries', Rows), ('keys', Rows), ('values', Rows), ('num_heads', c_int64), ('key_size', c_int64), ('dt', Rows), ('a_log', c_uint64), ('dt_bias', c_uint64), ('states', States), ('out', Rows)]
class DeltaRuleOp(Structure):
    _fields_ = [('scan', Scan), ('beta', Rows), ('log_decay_bound', c_double)]
class SelectiveScanOp(Structure):
    _fields_ = [('scan', Scan), ('d', c_uint64), ('least_step', c_double), ('most_step', c_double)]
SLOT_FLOATS = 1 << 19
PIPE_SLOTS = 16
MAILBOX_BYTES = 4096 + (2 + PIPE_SLOTS) * SLOT_FLOATS * 4
EXCHANGE_KIND = {'sum': 0, 'gather': 1, 'send': 2, 'receive': 3}
class ExchangeOp(Structure):
    _fields_ = [('kind', c_int64), ('x', Rows), ('out', Rows), ('mailboxes', c_uint64), ('rank', c_int64), ('num_ranks', c_int64), ('widths', c_uint64)]
class Sampled(Structure):
    _fields_ = [('token_id', c_int64), ('rank', c_int64), ('logprob', c_double)]
class SampleOp(Structure):
    _fields_ = [('logits', Rows), ('report_processed', c_int64), ('report_logits', c_int64), ('sampled', c_uint64), ('top_token_ids', c_uint64), ('top_logprobs', c_uint64)]
class ReadProbeOp(Structure):
    _fields_ = [('data', c_uint64), ('bytes', c_int64), ('results', c_uint64)]
class MultiplyProbeOp(Structure):
    _fields_ = [('matrix', Matrix), ('exact', c_int64), ('rounds', c_int64), ('results', c_uint64), ('flops_per_thread', c_uint64)]
KIND = {'pack': 0, 'compress': 1, 'embed': 2, 'input': 3, 'adapter_slot': 4, 'rope_table': 5, 'select': 6, 'pool': 7, 'map': 8, 'group_norm': 9, 'multiply': 10, 'concat': 11, 'split_heads': 12, 'join_heads': 13, 'route': 14, 'chosen': 15, 'combine': 16, 'linear': 17, 'attention': 18, 'convolution': 19, 'delta_rule': 20, 'selective_scan': 21, 'exchange': 22, 'sample': 23, 'read_probe': 24, 'multiply_probe': 25, 'read_ahead': 26, 'read_streams': 27, 'write_streams': 28, 'gathered_attention': 29, 'rotate': 30, 'pool_groups': 31, 'entries': 32, 'indexer': 33, 'adapter_route': 34, 'adapter_scale': 35}
class Op(Structure):
    _fields_ = [('kind', c_int64), ('arguments', c_uint64)]
class TokenIds(Structure):
    _fields_ = [('data', c_uint64), ('size', c_int64)]
class Watermark(Structure):
    _fields_ = [('key', c_uint64), ('context_width', c_int64), ('history', c_int64), ('searches_prompt', c_int64)]
class Sampling(Structure):
    _fields_ = [('temperature', c_double), ('top_p', c_double), ('min_p', c_double), ('repetition_penalty', c_double), ('frequency_penalty', c_double), ('presence_penalty', c_double), ('top_k', c_int64), ('seed', c_uint64), ('logprobs', c_int64), ('prompt_logprobs', c_int64), ('allowed', TokenIds), ('biased', TokenIds), ('biases', c_uint64), ('named', c_uint64), ('candidates', TokenIds), ('candidates_start', c_int64), ('candidates_width', c_int64), ('watermark', Watermark), ('penalises_prompt', c_int64)]
class Span(Structure):
    _fields_ = [('tokens', TokenIds), ('num_prompt_tokens', c_int64), ('start', c_int64), ('end', c_int64), ('first_row', c_int64), ('sampling', c_uint64), ('banned', TokenIds), ('masks', c_uint64), ('num_drafts', c_int64), ('first_output', c_int64), ('adapter_slot', c_int64), ('state_slot', c_int64), ('lead', c_int64), ('rope_shift', c_int64)]
class Step(Structure):
    _fields_ = [('num_spans', c_int64), ('num_tokens', c_int64), ('num_outputs', c_int64), ('spans', c_uint64), ('page_tables', c_uint64), ('num_groups', c_int64), ('row_spans', c_uint64), ('output_rows', c_uint64), ('top_stride', c_int64), ('last_visible', c_uint64), ('inputs', c_uint64), ('state_writes', c_uint64)]
class Scratch(Structure):
    _fields_ = [('shared', c_int64), ('each', c_int64)]
class Program(Structure):
    _fields_ = [('ops', c_uint64), ('num_ops', c_int64), ('scratch', c_uint64), ('scratch_bytes', Scratch)]
KIND_OF = {PackOp: KIND['pack'], CompressOp: KIND['compress'], EmbedOp: KIND['embed'], InputOp: KIND['input'], AdapterSlotOp: KIND['adapter_slot'], RopeTableOp: KIND['rope_table'], SelectOp: KIND['select'], PoolOp: KIND['pool'], MapOp: KIND['map'], GroupNormOp: KIND['group_norm'], MultiplyOp: KIND['multiply'], ConcatOp: KIND['concat'], SplitHeadsOp: KIND['split_heads'], JoinHeadsOp: KIND['join_heads'], ReadStreamsOp: KIND['read_streams'], WriteStreamsOp: KIND['write_streams'], RouteOp: KIND['route'], ReadAheadOp: KIND['read_ahead'], ChosenOp: KIND['chosen'], CombineOp: KIND['combine'], AdapterRouteOp: KIND['adapter_route'], AdapterScaleOp: KIND['adapter_scale'], LinearOp: KIND['linear'], AttentionOp: KIND['attention'], GatheredAttentionOp: KIND['gathered_attention'], RotateOp: KIND['rotate'], PoolGroupsOp: KIND['pool_groups'], EntriesOp: KIND['entries'], IndexerOp: KIND['indexer'], ConvolutionOp: KIND['convolution'], DeltaRuleOp: KIND['delta_rule'], SelectiveScanOp: KIND['selective_scan'], ExchangeOp: KIND['exchange'], SampleOp: KIND['sample'], ReadProbeOp: KIND['read_probe'], MultiplyProbeOp: KIND['multiply_probe']}
