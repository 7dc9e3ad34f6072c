"""EAGLE-3: a Llama layer over a projection of the model's residual stream at three depths.

Its attention reads the next token's embedding beside that row. It usually has logits for only the
commoner tokens: the `i`th is for token `i + d2t[i]`.
"""

from collections.abc import Collection
from functools import reduce

from stoker.checkpoint.config import Config
from stoker.contracts.batch import DRAFT_STATE, HIDDEN_STATES, TAP
from stoker.graph.heads import DRAFT_LOGITS, HeadGraph, Target
from stoker.graph.ops import Add, Concat, Embed, Input, Node, Scale, Weight
from stoker.models.layers import common, rope
from stoker.models.layers.attention import attend, attention_heads
from stoker.models.layers.common import gated_mlp, linear, norm, norm_eps

_HARMLESS = ("d2t", "t2d", "mask_hidden", "*.rotary_emb.*")


def build(whole: Config, target: Target, tensors: Collection[str]) -> HeadGraph:
    def has(module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in tensors)

    config, vocab_size = _settings(whole), target.graph.vocab_size
    width = config.count("hidden_size")
    if config.count("vocab_size", vocab_size) != vocab_size:
        raise config.invalid("vocab_size", f"the model's {vocab_size}")
    is_as_wide = width == target.embedding.width
    embedding: Node = target.embedding
    if has("embed_tokens") or not is_as_wide:
        embedding = Embed(Weight("embed_tokens.weight", (vocab_size, width)))

    x: Node = Input(DRAFT_STATE, width)
    for layer in common.layers(config):
        name = "midlayer" if has("midlayer") and not layer else f"layers.{layer}"
        if layer:
            read = norm(x, f"{name}.input_layernorm", config)
        else:
            normed = norm(x, f"{name}.hidden_norm", config)
            read = Concat(norm(embedding, f"{name}.input_layernorm", config), normed)
            x = normed if config.flag("norm_before_residual") else x
        x = Add(x, _attention(read, f"{name}.self_attn", config))
        mlp = gated_mlp(config, bias=config.flag("mlp_bias"))
        x = Add(x, mlp(norm(x, f"{name}.post_attention_layernorm", config), name, layer))
    normed = norm(x, "norm", config)

    outputs = {TAP: _tap(config, target), DRAFT_STATE: normed if config.flag("norm_output") else x}
    num_logits = config.count("draft_vocab_size", vocab_size, maximum=vocab_size)
    if config.number("logit_scale", 1) != 1:
        normed = Scale(normed, config.number("logit_scale"))
    if has("lm_head") or num_logits < vocab_size or not is_as_wide:
        outputs[DRAFT_LOGITS] = linear(normed, "lm_head", num_logits)
    else:
        outputs[HIDDEN_STATES] = normed
    return target.head(outputs, harmless=_HARMLESS)


def _settings(whole: Config) -> Config:
    """One flat config. The speculators library nests the layer's keys, and NVIDIA the head's."""
    values = {**whole.values, **whole.section("eagle_config").values}
    if whole.has("speculators_model_type"):
        if whole.text("speculators_model_type") != "eagle3":
            raise whole.invalid("speculators_model_type", "eagle3")
        layer = whole.section("transformer_layer_config").values
        values = {"norm_before_residual": True, **values, "model_type": "llama", **layer}
    config = Config(values, whole.source).with_defaults(max_position_embeddings=2048)
    if config.text("model_type") not in ("llama", "qwen3"):
        raise config.invalid("model_type", "llama or qwen3 in an EAGLE-3 head")
    if "sliding_attention" in str(config.values.get("layer_types")):
        raise config.invalid("layer_types", "full_attention in an EAGLE-3 head")
    return config


def _attention(x: Node, name: str, config: Config) -> Node:
    heads, bias = attention_heads(config), config.flag("attention_bias")
    has_norms = config.text("model_type") == "qwen3"
    attended = attend(
        x,
        name,
        heads,
        rope.rope_table(rope.rope_parameters(config), heads.size),
        bias=bias,
        scale=heads.size**-0.5,
        query_norm=Weight(f"{name}.q_norm.weight", (heads.size,)) if has_norms else None,
        key_norm=Weight(f"{name}.k_norm.weight", (heads.size,)) if has_norms else None,
        eps=norm_eps(config),
    )
    return linear(attended, f"{name}.o_proj", config.count("hidden_size"), bias=bias)


def _tap(config: Config, target: Target) -> Node:
    """The projection belongs to the model's program, so that one narrow row leaves it."""
    width, model_width = config.count("hidden_size"), target.final_state.width
    if config.count("target_hidden_size", width) != model_width:
        key = "target_hidden_size" if config.has("target_hidden_size") else "hidden_size"
        raise config.invalid(key, f"the model's {model_width}")
    if not config.flag("use_aux_hidden_state", True):
        if width != model_width:
            raise config.invalid("hidden_size", f"the model's {model_width}")
        return target.final_state

    if target.streams:
        raise config.invalid(
            "use_aux_hidden_state", "false for a model with several residual streams"
        )
    residuals, key = target.residuals, "eagle_aux_hidden_state_layer_ids"
    depth = len(residuals) - 1
    numbers = config.values.get(key) or [2, depth // 2, depth - 3]
    is_list = isinstance(numbers, list) and len(numbers) <= len(residuals)
    if not (is_list and all(type(number) is int and 0 <= number <= depth for number in numbers)):
        raise config.invalid(key, f"a list of the model's layers, from 0 to {depth}")
    rows = [residuals[number] for number in sorted(numbers)]
    if config.flag("norm_before_fc") and config.flag("fc_norm"):
        raise config.invalid("fc_norm", "false, since norm_before_fc is true")
    if config.flag("fc_norm"):
        rows = [norm(row, f"fc_norm.{number}", config) for number, row in enumerate(rows)]
    joined: Node = reduce(Concat, rows)
    if config.flag("norm_before_fc"):
        joined = norm(joined, "input_norm", config)
    return linear(joined, "fc", width)
