"""Holds a draft head against its checkpoint and against the model that it drafts for."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace

from stoker.checkpoint.base import StoredWeights
from stoker.checkpoint.config import GGUF, Config
from stoker.checkpoint.tensors import TensorInfo
from stoker.contracts.batch import HIDDEN_STATES
from stoker.errors import StartError
from stoker.graph.heads import (
    DRAFT_LOGITS,
    HeadGraph,
    HeadWeight,
    Target,
    output_matrix,
    with_output_matrix,
)
from stoker.graph.ops import Linear
from stoker.graph.roles import matrix_roles
from stoker.loader.model import OFFSETS, CheckedModel
from stoker.models.heads import build_head
from stoker.models.mrope import ROPE_ROWS, with_mrope
from stoker.weights.binding import Binding, bind
from stoker.weights.online_quant import POLICIES

log = logging.getLogger("stoker")


def bind_head(
    kind: str,
    config: Config,
    weights: StoredWeights | None,
    decoder: CheckedModel,
    quantization: str | None,  # the head's own, if the user has chosen one
) -> Binding:
    """The head's graph with its tensors and formats. Raises `StartError`."""
    if quantization and quantization not in POLICIES:
        raise StartError(
            f"Its quantization must be one of {', '.join(POLICIES)}, or be left out: a stored "
            "format needs no name."
        )
    tensors = weights.tensors if weights else None
    config = Config({**config.values, "dtype": decoder.dtype}, config.source)
    if config.has(GGUF):
        _check_gguf_head(kind, config)
    names = () if config.has(GGUF) else tensors or ()  # its keys have just vouched for the head
    graph = build_head(kind, config, Target(decoder.graph), names)
    if kind == "mtp" and ROPE_ROWS in decoder.graph.inputs:  # its layer turns as the model's do
        graph = replace(graph, outputs=graph.mapped(lambda _, node: with_mrope(node)).outputs)
    if quantization and kind == "mtp":
        graph = _with_own_logits(graph, decoder, tensors)
    binding = bind(graph, config, tensors, None)
    if problems := binding.problems + _check_vocabulary(graph, decoder, tensors):
        raise StartError(*problems)
    for notice in graph.notices:
        log.warning(notice)
    return _quantized(binding, quantization or decoder.source.quantization, bool(quantization))


def _check_gguf_head(kind: str, config: Config) -> None:
    if kind != "mtp":
        raise StartError(f"A head of the kind {kind} is read only from safetensors, not from GGUF.")
    if not config.count("num_nextn_predict_layers", minimum=0):
        raise StartError(
            "This GGUF file has no MTP head (nextn_predict_layers): name a file or the original "
            'checkpoint that has one as "model", or use the method ngram.'
        )


def _with_own_logits(
    graph: HeadGraph, decoder: CheckedModel, tensors: Mapping[str, TensorInfo] | None
) -> HeadGraph:
    """A copy of the model's output matrix, to be quantised: it is most of what a draft reads."""
    origin = decoder.binding.origins[output_matrix(decoder.graph)]
    is_stored_plain = origin.layout is None and (tensors is None or origin.weight.name in tensors)
    if HIDDEN_STATES not in graph.outputs or not is_stored_plain:
        return graph
    return with_output_matrix(graph, HeadWeight(origin.weight.name, origin.weight.shape))


def _quantized(binding: Binding, method: str | None, is_chosen: bool) -> Binding:
    """Quantises on loading what is stored plain. No error here can change the output."""
    if method not in POLICIES:
        return binding
    policy, graph = POLICIES[method], binding.graph
    forms = policy.quantizations(graph, matrix_roles(graph))
    if is_chosen and isinstance(logits := graph.outputs.get(DRAFT_LOGITS), Linear):
        forms[logits.weight] = policy.layers
    forms |= binding.quantizations
    description = binding.description or policy.description
    return replace(binding, quantizations=forms, description=description)


def _check_vocabulary(
    graph: HeadGraph, decoder: CheckedModel, tensors: Mapping[str, TensorInfo] | None
) -> list[str]:
    logits = graph.outputs.get(DRAFT_LOGITS)
    if tensors is None or logits is None or logits.width == decoder.graph.vocab_size:
        return []
    found = tensors.get(OFFSETS)
    if found and found.dtype in ("int64", "int32") and found.shape == (logits.width,):
        return []
    return [
        f"It has logits for only some tokens, and lacks {OFFSETS}, the {logits.width:,} integers "
        "that say which: download it again."
    ]
