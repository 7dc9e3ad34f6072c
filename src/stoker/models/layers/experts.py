"""Mixtures of experts, and the ways in which checkpoints store their matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from stoker.checkpoint.config import Config
from stoker.graph.ops import (
    Activate,
    Activation,
    Add,
    Combine,
    Fused,
    Glu,
    Linear,
    Multiply,
    Node,
    Route,
    Weight,
)
from stoker.models.layers import common
from stoker.models.layers.common import (
    GLU_PARTS,
    MAX_EXPERTS,
    MAX_LAYERS,
    SIGMOID,
    Block,
    linear,
    spelling,
)

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
DENSE, SPARSE = "dense", "sparse"


@dataclass(frozen=True)
class ExpertWeights:
    """Where the gate (if any), up and down matrices are. These weights have no shapes yet."""

    matrices: Sequence[Weight]
    biases: Sequence[Weight]


def separate(name: str, parts: Sequence[str] = GLU_PARTS) -> ExpertWeights:
    """Each expert has linear layers of its own."""
    return ExpertWeights(
        [Weight(f"{name}.{{expert}}.{part}.weight", ()) for part in parts],
        [Weight(f"{name}.{{expert}}.{part}.bias", ()) for part in parts],
    )


def stacked(
    name: str,
    width: int,
    tensors: tuple[str, str] = ("gate_up_proj", "down_proj"),
    *,
    interleaved: bool = False,
    transposed: bool = False,
) -> ExpertWeights:
    """One tensor holds the gate and up matrices of all experts, and another the down ones."""
    size = 1 if interleaved else width
    gate_up, down = (f"{name}.{tensor}" for tensor in tensors)
    parts = [
        Weight(gate_up, (), within=Fused(0, size, 2 * size)),
        Weight(gate_up, (), within=Fused(size, size, 2 * size)),
        Weight(down, ()),
    ]
    return ExpertWeights(
        [replace(part, transposed=transposed) for part in parts],
        [replace(part, name=f"{part.name}_bias") for part in parts],
    )


def ungated(name: str) -> list[ExpertWeights]:
    """The layouts of experts that have no gate: separate, and stacked."""
    parts = GLU_PARTS[1:]
    return [separate(name, parts), ExpertWeights([Weight(f"{name}.{p}", ()) for p in parts], [])]


class Routing(NamedTuple):
    """How many experts a layer has, and how many a token goes to."""

    num_experts: int
    k: int


def routing(
    config: Config, k_key: str = "num_experts_per_tok", count_key: str = "num_experts"
) -> Routing:
    """The config's numbers of experts.

    Families and versions of transformers differ in what they call the number of experts.
    """
    count = config.count(spelling(config, "num_local_experts", count_key), maximum=MAX_EXPERTS)
    if config.count(k_key) > count:
        raise config.invalid(k_key, f"at most the number of experts, {count}")
    return Routing(count, config.count(k_key))


def expert_groups(config: Config, chosen: Routing) -> tuple[int, int]:
    """How many groups the experts form, and from how many of them a token's are taken."""
    groups = config.count("n_group", 1)
    size, rest = divmod(chosen.num_experts, groups)
    if groups > 1 and (rest or size < 2):
        expected = f"a divisor of the {chosen.num_experts} experts that leaves two in a group"
        raise config.invalid("n_group", expected)
    fewest = -(-chosen.k // size)
    return groups, config.count("topk_group", 1, minimum=fewest, maximum=groups)


def experts(
    x: Node,
    route: Route,
    width: int,
    activation: Activation,
    layouts: Sequence[ExpertWeights],
    *,
    bias: bool = False,
) -> Node:
    """An MLP for each expert. A checkpoint may have any of `layouts`, the published first."""

    def any_of(choices: Sequence[Weight], *shape: int) -> Weight:
        other = any_of(choices[1:], *shape) if choices[1:] else None
        return replace(choices[0], shape=shape, experts=route.logits.width, alternative=other)

    def projection(x: Node, part: int, width: int) -> Node:
        matrix = any_of([layout.matrices[part] for layout in layouts], width, x.width)
        biases = any_of([layout.biases[part] for layout in layouts], width) if bias else None
        return Linear(x, matrix, biases, route)

    if len(layouts[0].matrices) == len(GLU_PARTS):
        inner: Node = Glu(projection(x, 0, width), projection(x, 1, width), activation)
    else:
        inner = Activate(projection(x, 0, width), activation)
    return Combine(projection(inner, -1, x.width), route)


def with_gated_shared_expert(config: Config, *, published_stacked: bool) -> Block:
    """Qwen's routed experts, plus one that every token takes, at a weight of its own."""
    num_experts, k = routing(config)
    width = config.count("moe_intermediate_size", 512)
    shared_width = config.count("shared_expert_intermediate_size", 512)
    activation = common.activation(config)

    def block(x: Node, name: str, layer: int) -> Node:
        name, shared = f"{name}.mlp", f"{name}.mlp.shared_expert"
        logits, weight = linear(x, f"{name}.gate", num_experts), linear(x, f"{shared}_gate", 1)
        gate, up = (linear(x, f"{shared}.{part}", shared_width) for part in GLU_PARTS[:2])
        # Weighed before the last matrix, whose result can then go straight into the sum.
        inner = Multiply(Glu(gate, up, activation), Activate(weight, SIGMOID))
        layouts = [separate(f"{name}.experts"), stacked(f"{name}.experts", width)]
        route = Route(logits, k, config.flag("norm_topk_prob", True))
        routed = experts(x, route, width, activation, layouts[:: -1 if published_stacked else 1])
        return Add(routed, linear(inner, f"{shared}.down_proj", x.width))

    return block


def router(x: Node, name: str, config: Config, scoring: Scoring = "sigmoid") -> Route:
    """DeepSeek's router: scores, a bias for the choice, and groups. Or a plain softmax."""
    chosen = routing(config, count_key="n_routed_experts")
    num_groups, top_groups = expert_groups(config, chosen)
    plain = Route(
        linear(x, name, chosen.num_experts),
        chosen.k,
        config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1),
    )
    if scoring == "softmax":
        if top_groups < num_groups:
            raise config.invalid("topk_group", f"all the {num_groups} groups, in this family")
        return plain
    return replace(
        plain,
        scoring=scoring,
        eps=1e-20,
        choice_bias=Weight(f"{name}.e_score_correction_bias", (chosen.num_experts,)),
        num_groups=num_groups,
        top_groups=top_groups,
    )


