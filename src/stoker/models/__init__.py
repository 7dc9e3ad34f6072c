"""One file for each family, named after its `model_type`, with a function `build(config)`.

The first line of its docstring is its row in docs/models.md. What families share is in `layers/`.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from stoker.checkpoint.config import Config
from stoker.errors import StartError
from stoker.graph.ops import Graph, Route
from stoker.models.layers.rope import SERVED_CONTEXT

FAMILIES = (
    *("bert", "cohere2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "distilbert"),
    *("embedding_gemma2", "exaone4", "gemma2", "gemma3", "gemma4", "glm4_moe", "glm4_moe_lite"),
    *("glm5_next", "glm_moe_dsa", "gpt2", "gpt_oss", "granite", "granitemoehybrid", "idefics3"),
    *("kimi_k25", "kimi_linear", "lfm2", "lfm2_moe", "lfm3", "llama", "llama4", "mimo"),
    *("minimax_m2", "minimax_m3", "ministral3", "mistral", "mistral3", "mistral4", "mixtral"),
    *("modernbert", "mpnet", "muse_glimmer", "nemotron_h", "nemotron_nas", "olmo2", "olmo3"),
    *("phi3", "qwen2", "qwen2_5_vl", "qwen2_moe", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe"),
    *("qwen3_next", "qwen3_vl", "qwen3_vl_moe", "qwen4", "qwen4_moe", "smollm3"),
    *("starcoder2", "xlm_roberta"),
)
ALIASES = {
    "smolvlm": "idefics3",
    **dict.fromkeys(["xlm-roberta", "roberta", "camembert"], "xlm_roberta"),
    "embedding_gemma2_text": "embedding_gemma2",
    "gemma3_text": "gemma3",
    **dict.fromkeys(["gemma4_text", "gemma4_unified", "gemma4_unified_text"], "gemma4"),
    "kimi_k2": "deepseek_v3",
    "llama4_text": "llama4",
    **dict.fromkeys(["minimax_m3_vl", "minimax_m3_vl_text"], "minimax_m3"),
    "muse_glimmer_text": "muse_glimmer",
    "nemotron-nas": "nemotron_nas",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
    **{f"{family}_text": family for family in ("glm5_next", "qwen4", "qwen4_moe")},
}
# What stoker would need for well-known families that it does not run.
LACKS = {
    **dict.fromkeys(["qwen4_exp", "qwen4_exp_text"], "hashed n-gram embeddings"),
    "deepseek_v41": "hashed n-gram embeddings, and compressed entries that layers share",
    "kimi_k3": "attention over earlier layers' outputs, and a gate on latent attention",
    "mimo_v2_flash": "attention whose values are narrower than its keys",
    **dict.fromkeys(["step3p5", "step3p7"], "a GLU with a limit for each layer"),
}
SHARED_KEYS = (
    *("bos_token_id", "eos_token_id", "dtype", "torch_dtype"),
    *("is_causal", "tie_word_embeddings", SERVED_CONTEXT),
)
MAX_WIDTH = 2**20  # of any side of a matrix, so that the kernels' sums of sizes cannot overflow
MAX_EXPERTS_IN_ALL = 2**15  # checking a model goes through the tensors of every one


def text_config(config: Config) -> Config:
    """The decoder's settings. A multimodal config nests them, and decides a few at its top."""
    if not config.has("text_config"):
        return config
    text = config.section("text_config")
    outer = {key: config.values[key] for key in SHARED_KEYS if config.has(key)}
    return Config({**text.values, **outer}, text.source)


def family_of(config: Config) -> ModuleType:
    """The module that builds this config's `model_type`."""
    model_type = config.text("model_type")
    family = ALIASES.get(model_type, model_type)
    if family not in FAMILIES:
        reason = f", as stoker lacks {LACKS[family]}" if family in LACKS else ""
        raise StartError(
            f"Models of type {family!r} are not supported{reason}; "
            f"these are: {', '.join(FAMILIES)}."
        )
    return importlib.import_module(f"{__name__}.{family}")


def build_graph(config: Config, dtype: str | None = None, context: int | None = None) -> Graph:
    """The graph of the model that a config describes.

    `dtype` is the type that the model will run in, if that is not the checkpoint's own, and
    `context` is `--max-model-len`.

    A decoder's graph ends in logits, and an encoder's in hidden states.
    """
    given = {SERVED_CONTEXT: context, **({"dtype": dtype} if dtype else {})}
    config = Config({**config.values, **given}, config.source)
    family, text = family_of(config), text_config(config)
    for key in ("modeling_overrides", "baseten_modeling_overrides"):
        if config.has(key) or text.has(key):
            holder = config if config.has(key) else text
            raise holder.invalid(key, "absent, as stoker lacks the attention and head that it sets")
    if text.section("per_layer_config").values and not hasattr(family, "LAYER_KEYS"):
        raise text.invalid("per_layer_config", "absent, since this family's layers are all alike")
    return within_limits(family.build(config))


def check_direction(graph: Graph, config: Config) -> None:
    """Refuses an `is_causal` that the graph does not follow.

    `graph` is the task's. transformers lets `is_causal` turn the attention of any family.
    """
    config, is_causal = text_config(config), not graph.whole_spans
    if config.flag("is_causal", is_causal) == is_causal:
        return
    if is_causal:
        raise config.invalid("is_causal", "true, except to embed (--runner pooling) or classify")
    raise config.invalid("is_causal", "false, since this family runs as an encoder")


def within_limits(graph: Graph) -> Graph:
    """The graph, unless several keys together make it too large.

    `layers/common.py` has the limits of single keys.
    """
    for weight in graph.weights:
        if max(weight.shape) > MAX_WIDTH:
            raise StartError(
                f"The config's sizes make {weight.name} {list(weight.shape)}, and no side "
                f"may be longer than {MAX_WIDTH:,}: check them."
            )
    experts = sum(node.width for node in graph.nodes if isinstance(node, Route))
    if experts > MAX_EXPERTS_IN_ALL:
        raise StartError(
            f"The config's sizes make {experts:,} experts in all layers, and at most "
            f"{MAX_EXPERTS_IN_ALL:,} are supported: check them."
        )
    return graph
