"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention, experts or an MLP.

Attention has no RoPE, and no MLP has a gate.
"""

from stoker.checkpoint.config import Config
from stoker.contracts.batch import LOGITS
from stoker.graph.ops import Activate, Activation, Add, Embed, Graph, Node
from stoker.models.layers import common, recurrent
from stoker.models.layers.attention import attend, attention_heads
from stoker.models.layers.common import FULL, LINEAR, MAX_HEAD_SIZE, linear, norm, spelling
from stoker.models.layers.experts import experts, router, ungated

DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
OLDER_KEYS = {  # which win where a config has both
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "time_step_limit": "mamba_dt_limit",
    "use_conv_bias": "mamba_conv_bias",
}
LETTERS = {"M": LINEAR, "*": FULL, "E": "moe", "-": "mlp"}


def build(whole: Config) -> Graph:
    config = settings(whole)
    key = spelling(config, "layer_types", "layers_block_type", "hybrid_override_pattern")
    types = layer_types(config, key)
    if not {LINEAR, FULL} & {*types}:
        raise config.invalid(key, "a list with a layer of Mamba or of attention")
    shape = common.token_table(config).shape
    table = common.either(("model.embeddings.weight", "model.embedding.weight"), shape)
    x: Node = Embed(table)
    for number, layer_type in enumerate(types):
        x = layer(x, f"model.layers.{number}", layer_type, config)
    return Graph(
        {LOGITS: common.head(norm(x, "model.norm_f", config), table, config)},
        max_context=config.count("max_position_embeddings"),
        harmless=(*common.HARMLESS, "mtp.*"),
        prefixes=("backbone.", "model."),
    )


def settings(whole: Config) -> Config:
    """With the defaults, and with Nemotron's own keys under the names that other families use."""
    config = whole.with_defaults(**DEFAULTS, head_dim=whole.count("attention_head_dim", 128))
    usual = {"rms_norm_eps": config.number("layer_norm_epsilon", 1e-5)}
    return Config({**config.values, **usual}, config.source)


def layer_types(config: Config, key: str) -> list[str]:
    """From a list of names, or from a pattern with a letter for each layer."""
    if not key.endswith("pattern"):
        return common.layer_types(config, key, tuple(LETTERS.values()))
    pattern = config.text(key)
    if not (0 < len(pattern) <= common.MAX_LAYERS and {*pattern} <= LETTERS.keys()):
        raise config.invalid(key, f"1 to {common.MAX_LAYERS} of the signs {' '.join(LETTERS)}")
    return [LETTERS[letter] for letter in pattern]


def layer(x: Node, name: str, layer_type: str, config: Config) -> Node:
    block = {LINEAR: _mamba, FULL: _attention, "moe": _mixture, "mlp": _mlp}[layer_type]
    return Add(x, block(norm(x, f"{name}.norm", config), f"{name}.mixer", config))


def _mamba(x: Node, name: str, config: Config) -> Node:
    def key(name: str) -> str:
        return spelling(config, OLDER_KEYS[name], name)

    heads = config.count("mamba_num_heads", 128)
    mamba = recurrent.Mamba2(
        num_heads=heads,
        head_size=config.count("mamba_head_dim", 64, maximum=MAX_HEAD_SIZE),
        num_groups=recurrent.mamba_groups(config, key("n_groups"), 8, heads),
        state_size=config.count("ssm_state_size", 128, maximum=MAX_HEAD_SIZE),
        kernel_size=recurrent.kernel_size(config, key("conv_kernel"), 4),
        activation=common.activation(config, "mamba_hidden_act"),
        dt_limits=recurrent.dt_limits(config, key("time_step_limit")),
        eps=common.norm_eps(config),
        bias=config.flag("use_bias"),
        convolution_bias=config.flag(key("use_conv_bias"), True),
    )
    return mamba(x, name)


def _attention(x: Node, name: str, config: Config) -> Node:
    if config.has("sliding_window"):  # vLLM would follow it, and transformers not
        raise config.invalid("sliding_window", "null in this family")
    heads = attention_heads(config)
    return linear(attend(x, name, heads, None, scale=heads.size**-0.5), f"{name}.o_proj", x.width)


def _mlp(x: Node, name: str, config: Config, width_key: str = "intermediate_size") -> Node:
    bias = config.flag("mlp_bias")
    inner = linear(x, f"{name}.up_proj", config.count(width_key), bias=bias)
    return linear(Activate(inner, _activation(config)), f"{name}.down_proj", x.width, bias=bias)


def _mixture(x: Node, name: str, config: Config) -> Node:
    """Routed experts, which may work in a narrower, latent space, beside one shared expert."""
    if config.count("n_shared_experts", 1, minimum=0) != 1:
        raise config.invalid("n_shared_experts", "1")
    route = router(x, f"{name}.gate", config)

    def routed(x: Node) -> Node:
        width = config.count("moe_intermediate_size")
        return experts(x, route, width, _activation(config), ungated(f"{name}.experts"))

    if config.has("moe_latent_size"):
        bias = config.flag("mlp_bias")
        latent = linear(x, f"{name}.fc1_latent_proj", config.count("moe_latent_size"), bias=bias)
        mixed = linear(routed(latent), f"{name}.fc2_latent_proj", x.width, bias=bias)
    else:
        mixed = routed(x)
    shared = _mlp(x, f"{name}.shared_experts", config, "moe_shared_expert_intermediate_size")
    return Add(mixed, shared)


def _activation(config: Config) -> Activation:
    return common.activation(config, "mlp_hidden_act", "relu2")
