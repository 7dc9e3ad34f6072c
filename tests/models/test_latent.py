"""Latent attention beside the engine's other features, and its families' published spellings."""

import json
import sys

import numpy as np
import pytest
import torch

from stoker import StartError
from stoker.backends.torch.quantization import decode
from stoker.checkpoint.config import Config
from stoker.graph.ops import HeadLinear
from stoker.graph.shard import ParallelLayout, shard
from stoker.models import build_graph
from stoker.weights.binding import bind
from stoker.weights.dequantize import dequantize
from stoker.weights.online_quant import INT8, LINEAR5, LINEAR6, UNEVEN4
from tests.backends.forms import FORMS, random_matrix
from tests.distributed.test_passes import assert_alike, plan
from tests.models.variants import PROMPT, TOLERANCE, errors
from tests.support.checkpoints import (
    edit_config,
    random_model,
    random_tokens,
    reference_logprobs,
    rewrite_tensors,
    save,
)
from tests.support.quantized import packed
from tests.support.running import KERNELS, all_logprobs, start
from tests.support.tiers import full


def config_of(folder, **changes):
    return Config(json.loads((folder / "config.json").read_text()) | changes)


def test_only_the_latent_is_cached(checkpoint):
    graph = build_graph(config_of(checkpoint("deepseek-v3")[1]))
    assert [layer.cached_values() for layer in graph.mixers] == [16 * (36 + 6)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_heads_of_the_published_size_over_several_segments(kernels, tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192}
    sizes |= {"num_attention_heads": 20, "num_key_value_heads": 20, "num_hidden_layers": 1}
    model = random_model("glm4_moe_lite", **sizes)
    llm = start(save(model, tmp_path), **{"threads": 2} | kernels)
    tokens, ours = all_logprobs(llm, random_tokens(530), new=3)
    assert (ours - reference_logprobs(model, tokens[:-1])).abs().max() < TOLERANCE


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize("scale", [None, 0.004])
def test_an_8_bit_cache_rounds_both_parts_by_the_keys_scale(scale, kernels, tmp_path, monkeypatch):
    model = random_model("deepseek_v3", num_hidden_layers=1)
    name, factor = "model.layers.0.self_attn.k_scale", scale or 1
    stored = {name: torch.tensor(scale)} if scale else {}
    folder = rewrite_tensors(save(model, tmp_path), lambda tensors: tensors | stored)
    tokens, ours = all_logprobs(start(folder, kv_cache_dtype="fp8", **kernels), PROMPT, new=6)
    exact = reference_logprobs(model, tokens[:-1])

    layer = sys.modules[type(model).__module__].DeepseekV3Attention
    expand = layer.expand_kv

    def rounded(x):
        return (x / factor).clamp(-448, 448).to(torch.float8_e4m3fn).float() * factor

    monkeypatch.setattr(layer, "expand_kv", lambda self, *x: expand(self, *map(rounded, x)))
    expected = reference_logprobs(model, tokens[:-1])
    assert (ours - expected).abs().mean() < 0.1 * (expected - exact).abs().mean()


@pytest.mark.parametrize("name", FORMS)
def test_keys_stored_in_any_form_are_decoded(name):
    stored, values = random_matrix(FORMS[name], 5, 587, np.random.default_rng(0))
    np.testing.assert_allclose(dequantize(stored, FORMS[name], 587), values, rtol=1e-6, atol=1e-6)


def test_int4_gives_the_latent_and_its_values_the_most_bits(checkpoint):
    config = config_of(checkpoint("glm4-moe-lite")[1])
    graph = build_graph(config)
    forms = bind(graph, config, None, "int4").quantizations
    absorb, expand = (node.weight for node in graph.of_type(HeadLinear)[:2])
    first = {w.name.split(".")[-2]: form for w, form in forms.items() if ".layers.0." in w.name}
    assert forms[absorb] == first["q_a_proj"] == first["q_b_proj"] == first["o_proj"] == LINEAR5
    assert forms[expand] == first["kv_a_proj_with_mqa"] == LINEAR6
    assert first["up_proj"] == UNEVEN4


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_int8_rounds_each_heads_keys_after_turning_them(kernels, tmp_path):
    def rounded(matrix):
        return decode(packed(matrix.flatten(0, -2), INT8)).view(matrix.shape)

    folder = save(model := random_model("glm4_moe_lite", num_hidden_layers=2), tmp_path)
    for name, weight in model.named_parameters():
        if "kv_b_proj" in name:
            keys, values = weight.data.view(6, -1, 36).split([18, 20], 1)
            keys[:], values[:] = rounded(keys.mT).mT, rounded(values)
        elif weight.ndim > 1 and not name.endswith("gate.weight"):
            weight.data = rounded(weight.data)
    assert errors(model, folder, quantization="int8", **kernels).max() < 10 * TOLERANCE


@pytest.mark.parametrize("variant", ["deepseek-v3", pytest.param("mistral4", marks=full)])
def test_ranks_share_out_the_heads(variant, checkpoint):
    planned = plan(checkpoint(variant)[1])
    assert_alike(planned, ParallelLayout(4), ParallelLayout(3, 2, by_expert=True))
    ranks = shard(planned.decoder.spec, ParallelLayout(4), range(4))
    heads = [{node.weight.experts for node in each.graph.of_type(HeadLinear)} for each in ranks]
    assert heads == [{1}, {2}, {1}, {2}]


def test_kimi_k2_with_a_draft_layer_that_is_not_asked_for(editable):
    model, folder = editable("deepseek-v3")
    edit_config(folder, model_type="kimi_k2", scoring_func="sigmoid", topk_method="noaux_tc")
    rewrite_tensors(folder, lambda found: found | {"model.layers.3.enorm.weight": torch.ones(72)})
    assert errors(model, folder).max() < TOLERANCE


def test_kimi_k25_under_its_published_names(editable):
    model, folder = editable("kimi-k2.5")
    rewrite_tensors(folder, lambda x: {k.replace("l.blocks.", "l.layers."): x[k] for k in x})
    assert errors(model, folder).max() < TOLERANCE


def test_kimi_linear_as_it_is_published(editable):
    model, folder = editable("kimi-linear")
    linear = {"kda_layers": [1, 3], "full_attn_layers": [2], "head_dim": 20, "num_heads": 3}
    own = {"num_experts": 5, "num_experts_per_token": 3, "first_k_dense_replace": 1}
    usual = ["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads"]
    usual += ["num_local_experts", "num_experts_per_tok"]
    edit_config(folder, drop=usual, linear_attn_config=linear, mla_use_nope=True, **own)

    def respell(tensors):
        renamed = {k.replace("0.block_sparse_moe.", "0.mlp."): v for k, v in tensors.items()}
        return {k: v.flatten() if k.endswith("A_log") else v for k, v in renamed.items()}

    assert errors(model, rewrite_tensors(folder, respell)).max() < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("deepseek-v3", "scoring_func", "softmax"),
        ("deepseek-v3", "topk_method", "greedy"),
        ("deepseek-v3", "moe_layer_freq", 2),
        ("deepseek-v3", "num_key_value_heads", 2),
        ("deepseek-v3", "qk_rope_head_dim", 5),
        ("kimi-linear", "mla_use_nope", False),
        ("kimi-linear", "mla_use_output_gate", True),
        ("kimi-linear", "attn_res_block_size", 12),
    ],
)
def test_other_maths_is_refused_by_name(variant, key, value, checkpoint):
    with pytest.raises(StartError, match=key):
        build_graph(config_of(checkpoint(variant)[1], **{key: value}))
