"""The structs of `kernels/abi.h`, field for field. That file says what they mean."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_double as f64
from ctypes import c_int64 as i64
from ctypes import c_uint64 as u64
from typing import Any

pointer = u64
ELEMENTS = {"bfloat16": 0, "float16": 1, "float32": 2}
GATES = {None: 0, "silu": 1}


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Rows = _struct(data=pointer, width=i64, stride=i64, per_output=i64)
Matrix = _struct(data=pointer, element=i64, num_panels=i64, depth=i64)
Norm = _struct(weight=pointer, eps=f64)
Sampled = _struct(token_id=i64, rank=i64, logprob=f64)

PackOp = _struct(
    source=pointer, source_element=i64, num_rows=i64, matrix=Matrix, first_strip=i64, strip_step=i64
)
EmbedOp = _struct(table=Matrix, out=Rows)
RotationOp = _struct(frequencies=pointer, magnitude=f64, out=Rows)
SelectOp = _struct(x=Rows, out=Rows)
LinearOp = _struct(
    x=Rows, norm=Norm, matrix=Matrix, bias=pointer, gate=i64, residual=Rows, out=Rows
)
AttentionOp = _struct(
    queries=Rows,
    keys=Rows,
    values=Rows,
    rotation=Rows,
    out=Rows,
    query_norm=Norm,
    key_norm=Norm,
    num_heads=i64,
    num_kv_heads=i64,
    head_size=i64,
    scale=f64,
    window=i64,
    group=i64,
    cache=pointer,
    page_stride=i64,
    cache_element=i64,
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
    EmbedOp,
    RotationOp,
    SelectOp,
    LinearOp,
    AttentionOp,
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
# `Span` is written on every step, as nine plain integers: see `runner.py`.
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
)
Scratch = _struct(shared=i64, each=i64)
_Program = _struct(ops=pointer, num_ops=i64, scratch=pointer, scratch_bytes=Scratch)


def program(ops: Sequence[Any]) -> Any:
    """A `Program` without scratch. It keeps its ops alive, but not the memory they point to."""
    table = (Op * len(ops))(*((KINDS.index(type(op)), ctypes.addressof(op)) for op in ops))
    result = _Program(ctypes.addressof(table), len(ops))
    result.owned = (table, list(ops))
    return result
