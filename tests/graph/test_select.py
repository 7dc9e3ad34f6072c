"""Which rows each node is computed for, where there are experts and shared caches."""

import pytest

from stoker.checkpoint.config import Config
from stoker.contracts.batch import LOGITS
from stoker.graph.cache_layout import lay_out_pages
from stoker.graph.costs import attention_flops, flops_per_token, key_costs, mixer_flops
from stoker.graph.ops import (
    Add,
    Attention,
    Combine,
    Embed,
    Graph,
    Linear,
    Route,
    Select,
    Weight,
    ancestry,
)
from stoker.graph.select import select_outputs, select_queries
from stoker.models import build_graph
from tests.support.checkpoints import FAMILY_SETTINGS, GEMMA4_EDGE, GEMMA4_MOE, SIZES


def graph_of(family, **settings):
    return build_graph(
        Config({"model_type": family, **SIZES, **FAMILY_SETTINGS[family], **settings})
    )


def rows(graph):
    """For each node: whether it is for the outputs only, and whether it has k rows for each."""
    found = {}
    for node in graph.nodes:
        selected = {found[x][0] for x in node.inputs}
        routed = any(found[x][1] for x in node.inputs)
        assert len(selected) <= 1
        if isinstance(node, Select | Attention):
            assert selected == {False}
            assert not routed
        routed = isinstance(node, Route) or (routed and not isinstance(node, Combine))
        found[node] = isinstance(node, Select) or True in selected, routed
    return found


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt_oss", {}), ("gemma4_text", GEMMA4_EDGE | GEMMA4_MOE)]
)
def test_the_last_layer_routes_only_the_output_rows(family, settings):
    graph = select_outputs(graph_of(family, **settings))
    found = rows(graph)
    *earlier, last = (found[node][0] for node in graph.nodes if isinstance(node, Route))
    assert (any(earlier), last, found[graph.logits]) == (False, True, (True, False))


def test_a_route_from_before_the_last_attention_is_taken_again():
    x = Embed(Weight("table", (4, 2)))
    route = Route(Linear(x, Weight("router", (3, 2))), 2, renormalise=True)
    early = Linear(x, Weight("early", (2, 2), experts=3), route=route)
    mixed = Combine(early, route)
    attended = Attention(mixed, mixed, mixed, None, 2, 1.0)
    late = Linear(attended, Weight("late", (2, 2), experts=3), route=route)
    graph = select_outputs(Graph({LOGITS: Combine(Add(early, late), route)}, 16))
    assert rows(graph)[graph.logits] == (True, False)
    assert sum(isinstance(node, Route) for node in graph.nodes) == 2


def test_a_borrowed_cache_keeps_its_owner_and_takes_no_pages():
    graph = select_outputs(graph_of("gemma4_text", **GEMMA4_EDGE))
    layers = graph.of_type(Attention)
    assert [layers.index(layer.owner) for layer in layers] == [0, 1, 2, 3, 3, 2]
    assert not any(isinstance(node, Select) for node in ancestry(layers))
    assert list(lay_out_pages(graph, lambda layer: 1).locations.keys() - layers[:4]) == []


def test_a_prompt_goes_only_as_far_as_the_last_cache_that_it_writes():
    whole = select_outputs(graph_of("gemma4_text", **GEMMA4_EDGE))
    graph = select_queries(whole)
    layers = graph.of_type(Attention)
    assert [layers.index(layer.owner) for layer in layers] == [0, 1, 2, 3, 3, 2]
    for_all = ancestry(node.x for node in graph.of_type(Select))
    assert [layer in for_all for layer in layers] == [True] * 3 + [False] * 3
    assert not any(isinstance(node, Select) for node in for_all)
    assert layers[3].keys.x in for_all
    assert set(graph.weights) == set(whole.weights)
    assert flops_per_token(graph) < 0.7 * flops_per_token(whole)


def test_the_work_of_attention_is_that_of_the_keys_seen():
    graph = select_outputs(graph_of("gemma4_text", **GEMMA4_EDGE))
    work = [
        4 * layer.width * sum(min(seen, layer.window or seen) for seen in range(1, 101))
        for layer in graph.of_type(Attention)
    ]
    assert attention_flops(graph, 100) == sum(work)
    assert attention_flops(select_queries(graph), 100) == sum(work[:3])


def test_a_key_costs_a_prompt_nothing_in_the_layers_that_it_skips():
    graph = select_queries(select_outputs(graph_of("gemma4_text", **GEMMA4_EDGE)))
    flops = {window: each * flops_per_token(graph) for window, each in key_costs(graph).items()}
    assert flops == pytest.approx({20: 2 * 4 * 6 * 16, None: 4 * 6 * 32})


def test_the_work_of_recurrences():
    sizes = {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    graph = graph_of("qwen3_next", linear_num_key_heads=2, **layers, **sizes)
    assert mixer_flops(graph, 100) - attention_flops(graph, 100) == 100 * 3 * 6 * 4 * 8 * 12


def test_the_work_of_chunks_and_of_latents():
    chunks = graph_of("llama4_text", num_hidden_layers=1)
    assert attention_flops(chunks, 100) == 4 * 6 * 16 * sum(n % 24 + 1 for n in range(100))
    latents = graph_of("deepseek_v3", num_hidden_layers=1)
    assert attention_flops(latents, 100) == 2 * 6 * (36 + 6 + 36) * sum(range(101))
    assert flops_per_token(latents) == 2 * (72 * (28 + 36 + 6) + 6 * (28 * (18 + 6) + 18 * 36))
