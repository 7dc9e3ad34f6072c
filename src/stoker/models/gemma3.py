"""Gemma 3 and EmbeddingGemma: norms around each block, and five window layers to each full one."""

import math
from dataclasses import replace

from stoker.checkpoint.config import Config
from stoker.contracts.batch import HIDDEN_STATES
from stoker.graph.ops import Attention, Graph, Linear, Node, Norm, Pool, Weight
from stoker.models import text_config
from stoker.models.layers import common, gemma, rope, siglip
from stoker.models.layers.attention import attention_heads
from stoker.models.multimodal import Tower, text_only, tower_graph

DEFAULTS = {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}
BIDIRECTIONAL = "use_bidirectional_attention"


def build(whole: Config) -> Graph:
    config = text_config(whole).with_defaults(**gemma.DEFAULTS, **DEFAULTS)
    if not whole.has("text_config") and config.values.get(BIDIRECTIONAL) is True:
        return _encoder(config)
    common.require(config, attn_logit_softcapping=None)
    size, windows = attention_heads(config).size, gemma.windows(config)
    full, local = (
        rope.rope_table(gemma.rope_parameters(config, sliding=sliding), size)
        for sliding in (False, True)
    )
    ropes = [local if window else full for window in windows]
    graph = gemma.decoder(config, head_norms=True, windows=windows, ropes=ropes)
    return text_only(graph, whole, "language_model.model.")


def _encoder(config: Config) -> Graph:
    """EmbeddingGemma, whose `sliding_window` counts both sides of a token."""
    own = {BIDIRECTIONAL: False, "sliding_window": config.count("sliding_window") // 2 + 1}
    graph = build(Config({**config.values, **own}, config.source)).mapped(
        lambda _, x: (
            replace(x, bidirectional=True, two_way_window=bool(x.window))
            if isinstance(x, Attention)
            else x
        )
    )
    outputs = {HIDDEN_STATES: graph.of_type(Linear)[-1].x}
    return replace(graph, outputs=outputs, prefixes=("", "model."), whole_spans=True)


def build_tower(whole: Config) -> Tower:
    """SigLIP, averaged over each cell."""
    config = whole.section("vision_config").with_defaults(**siglip.DEFAULTS)
    if config.text("model_type", siglip.MODEL_TYPE) != siglip.MODEL_TYPE:
        raise config.invalid("model_type", siglip.MODEL_TYPE)
    across, tokens = siglip.patches_per_side(config), whole.count("mm_tokens_per_image", 256)
    cell = math.isqrt(across**2 // tokens)
    if cell**2 * tokens != across**2:
        raise whole.invalid("mm_tokens_per_image", f"the square of a divisor of {across}")
    roots = ("model.vision_tower.vision_model", "model.vision_tower")
    x: Node = Pool(siglip.encode(config, roots), "mean")
    name = "model.multi_modal_projector"
    scale = Weight(f"{name}.mm_soft_emb_norm.weight", (x.width,), offset=1.0)
    shape = (text_config(whole).with_defaults(**gemma.DEFAULTS).count("hidden_size"), x.width)
    projection = Weight(f"{name}.mm_input_projection_weight", shape, transposed=True)
    x = Linear(Norm(x, scale, config.number("layer_norm_eps")), projection)
    return Tower(
        "gemma3",
        tower_graph(x, across**2),
        config.count("patch_size"),
        cell,
        stride=across,
        side=config.count("image_size"),
        colours_first=True,
        bidirectional=lambda layer: True,
    )