def with_shared_experts(
    config: Config,
    *,
    scoring: Scoring = "sigmoid",
    listed: bool = False,
    parts: Sequence[str] = GLU_PARTS,
    activation: Activation | None = None,
    by_token: bool = False,
) -> Block:
    """DeepSeek's routed experts, plus an MLP that every token takes.

    The first layers have a plain MLP instead, or with `listed` those that `mlp_layer_types` names.
    A draft head's layer, which comes after the last, has experts. With `by_token`, a table names
    each token's experts, and the router only weighs them.
    """
    common.require(config, scoring_func=scoring, moe_layer_freq=1)
    if scoring != "softmax":
        common.require(config, topk_method="noaux_tc")
    width = config.count("moe_intermediate_size")
    activation = activation or common.activation(config)
    shared_width = width * config.count("n_shared_experts", 1, minimum=0)
    num_dense, layers = config.count("first_k_dense_replace", 0, minimum=0), common.layers(config)

    def mixture(x: Node, name: str, layer: int) -> Node:
        name = f"{name}.mlp"
        layouts = [separate(f"{name}.experts", parts), stacked(f"{name}.experts", width)]
        route = router(x, f"{name}.gate", config, scoring)
        if by_token:
            shape = config.count("vocab_size"), route.k
            table = Weight(f"{name}.gate.tid2eid", shape, below=route.width)
            route = replace(route, choice_bias=None, table=table)
        routed = experts(x, route, width, activation, layouts)
        if not shared_width:
            return routed
        return Add(routed, common.glu(x, f"{name}.shared_experts", shared_width, activation))

    dense = common.gated_mlp(config, function=activation)

    def by_number(x: Node, name: str, layer: int) -> Node:
        return (dense if layer < num_dense else mixture)(x, name, layer)

    if not (listed and config.has("mlp_layer_types")):
        return by_number
    by_list = common.by_layer_type(config, {DENSE: dense, SPARSE: mixture}, None, "mlp_layer_types")
    return lambda x, name, layer: (by_list if layer in layers else mixture)(x, name, layer)


def draft_layers(config: Config) -> list[str]:
    """Patterns for the tensors of MTP heads, which DeepSeek and GLM store as further layers."""
    key = spelling(config, "num_nextn_predict_layers", "num_mtp_layers")
    first, count = len(common.layers(config)), config.count(key, 1, minimum=0, maximum=MAX_LAYERS)
    return [f"model.layers.{first + each}.*" for each in range(count)]
