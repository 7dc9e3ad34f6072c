"""Multi-token prediction: one more layer of the model's own kind, in the model's own checkpoint.

It reads a projection of the next token's embedding and of the model's last hidden row, in that
order, and its result goes through the model's output matrix.
"""

from collections.abc import Collection
from dataclasses import replace
from types import ModuleType

from stoker.checkpoint.config import Config
from stoker.contracts.batch import DRAFT_STATE, HIDDEN_STATES, TAP
from stoker.errors import StartError
from stoker.graph.heads import HeadGraph, Target
from stoker.graph.ops import Add, Concat, GroupNorm, Input, Node, Weight
from stoker.models import deepseek_v4, family_of, nemotron_h, qwen3_5, qwen4
from stoker.models.layers.attention import gated_attention
from stoker.models.layers.common import (
    FULL,
    decoder_layer,
    layers,
    linear,
    norm,
    norm_eps,
    spelling,
)
from stoker.models.layers.streams import GatedStreams, MixedStreams

PREFIX = "mtp."
_OTHER_TENSORS = ("[!m]*", "m[!t]*")  # all but those with the prefix
QWENS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
# These store the head as one more layer after the last, which their `layer(config)` builds.
WITH_FURTHER_LAYER = (
    *("deepseek_v3", "deepseek_v32"),
    *("glm4_moe", "glm4_moe_lite", "glm5_next", "glm_moe_dsa"),
)
# These read all the residual streams, and pass all of theirs on.
WITH_STREAMS = ("deepseek_v4", "qwen4", "qwen4_moe")
_ENDS = ("*.embed_tokens.*", "lm_head.*", "*.shared_head.head.*")  # the model's, and their copies


def build(whole: Config, target: Target, tensors: Collection[str]) -> HeadGraph:
    family = family_of(whole)
    kind = family.__name__.rpartition(".")[2]
    if kind not in (*QWENS, *WITH_FURTHER_LAYER, *WITH_STREAMS, "nemotron_h"):
        raise StartError(
            f"A model of type {whole.text('model_type')!r} has no MTP head that stoker runs "
            "(Qwen3.5, Qwen3-Next, Qwen4, Nemotron, DeepSeek and GLM have): name a draft model or "
            """Gemma 4's assistant as "model", or use the method ngram."""
        )
    has_settings = hasattr(family, "settings")
    config = family.settings(whole) if has_settings else whole.with_defaults(**family.DEFAULTS)
    prefix = f"model.layers.{len(layers(config))}." if kind in WITH_FURTHER_LAYER else PREFIX
    if tensors and not any(prefix.removeprefix("model.") in name for name in tensors):
        raise StartError(
            f"This checkpoint has no {prefix}* tensors, which fine-tuning and quantising often "
            'drop: name the original checkpoint as "model", or use the method ngram.'
        )
    for key in ("mtp_num_hidden_layers", "num_nextn_predict_layers"):
        if config.count(key, 1, minimum=0) != 1:
            raise config.invalid(key, "1 to draft by MTP")
    if config.count("hidden_size") != target.embedding.width:
        raise config.invalid("hidden_size", f"the model's {target.embedding.width}")

    if config.flag("mtp_use_dedicated_embeddings"):
        raise config.invalid("mtp_use_dedicated_embeddings", "false to draft by MTP")
    if kind in WITH_STREAMS:
        return _on_streams(target, config, family)

    state = Input(DRAFT_STATE, target.final_state.width)
    others: tuple[str, ...] = _OTHER_TENSORS
    if kind in QWENS:
        x = _qwen(target.embedding, state, config, family)
    elif kind in WITH_FURTHER_LAYER:
        x = _deepseek(target.embedding, state, config, family)
        others = (*(f"model.layers.{n}.*" for n in layers(config)), "model.norm.*", *_ENDS)
        others += ("*visual.*",)
    else:
        x = _nemotron(target.embedding, state, config)
    outputs = {TAP: target.final_state, DRAFT_STATE: x, HIDDEN_STATES: x}
    return target.head(outputs, harmless=others, prefixes=target.graph.prefixes)


