"""Gemma 4's assistant: a few narrow layers with no cache, which attend to the model's own.

Every draft is made at the position of the last known token, which has no keys yet.
"""

from collections.abc import Collection
from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.contracts.batch import DRAFT_POSITIONS, DRAFT_STATE, TAP
from stoker.errors import StartError
from stoker.graph.heads import DRAFT_LOGITS, HeadGraph, Target
from stoker.graph.ops import Add, Attention, Concat, Input, IntInput, Node, Scale, Weight
from stoker.models import gemma4, text_config
from stoker.models.layers import common, gemma, rope
from stoker.models.layers.common import glu, linear, norm, norm_eps

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_HARMLESS = (*common.HARMLESS, "masked_embedding.*")
_ALL_LOGITS = (
    "The assistant's use_ordered_embeddings has no effect: it computes the logits of all tokens, "
    "and not only those near the best centroids."
)


def build(whole: Config, target: Target, tensors: Collection[str]) -> HeadGraph:
    config, width = _settings(whole, target), target.final_state.width
    scaled = gemma.embed(target.embedding.table, width, whole)
    both = Concat(scaled.rewired({scaled.inputs[0]: target.embedding}), Input(DRAFT_STATE, width))
    x = linear(both, "pre_projection", config.count("hidden_size"))
    for layer, window in enumerate([*gemma.windows(config)[:-1], None]):
        name = f"model.layers.{layer}"
        normed = norm(x, f"{name}.input_layernorm", config)
        attended = _attention(normed, f"{name}.self_attn", _owner(target, window), config)
        x = Add(x, norm(attended, f"{name}.post_attention_layernorm", config))
        normed = norm(x, f"{name}.pre_feedforward_layernorm", config)
        inner = config.count("intermediate_size")
        mixed = glu(normed, f"{name}.mlp", inner, gemma.activation(config))
        x = Add(x, norm(mixed, f"{name}.post_feedforward_layernorm", config))
        x = Scale(x, weight=Weight(f"{name}.layer_scalar", (1,)))
    x = norm(x, "model.norm", config)
    outputs = {
        TAP: target.final_state,
        DRAFT_STATE: linear(x, "post_projection", width),
        DRAFT_LOGITS: common.head(x, common.token_table(config), config),
    }
    notices = (_ALL_LOGITS,) if whole.flag("use_ordered_embeddings") else ()
    return target.head(outputs, harmless=_HARMLESS, notices=notices)


def _settings(whole: Config, target: Target) -> Config:
    defaults = {**gemma.DEFAULTS, **gemma4.DEFAULTS, "rope_parameters": gemma4.FULL_ROPE}
    config = text_config(whole).with_defaults(**defaults)
    if whole.count("backbone_hidden_size", 1536) != target.final_state.width:
        raise whole.invalid("backbone_hidden_size", f"the model's {target.final_state.width}")
    if config.count("vocab_size") != target.graph.vocab_size:
        raise config.invalid("vocab_size", f"the model's {target.graph.vocab_size}")
    for key in ("enable_moe_block", "use_double_wide_mlp"):
        if config.flag(key):
            raise config.invalid(key, "false in an assistant")
    return config


def _owner(target: Target, window: int | None) -> Attention:
    """The model's last layer of this kind that has a cache."""
    layers = [x for x in target.graph.of_type(Attention) if x.cache and x.window == window]
    if not (layers and layers[-1].normalise_values) or window == 1:
        kind = f"a window of {window} tokens" if window else "full attention"
        raise StartError(
            f"This assistant reads a Gemma 4 layer with {kind}, and the model has none: choose "
            "the assistant that was published for it."
        )
    return layers[-1]


def _attention(x: Node, name: str, owner: Attention, config: Config) -> Node:
    size, heads = owner.head_size, config.count("num_attention_heads")
    if heads % owner.num_kv_heads:
        raise config.invalid("num_attention_heads", f"a multiple of {owner.num_kv_heads}")
    cos_sin = rope.rope_table(gemma.rope_parameters(config, sliding=bool(owner.window)), size)
    bias = config.flag("attention_bias")
    attended = Attention(
        linear(x, f"{name}.q_proj", heads * size, bias=bias),
        None,
        None,
        replace(cos_sin, positions=IntInput(DRAFT_POSITIONS)),
        size,
        scale=1.0,
        # Its row stands one position back, where the keys end, so the window has one key less.
        window=owner.window and owner.window - 1,
        query_norm=Weight(f"{name}.q_norm.weight", (size,)),
        eps=norm_eps(config),
        borrows=owner,
    )
    return linear(attended, f"{name}.o_proj", x.width, bias=bias)
