"""A graph as a flat list of fused instructions, and running them once they are bound."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stoker.backends.torch.inputs import Inputs
from stoker.graph.fuse import FusedLinear, fuse_linears
from stoker.graph.lora import is_adapter_route
from stoker.graph.ops import (
    Add,
    Attention,
    Compress,
    Graph,
    Node,
    Norm,
    Pool,
    Recurrence,
    Select,
    ancestry,
)
from stoker.graph.spec import ModelSpec


@dataclass(frozen=True, eq=False)
class NormOfSum:
    """A residual sum and the norm that follows it, as one instruction."""

    add: Add
    norm: Norm


# Here a `FusedLinear` has neither a norm nor a residual: on a GPU, those two go together.
Instruction = Node | FusedLinear | NormOfSum


def reads(instruction: Instruction) -> list[Node]:
    match instruction:
        case NormOfSum(add):
            return [add.left, add.right]
        case FusedLinear(x=x, linears=[first, *_]):
            return [x, first.route] if first.route else [x]
        case Attention(borrows=owner):  # of which it reads the cache, and no rows
            return [x for x in instruction.inputs if x is not owner]
    return instruction.inputs


def writes(instruction: Instruction) -> list[Node]:
    match instruction:
        case NormOfSum(add, norm):
            return [norm, add]
        case FusedLinear(results=results):
            return results
    return [instruction]


def lower(spec: ModelSpec) -> list[Instruction]:
    """The graph's fused instructions, in order of execution."""
    plain: dict[Instruction, None] = {}  # in order, and each norm once
    for node in fuse_linears(spec.graph, spec.quantizations):
        if isinstance(node, Node):
            plain[node] = None
            continue
        product = replace(node, x=node.norm or node.x, norm=None, residual=None)
        parts: list[Instruction] = [node.norm, product] if node.norm else [product]
        if node.residual:
            parts[-1:] = [replace(product, results=list(node.linears)), *node.results]
        plain |= dict.fromkeys(parts)

    first_readers = {x: each for each in reversed(plain) for x in reads(each)}
    fused = {
        norm: NormOfSum(add, norm)
        for add, norm in first_readers.items()
        if isinstance(add, Add) and isinstance(norm, Norm)
    }
    gone = {each.add for each in fused.values()}
    return [
        fused.get(each, each) if isinstance(each, Norm) else each
        for each in plain
        if each not in gone
    ]


def split_head(
    graph: Graph, instructions: list[Instruction]
) -> tuple[list[Instruction], list[Instruction]]:
    """The body, and the head: the last product before the logits, and all that depends on it.

    Its adapters go with it, from their route on.
    """
    before = set(ancestry([graph.logits] if graph.logits else []))
    products = (each for each in reversed(instructions) if isinstance(each, FusedLinear))
    products = (each for each in products if not before.isdisjoint(each.results))
    product, route = next(products, None), None
    while product and is_adapter_route(product.linears[0].route):
        product, route = next(products), product.linears[0].route
    body: list[Instruction] = []
    head: list[Instruction] = []
    from_head: set[Node] = set()
    for each in instructions:
        if each is product or each is route or not from_head.isdisjoint(reads(each)):
            from_head.update(writes(each))
            head.append(each)
        else:
            body.append(each)
    return body, head


def selected_nodes(graph: Graph) -> set[Node]:
    """Those that have a row for each output, and not for each token."""
    found: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node, Select | Pool) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def peak_width(instructions: list[Instruction]) -> int:
    """The most values for each token that are held at once."""
    repeats: dict[Node, int] = {}  # of what has a row for each of a token's experts

    def width(node: Node, instruction: Instruction) -> int:
        if isinstance(instruction, FusedLinear) and (route := instruction.linears[0].route):
            repeats[node] = route.k
        elif isinstance(instruction, Node) and instruction.is_columnwise:
            repeats[node] = repeats.get(instruction.inputs[0], 1)
        return node.width * repeats.get(node, 1)

    def inner(instruction: Instruction) -> Sequence[Node]:
        """What it holds only while it runs: products before their activation, or copied inputs."""
        if isinstance(instruction, FusedLinear) and instruction.activation:
            return instruction.linears
        is_latent = isinstance(instruction, Attention) and instruction.is_latent
        copies = is_latent or isinstance(instruction, Recurrence | Compress)
        return reads(instruction) if copies else []

    last_readers = {x: each for each in instructions for x in reads(each)}
    live: dict[Node, int] = {}
    peak = 0
    for each in instructions:
        live |= {node: width(node, each) for node in writes(each)}
        peak = max(peak, sum(live.values()) + sum(width(node, each) for node in inner(each)))
        live = {node: size for node, size in live.items() if last_readers.get(node) is not each}
    return peak


Values = dict[Node, Any]  # tensors of [rows, width], but for a route
Function = Callable[..., Any]  # of the step's `Inputs` and of what the instruction reads


class Call(NamedTuple):
    """An instruction that is bound to its op and its weights."""

    function: Function
    reads: list[Node]
    writes: list[Node]
    frees: list[Node]


def run(calls: Sequence[Call], inputs: Inputs | None, values: Values) -> Values:
    """Runs the calls in order, and leaves in `values` what later ones need."""
    for function, arguments, results, frees in calls:
        found = function(inputs, *[values[node] for node in arguments])
        values.update(zip(results, found if len(results) > 1 else [found], strict=True))
        for node in frees:
            del values[node]
    return values
