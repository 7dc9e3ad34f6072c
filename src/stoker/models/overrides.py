"""`--hf-overrides`, so that a key does its job however the config is spelled, or says why not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from stoker.checkpoint.config import Config, merged
from stoker.errors import StartError
from stoker.graph.ops import Graph, Node
from stoker.models import build_graph
from stoker.models.layers.rope import TRAINED_CONTEXT

Values = Mapping[str, Any]

NOT_IN_GRAPH = (
    *("quantization_config", "eos_token_id", "dtype", "torch_dtype", "vision_config"),
    *("architectures", "is_causal", "id2label", "num_labels", "problem_type"),  # for pooling
    *("classifier_from_token", "is_original_qwen3_reranker", "sentence_transformers"),
    *("sbert_ce_default_activation_function", "token_classification_bias"),
    *("classifier_pooling", "classifier_activation", "classifier_bias"),
    "tie_word_embeddings",  # as an override, it also wins over a stored head
)


def overridden(stored: Values, overrides: Values) -> dict[str, Any]:
    """The config with `--hf-overrides` applied.

    In a multimodal config, a key that the top does not have is the decoder's.
    """
    if not isinstance(stored.get("text_config"), dict):
        return _with_rope(stored, overrides)
    nested = overrides.get("text_config", {})
    if not isinstance(nested, dict):
        return merged(stored, overrides)
    top = {key: value for key, value in overrides.items() if key in (*stored, *NOT_IN_GRAPH)}
    text = {key: value for key, value in overrides.items() if key not in top}
    return merged(stored, top) | {"text_config": _with_rope(stored["text_config"], text | nested)}


def idle_overrides(stored: Values, overrides: Values) -> Iterator[str]:
    """The keys without which the model would be the same, such as mistyped ones."""
    nested = overrides.get("text_config")
    without = {
        key: _without(overrides, key)
        for key in overrides
        if key not in NOT_IN_GRAPH and key != "text_config"
    }
    for key in nested if isinstance(nested, dict) else ():
        if key not in NOT_IN_GRAPH:
            without[f"text_config.{key}"] = {**overrides, "text_config": _without(nested, key)}
    if not without:
        return
    wanted = _outline(build_graph(Config(overridden(stored, overrides))))
    for name, fewer in without.items():
        try:
            if _outline(build_graph(Config(overridden(stored, fewer)))) == wanted:
                yield name
        except StartError:  # the key mends the config
            continue


def _with_rope(stored: Values, overrides: Values) -> dict[str, Any]:
    """`rope_theta` and `rope_scaling` also replace what `rope_parameters` says."""
    theta, scaling = overrides.get("rope_theta"), overrides.get("rope_scaling", {})
    replaces = scaling is None or (isinstance(scaling, dict) and {"type", "rope_type"} & {*scaling})

    def updated(rope: Any) -> Any:
        if not isinstance(rope, dict):
            return rope
        if "full_attention" in rope:
            return rope | {"full_attention": updated(rope["full_attention"])}
        kept = {key: value for key, value in rope.items() if key == "rope_theta" or not replaces}
        return kept | ({"rope_theta": theta} if theta and "rope_theta" in kept else {})

    if isinstance(scaling, dict) and TRAINED_CONTEXT in scaling:
        stored = _without(stored, TRAINED_CONTEXT)
    keys = [key for key in ("rope_parameters", "rope_scaling") if key in stored]
    return merged({**stored, **{key: updated(stored[key]) for key in keys}}, overrides)


def _without(values: Any, key: str) -> dict[str, Any]:
    return {other: value for other, value in values.items() if other != key}


def _outline(graph: Graph) -> object:
    """Equal for graphs that compute the same."""
    places = {node: place for place, node in enumerate(graph.nodes)}

    def fields(node: Node) -> list[object]:
        values = [value for key, value in vars(node).items() if key not in ("serial", "inputs")]
        return [places[value] if isinstance(value, Node) else value for value in values]

    return graph.max_context, [(type(node), fields(node)) for node in graph.nodes]