def _on_streams(target: Target, config: Config, family: ModuleType) -> HeadGraph:
    """Each stream goes through the same matrix, and then gains a projection of the embedding."""
    streams = (MixedStreams if family is deepseek_v4 else GatedStreams)(config)
    if target.streams is None or target.streams.width != streams.count * target.embedding.width:
        raise StartError("This MTP head has another number of residual streams than the model.")
    state = Input(DRAFT_STATE, target.streams.width)
    if family is deepseek_v4:
        x, last = _deepseek_v4(target.embedding, state, config)
    else:
        x, last = _qwen4(target.embedding, state, config, family)
    unused = (*_OTHER_TENSORS, qwen4.LAST_WRITE, "mtp.0.emb.*", "mtp.0.head.*")
    head = target.head({TAP: target.streams, DRAFT_STATE: x, HIDDEN_STATES: last}, harmless=unused)
    if family is deepseek_v4:
        return replace(head, outputs=deepseek_v4.with_own_names(head).outputs)
    return head


def _deepseek_v4(embedding: Node, state: Node, config: Config) -> tuple[Node, Node]:
    name, width, streams = "mtp.0", embedding.width, MixedStreams(config)
    added = linear(norm(embedding, f"{name}.enorm", config), f"{name}.e_proj", width)
    normed = GroupNorm(state, width, Weight(f"{name}.hnorm.weight", (width,)), norm_eps(config))
    x = streams.each(normed, lambda x: Add(added, linear(x, f"{name}.h_proj", width)))
    x = deepseek_v4.layer(config)(x, name, len(layers(config)))
    return x, deepseek_v4.last_state(x, name, config)


def _qwen4(embedding: Node, state: Node, config: Config, family: ModuleType) -> tuple[Node, Node]:
    width, streams, offset = embedding.width, GatedStreams(config), qwen3_5.NORM_OFFSET
    embedding = norm(embedding, "mtp.pre_fc_norm_embedding", config, offset)
    added = linear(embedding, "mtp.fc_embedding", width)
    normed = norm(state, "mtp.pre_fc_norm_hidden", config, offset)
    x = streams.each(normed, lambda x: Add(added, linear(x, "mtp.fc_hidden", width)))
    x = streams.layer(qwen4.attention(config), family.feed_forward(config))(x, "mtp.layers.0", 0)
    return x, streams.collapse(x, "mtp.hyper_connection_mixer")


def _deepseek(embedding: Node, state: Node, config: Config, family: ModuleType) -> Node:
    number = len(layers(config))
    name = f"model.layers.{number}"
    both = Concat(norm(embedding, f"{name}.enorm", config), norm(state, f"{name}.hnorm", config))
    x = family.layer(config)(linear(both, f"{name}.eh_proj", state.width), name, number)
    return norm(x, f"{name}.shared_head.norm", config)


def _qwen(embedding: Node, state: Node, config: Config, family: ModuleType) -> Node:
    offset = qwen3_5.NORM_OFFSET
    both = Concat(
        norm(embedding, "mtp.pre_fc_norm_embedding", config, offset),
        norm(state, "mtp.pre_fc_norm_hidden", config, offset),
    )
    x = linear(both, "mtp.fc", state.width)
    attention, mlp = gated_attention(config, offset), family.feed_forward(config)
    x = decoder_layer(config, attention, mlp, offset)(x, "mtp.layers.0", 0)
    return norm(x, "mtp.norm", config, offset)


def _nemotron(embedding: Node, state: Node, config: Config) -> Node:
    """Its one layer is several of the family's single blocks."""
    key = spelling(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern")
    if not config.has(key):
        raise StartError(
            f"This Nemotron has no MTP head, as config.json lacks {key}: use the method ngram."
        )
    types = nemotron_h.layer_types(config, key)
    if not {FULL} <= {*types} <= {FULL, "moe"}:
        raise config.invalid(key, "attention, and perhaps experts")
    both = Concat(
        norm(embedding, "mtp.layers.0.enorm", config), norm(state, "mtp.layers.0.hnorm", config)
    )
    x = linear(both, "mtp.layers.0.eh_proj", state.width)
    for number, layer_type in enumerate(types):
        x = nemotron_h.layer(x, f"mtp.layers.{number}", layer_type, config)
    return norm(x, f"mtp.layers.{len(types) - 1}.final_layernorm", config)
