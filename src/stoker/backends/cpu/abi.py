"""The structs of `kernels/abi.h`, field for field. That file says what they mean."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_double as f64
from ctypes import c_int64 as i64
from ctypes import c_uint64 as u64
from typing import Any

pointer = u64


def _enum(*names: str | None) -> dict[str | None, int]:
    return {name: number for number, name in enumerate(names)}


ELEMENTS = _enum("bfloat16", "float16", "float32", "e4m3", "e5m2", "int8", "4bit", "e8m0")
ELEMENTS |= {"float8_e4m3fn": ELEMENTS["e4m3"], "float8_e5m2": ELEMENTS["e5m2"]}
NORMS = _enum(None, "rms", "centered")
FUNCTIONS = _enum(None, "silu", "gelu", "gelu_tanh", "relu", "tanh", "clamped")
POOLS = _enum("mean", "first", "max", "joined")


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Rows = _struct(data=pointer, width=i64, stride=i64, per_output=i64, repeat=i64)
Quantization = _struct(group_size=i64, scale_element=i64, zeros_offset=i64, table=pointer, unit=f64)
Matrix = _struct(
    data=pointer,
    element=i64,
    num_panels=i64,
    depth=i64,
    panel_bytes=i64,
    header_bytes=i64,
    block_bytes=i64,
    quantization=Quantization,
    order=pointer,
    saved=pointer,
)
Norm = _struct(kind=i64, weight=pointer, bias=pointer, eps=f64)
Activation = _struct(function=i64, alpha=f64, limit=f64)
Routing = _struct(
    num_experts=i64,
    k=i64,
    experts=pointer,
    weights=pointer,
    slots=pointer,
    starts=pointer,
    first_held=i64,
    num_held=i64,
)
Source = _struct(data=pointer, element=i64, row_stride=i64, column_stride=i64)
Sampled = _struct(token_id=i64, rank=i64, logprob=f64)

PackOp = _struct(
    values=Source,
    scales=Source,
    zeros=Source,
    num_rows=i64,
    matrix=Matrix,
    first_strip=i64,
    strip_step=i64,
    search_scales=i64,
)
CompressOp = _struct(matrix=Matrix, num_panels=i64)
EmbedOp = _struct(
    table=Matrix,
    by_position=i64,
    first_id=i64,
    num_ids=i64,
    unit=i64,
    base=i64,
    stand_in=i64,
    out=Rows,
)
GivenOp = _struct(otherwise=Rows, out=Rows)
AdapterSlotOp = _struct(out=Rows)
RotationOp = _struct(frequencies=pointer, magnitude=f64, out=Rows)
SelectOp = _struct(x=Rows, out=Rows)
PoolOp = _struct(x=Rows, kind=i64, out=Rows)
MapOp = _struct(
    x=Rows,
    norm=Norm,
    activation=Activation,
    up=Rows,
    factor=f64,
    factors=pointer,
    bias=pointer,
    cap=f64,
    low=pointer,
    high=pointer,
    addend=Rows,
    out=Rows,
)
RouteOp = _struct(logits=Rows, renormalise=i64, expert_scales=pointer, routing=Routing)
CombineOp = _struct(x=Rows, routing=Routing, out=Rows)
AdapterTerm = _struct(first_strip=i64, end_strip=i64, strip_step=i64, first_low=i64)
AdapterSlots = _struct(down=Matrix, up=Matrix, terms=pointer, num_terms=i64, routing=Routing)
LinearOp = _struct(
    x=Rows,
    norm=Norm,
    matrix=Matrix,
    exact=i64,
    routing=Routing,
    bias=pointer,
    activation=Activation,
    gated=i64,
    residual=Rows,
    out=Rows,
    adapters=AdapterSlots,
)
AttentionOp = _struct(
    queries=Rows,
    keys=Rows,
    values=Rows,
    rotation=Rows,
    out=Rows,
    query_norm=Norm,
    key_norm=Norm,
    value_norm=Norm,
    num_heads=i64,
    num_kv_heads=i64,
    head_size=i64,
    scale=f64,
    window=i64,
    sinks=pointer,
    group=i64,
    cache=pointer,
    page_stride=i64,
    cache_element=i64,
    key_scale=pointer,
    value_scale=pointer,
    bidirectional=i64,
    rotation_parts=i64,
)
SLOT_FLOATS, PIPE_SLOTS = 1 << 19, 16
MAILBOX_BYTES = 4096 + (2 + PIPE_SLOTS) * SLOT_FLOATS * 4
ExchangeOp = _struct(
    kind=i64, x=Rows, out=Rows, mailboxes=pointer, rank=i64, num_ranks=i64, widths=pointer
)
SampleOp = _struct(
    logits=Rows,
    report_processed=i64,
    report_logits=i64,
    sampled=pointer,
    top_token_ids=pointer,
    top_logprobs=pointer,
)
ReadProbeOp = _struct(data=pointer, bytes=i64, results=pointer)
MultiplyProbeOp = _struct(element=i64, rounds=i64, results=pointer, flops_per_thread=pointer)
KINDS = (
    PackOp,
    CompressOp,
    EmbedOp,
    GivenOp,
    AdapterSlotOp,
    RotationOp,
    SelectOp,
    PoolOp,
    MapOp,
    RouteOp,
    CombineOp,
    LinearOp,
    AttentionOp,
    ExchangeOp,
    SampleOp,
    ReadProbeOp,
    MultiplyProbeOp,
)
Op = _struct(kind=i64, arguments=pointer)

TokenIds = _struct(data=pointer, size=i64)
Sampling = _struct(
    temperature=f64,
    top_p=f64,
    min_p=f64,
    repetition_penalty=f64,
    frequency_penalty=f64,
    presence_penalty=f64,
    top_k=i64,
    seed=u64,
    logprobs=i64,
    prompt_logprobs=i64,
    allowed=TokenIds,
    biased=TokenIds,
    biases=pointer,
)
# `Span` is written on every step, as plain integers: see `runner.py`.
Step = _struct(
    num_spans=i64,
    num_tokens=i64,
    num_outputs=i64,
    spans=pointer,
    page_tables=pointer,
    num_groups=i64,
    row_spans=pointer,
    output_rows=pointer,
    top_stride=i64,
    last_visible=pointer,
    given=pointer,
)
Scratch = _struct(shared=i64, each=i64)
_Program = _struct(ops=pointer, num_ops=i64, scratch=pointer, scratch_bytes=Scratch)


def program(ops: Sequence[Any]) -> Any:
    """A `Program` without scratch. It keeps its ops alive, but not the memory they point to."""
    table = (Op * len(ops))(*((KINDS.index(type(op)), ctypes.addressof(op)) for op in ops))
    result = _Program(ctypes.addressof(table), len(ops))
    result.owned = (table, list(ops))
    return result
