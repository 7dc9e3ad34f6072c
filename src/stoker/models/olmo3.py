"""Olmo 3: OLMo 2 with three window layers to each full one, which alone scales its RoPE."""

from stoker.checkpoint.config import Config
from stoker.graph.ops import Graph
from stoker.models import olmo2
from stoker.models.layers.attention import attention_heads, rope_by_layer_type, sliding_windows
from stoker.models.layers.common import language_model
from stoker.models.layers.rope import rope_table


def build(config: Config) -> Graph:
    config = config.with_defaults(**olmo2.DEFAULTS, rope_theta=5e5, sliding_window=4096)
    config.count("sliding_window")  # it cannot be null: a layer's window also decides its RoPE
    windows = sliding_windows(config, lambda layer: layer % 4 != 3)
    parameters = [
        rope_by_layer_type(config, sliding=sliding, window_theta=config.number("rope_theta"))
        for sliding in (False, True)
    ]
    full, local = (rope_table(each, attention_heads(config).size) for each in parameters)
    layer = olmo2.layer(config, windows=windows, ropes=[local if x else full for x in windows])
    return language_model(config, layer, rope_parameters=parameters[0])
