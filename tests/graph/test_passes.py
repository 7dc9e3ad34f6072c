import itertools
import random
from collections import Counter

import pytest

from stoker.checkpoint.config import Config
from stoker.contracts.batch import LOGITS
from stoker.contracts.cache import FULL, RECURRENT, attention_cache
from stoker.graph.cache_layout import lay_out_pages
from stoker.graph.fuse import FusedLinear, fuse_linears
from stoker.graph.ops import (
    Attention,
    Embed,
    Graph,
    Linear,
    Node,
    RopeTable,
    Select,
    Weight,
    ancestry,
)
from stoker.graph.pipeline_parallel import possible_cuts
from stoker.graph.select import select_outputs
from stoker.models import build_graph
from tests.support.checkpoints import SIZES

GRAPH = select_outputs(build_graph(Config({"model_type": "llama", **SIZES})))


def test_a_layer_is_four_matrix_passes_and_attention():
    steps = fuse_linears(GRAPH)
    kinds = [type(step) for step in steps if not isinstance(step, Embed | RopeTable | Select)]
    assert kinds == [FusedLinear, Attention, FusedLinear, FusedLinear, FusedLinear] * 3 + [
        FusedLinear
    ]


def test_only_output_rows_pass_the_last_attention():
    for_all = ancestry(node.x for node in GRAPH.nodes if isinstance(node, Select))
    later = [n.weight.name for n in GRAPH.nodes if isinstance(n, Linear) and n not in for_all]
    assert [name.split(".")[-2] for name in later] == [
        *("o_proj", "gate_proj", "up_proj", "down_proj", "lm_head")
    ]


def stack(layers):
    x, sizes = Embed(Weight("table", (4, 2))), {}
    for window, size in layers:
        x = Attention(x, x, x, RopeTable((1.0,)), 2, 1.0, window)
        sizes[x] = size
    return lay_out_pages(Graph({LOGITS: x}, 16), sizes.get), sizes


@pytest.mark.parametrize("seed", range(30))
def test_layers_of_a_group_share_a_window_and_never_overlap(seed):
    rng = random.Random(seed)
    kinds = [(rng.choice([None, 8, 32]), rng.choice([64, 128, 192])) for _ in range(3)]
    layout, sizes = stack(rng.choices(kinds, k=rng.randint(1, 40)))
    for layer, (group, offset) in layout.locations.items():
        assert layout.groups[group] == layer.cache
        assert offset + sizes[layer] <= layout.page_bytes
    in_order = sorted(layout.locations.items(), key=lambda item: item[1])
    for (layer, place), (_, following) in itertools.pairwise(in_order):
        assert following.group > place.group or following.offset >= place.offset + sizes[layer]


def test_pages_waste_nothing_on_common_layouts():
    assert stack([(None, 100)] * 28)[0].groups == (FULL,)
    layout, _ = stack(([(1024, 200)] * 5 + [(None, 100)]) * 10)
    assert layout.page_bytes == 1000
    assert Counter(layout.groups) == {attention_cache(1024): 10, FULL: 1}


def test_an_indexers_keys_share_the_pages_of_its_layer():
    layout, _ = stack([(None, 128), (None, 576)] * 61)
    assert (layout.groups, layout.page_bytes) == ((FULL,), 61 * (128 + 576))


def test_large_windows_do_not_leave_full_pages_empty():
    """DeepSeek-V4's sizes, in which the rows that wait to be pooled dwarf the entries."""
    sparse = [(128, 512), (8, 2112), (8, 576), (None, 128), (None, 32)]
    layout, _ = stack([*sparse, (128, 512), (128, 1088), (None, 32)] * 20)
    assert layout.groups.count(FULL) * layout.page_bytes < 1.2 * 20 * (128 + 32 + 32)


class Recurrence(Node):
    """An op that no pass has heard of."""

    mixes_tokens = True
    cache = RECURRENT

    x: Node


@pytest.mark.parametrize("has_attention", [True, False])
def test_passes_follow_the_traits_of_an_op(has_attention):
    x = Embed(Weight("table", (4, 2)))
    first = Attention(x, x, x, None, 2, 1.0) if has_attention else Recurrence(x)
    last = Recurrence(Linear(first, Weight("inner", (2, 2))))
    graph = select_outputs(Graph({LOGITS: Linear(last, Weight("head", (4, 2)))}, 16))
    assert [node.x for node in graph.of_type(Select)] == [last]
    assert lay_out_pages(graph, lambda layer: 8).groups == (FULL,) * has_attention
    assert len(possible_cuts(graph)) == 1
