"""The families with several residual streams: their published files, and what they refuse."""

import json
import re

import pytest
import torch

from stoker import StartError
from stoker.graph.ops import AllGather, AllReduce
from stoker.graph.shard import ParallelLayout, shard
from tests.distributed.test_passes import assert_alike, plan
from tests.models.variants import TOLERANCE, YARN, errors, rope
from tests.support.checkpoints import (
    HEAVY,
    SLIDING,
    SPARSE,
    auto_class,
    edit_config,
    random_model,
    rewrite_tensors,
    save,
)
from tests.support.quantized import WRITERS, Writer, mxfp4, quantize
from tests.support.running import start
from tests.support.tiers import full, slow

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "scale_fmt": "ue8m0"}
FP8 |= {"weight_block_size": [128, 128]}


def with_deepseeks_names(tensors):
    """transformers turns most of its names back as it saves, but not these."""
    rest = {
        "model.": "",
        "embed_tokens": "embed",
        "hc_head.hc": "hc_head",
        "attn.norm": "attn.kv_norm",
    }
    pattern = "|".join(map(re.escape, rest))
    return {re.sub(pattern, lambda x: rest[x[0]], name): x for name, x in tensors.items()}


def edit_text_config(folder, *, drop=(), **changes):
    text = json.loads((folder / "config.json").read_text()).get("text_config")
    if text is None:
        return edit_config(folder, drop=drop, **changes)
    return edit_config(folder, text_config={k: text[k] for k in text.keys() - drop} | changes)


def test_deepseek_v4_as_it_is_published(tmp_path):
    """Its heavy groups have their real size here, so the prompt completes none."""
    layers = {"layer_types": [SLIDING, SPARSE, HEAVY], "compress_rates": None}
    model = random_model("deepseek_v4", **layers, **rope(**YARN), compress_rope_theta=900.0)
    head = {"mtp.0.enorm.weight": torch.ones(72)}
    rewrite_tensors(save(model, tmp_path), lambda tensors: with_deepseeks_names(tensors) | head)
    edit_config(
        tmp_path,
        drop=[*layers, "mlp_layer_types", "rope_parameters", "partial_rotary_factor"],
        compress_ratios=[0, 4, 128, 0],
        num_hash_layers=1,
        rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
    )
    assert errors(model, tmp_path).max() < TOLERANCE
    assert len(start(tmp_path, runner="pooling").embed(["text"])[0].outputs.embedding) == 72


@pytest.mark.parametrize("variant", ["deepseek-v4", pytest.param("glm5-next", marks=slow)])
def test_the_names_that_transformers_has_in_memory(variant, editable):
    model, folder = editable(variant)
    assert errors(model, rewrite_tensors(folder, lambda _: model.state_dict())).max() < TOLERANCE


def test_glm_as_it_is_published(editable):
    model, folder = editable("glm5-next")
    linear = {"head_dim": 20, "num_heads": 3, "gate_lower_bound": None}
    drop = ["linear_head_dim", "linear_num_heads", "linear_lower_bound"]
    edit_text_config(folder, drop=drop, linear_attn_config=linear)
    assert errors(model, folder).max() < TOLERANCE
    edit_text_config(folder, linear_attn_config=linear | {"safe_gate": False})
    assert errors(model, folder).max() > 100 * TOLERANCE


def deepseeks_format(experts):
    """FP8 whose scales are powers of two, and experts as that says. transformers decodes them."""

    def decoded(codes, scales):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)

    def encode(matrix):
        if matrix.shape not in ((384, 256), (256, 384)):  # the shapes of experts alone
            blocks = matrix.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            scales = (blocks.abs().amax((1, 3)) / 448).log2().ceil().exp2()
            codes = (blocks / scales[:, None, :, None]).view_as(matrix).to(torch.float8_e4m3fn)
        elif experts == "NVFP4":
            return WRITERS["modelopt-nvfp4"].encode(matrix)
        else:
            parts, _ = mxfp4().encode(matrix)
            codes = parts["weight_blocks"].flatten(1).view(torch.int8)
            scales = parts["weight_scales"].view(torch.float8_e8m0fnu)
        parts = {"weight": codes, "scale": scales.to(torch.float8_e8m0fnu)}
        return parts, decoded(*parts.values())

    return Writer(FP8 | ({"moe_quant_algo": experts} if experts == "NVFP4" else {}), encode)


@pytest.mark.parametrize(
    ("experts", "settings"),
    [
        pytest.param("MXFP4", {}, marks=slow),
        pytest.param("NVFP4", {}, marks=slow),
        pytest.param("MXFP4", {"backend": "torch"}, marks=full),
        pytest.param("MXFP4", {"tensor_parallel_size": 2}, marks=full),
    ],
)
def test_deepseek_v4s_formats(experts, settings, tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 128, "q_lora_rank": 128}
    sizes |= {"o_lora_rank": 128} | dict.fromkeys(
        ["intermediate_size", "moe_intermediate_size"], 384
    )
    folder = save(random_model("deepseek_v4", **sizes), tmp_path / "model")
    twin = quantize(folder, deepseeks_format(experts), only=r"\.attn\.w|experts\.")
    edit_config(rewrite_tensors(folder, with_deepseeks_names), expert_dtype="fp4")
    reference = auto_class("deepseek_v4").from_pretrained(twin, **EAGER)
    assert errors(reference, folder, **settings).max() < 5e-4


@pytest.mark.parametrize("number", [-1, 5])
def test_a_table_that_names_no_expert(number, editable):
    name, (_, folder) = "model.layers.0.ffn.gate.tid2eid", editable("deepseek-v4")
    rewrite_tensors(folder, lambda x: x | {name: x[name].int().fill_(number)})
    with pytest.raises(StartError, match=f"{name} must have numbers from 0 to 4"):
        start(folder)


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("qwen4-moe", "ple_layer_ids", [1]),
        ("qwen4", "hc_count", 9),
        ("qwen4", "indexer_budget", 13),
        ("qwen4", "indexer_head_dim", 4),
        ("qwen4", "indexer_kv_heads", 2),
        ("glm5-next", "index_kpool_always_select_tail", False),
        ("glm5-next", "indexer_types", ["full", "shared", "full"]),
        ("glm5-next", "linear_lower_bound", 1),
        ("glm5-next", "hidden_act", "gelu"),
        ("deepseek-v4", "o_groups", 4),
        ("deepseek-v4", "scoring_func", "softmax"),
        ("deepseek-v4", "mlp_bias", True),
    ],
)
def test_a_key_is_refused_by_name(variant, key, value, editable):
    _, folder = editable(variant)
    edit_text_config(folder, **{key: value})
    with pytest.raises(StartError, match=f"{key} must be"):
        start(folder)


@pytest.mark.parametrize("variant", ["deepseek-v4", pytest.param("deepseek-v4-tuned", marks=full)])
def test_ranks_whose_heads_are_not_whole_groups_of_the_output(variant, checkpoint):
    layouts = ParallelLayout(3), ParallelLayout(4), ParallelLayout(2, 3, by_expert=True)
    assert_alike(plan(checkpoint(variant)[1]), *layouts)


@pytest.mark.parametrize("variant", ["qwen4-moe", "glm5-next", "deepseek-v4"])
def test_ranks_meet_once_a_block(variant, checkpoint):
    """The embeddings take one more sum, and the head is gathered."""
    [rank] = shard(plan(checkpoint(variant)[1]).decoder.spec, ParallelLayout(2), [0])
    assert [len(rank.graph.of_type(kind)) for kind in (AllReduce, AllGather)] == [7, 1]
