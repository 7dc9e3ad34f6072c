"""The families that are options on shared parts: their bits, adapters, formats and own quirks."""

import json

import pytest
import torch

from stoker import SamplingParams
from stoker.engine.spec_decode import speculator
from tests.models.test_hybrid_bits import PROMPTS, bits
from tests.models.variants import LONG_TAIL, TOLERANCE, errors
from tests.support.checkpoints import (
    auto_class,
    edit_config,
    random_model,
    reference_logprobs,
    rewrite_tensors,
    save,
)
from tests.support.internals import stats_of
from tests.support.quantized import PACKABLE, quantize
from tests.support.running import all_logprobs, generate, start
from tests.support.tiers import full, slow

PUBLISHED = [name for name in LONG_TAIL if "tuned" not in name and "window" not in name]
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def in_ci(*chosen):
    return [pytest.param(name, marks=slow if name in chosen else full) for name in PUBLISHED]


@pytest.mark.parametrize("variant", in_ci("gemma2", "llama4"))
def test_the_same_bits_in_any_batch_chunking_hit_and_drafts(variant, checkpoint, monkeypatch):
    monkeypatch.setattr(speculator, "_MARGIN", 0)  # so that drafts are made whatever they cost
    folder = checkpoint(variant)[1]
    params = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True, logprobs=5)
    settings = {"max_model_len": 128, "dtype": "bfloat16"}
    no_drafts = {"speculative_config": {"method": "none"}}
    alone = start(folder, enable_prefix_caching=False, threads=1, **no_drafts, **settings)
    expected = bits(generate(alone, [prompt], params)[0] for prompt in PROMPTS)

    itself = {"model": str(folder), "num_speculative_tokens": 3}
    busy = start(
        folder, max_num_batched_tokens=13, threads=3, speculative_config=itself, **settings
    )
    assert bits(generate(busy, PROMPTS, params)) == expected
    again = generate(busy, PROMPTS, params)
    assert bits(again) == expected
    assert all(result.num_cached_tokens for result in again)
    assert stats_of(busy).num_accepted_tokens


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=full)])
@pytest.mark.parametrize("variant", in_ci("llama4", "olmo2", "phi3"))
def test_an_adapter(variant, ranks, checkpoint, tmp_path):
    from tests.lora.adapters import Adapter, assert_matches

    model, folder = checkpoint(variant)
    has_experts = any(".experts." in name for name, _ in model.named_parameters())
    blocks = "self_attn" if has_experts else "self_attn|mlp"  # or peft would adapt the experts
    modules = rf"(?!.*(vis(ion|ual)|o_a_proj)).*({blocks})\.(\w+_proj\w*|c_fc)"
    adapter = Adapter(model, tmp_path / "adapter", target_modules=modules)
    llm = start(folder, enable_lora=True, tensor_parallel_size=ranks)
    assert_matches(llm, model, [adapter], 1e-3)


def format_cases():
    in_ci = [("llama4", "fp8-dynamic"), ("minimax-m2", "fp8"), ("phi3", "awq")]
    writers = ("fp8", "fp8-dynamic", "w4a16-asymmetric", "modelopt-nvfp4", "awq", "gptq-desc-act")
    cases = [(variant, writer) for variant in PUBLISHED for writer in (*writers, "nf4-nested")]
    return [pytest.param(*case, marks=slow if case in in_ci else full) for case in cases]


@pytest.mark.parametrize(("variant", "writer"), format_cases())
def test_a_stored_format(variant, writer, tmp_path):
    family, settings = LONG_TAIL[variant]
    widths = ("moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp")
    settings = settings | PACKABLE | dict.fromkeys(widths, 128)
    if family == "phi3":
        settings["rope_parameters"] = None
    folder = save(random_model(family, **settings), tmp_path / "model")
    twin = auto_class(family).from_pretrained(quantize(folder, writer), **EAGER)
    assert errors(twin, folder).max() < 5e-4


def test_longrope_goes_by_the_context_that_is_served(tmp_path, caplog):
    """transformers takes the short factors, as this prompt is within the original context."""
    model = random_model("phi3", **LONG_TAIL["phi3"][1] | {"original_max_position_embeddings": 64})
    folder = save(model, tmp_path)

    def error(**settings):
        tokens, ours = all_logprobs(start(folder, **settings), PROMPTS[1], new=3)
        return (ours - reference_logprobs(model, tokens[:-1])).abs().max()

    assert error(max_model_len=64) < TOLERANCE
    assert "LongRoPE" not in caplog.text
    assert error(max_model_len=65) > 100 * TOLERANCE
    assert "--max-model-len 64 takes those for short ones" in caplog.text


def test_the_first_name_of_longrope(editable):
    model, folder = editable("phi3")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    scaling = {"type": "su"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    top = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor")}
    edit_config(folder, drop=["rope_parameters"], rope_scaling=scaling, **top)
    assert errors(model, folder).max() < TOLERANCE


def test_layers_with_sizes_of_their_own(tmp_path):
    """Llama-Nemotron, from the layers of three Llamas. A block that gives zeros is as if absent."""
    shapes = [(3, 256), (1, 512), (6, 256)]  # heads in a group, and the MLP's width
    model, *others = (
        random_model("llama", num_key_value_heads=6 // group, intermediate_size=width)
        for group, width in shapes
    )
    for layer, other in enumerate(others, 1):
        model.model.layers[layer] = other.model.layers[layer]
    blocks = [
        {"attention": {"n_heads_in_group": group}, "ffn": {"ffn_mult": width / 50}}
        for group, width in shapes
    ]
    blocks[0]["ffn"] = blocks[2]["attention"] = {"no_op": True}
    absent = ("0.mlp", "0.post_attention", "2.self_attn", "2.input")

    def is_absent(name):
        return name.removeprefix("model.layers.").startswith(absent)

    for name, weight in model.named_parameters():
        if is_absent(name):
            torch.nn.init.zeros_(weight)
    save(model, tmp_path)
    rewrite_tensors(tmp_path, lambda x: {name: x[name] for name in x if not is_absent(name)})
    edit_config(tmp_path, model_type="nemotron-nas", block_configs=blocks, intermediate_size=None)
    assert errors(model, tmp_path).max() < TOLERANCE


@pytest.mark.parametrize("is_transposed", [False, True])
def test_qwen3_vls_stack_of_experts_either_way_round(is_transposed, editable):
    model, folder = editable("qwen3-vl-moe")
    stacks = {name: x for name, x in model.state_dict().items() if ".experts." in name}
    assert stacks
    stacks = {name: x.mT if is_transposed else x for name, x in stacks.items()}
    assert errors(model, rewrite_tensors(folder, lambda x: x | stacks)).max() < TOLERANCE


@slow
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=full)])
def test_qwen3_vls_fp8_is_transposed_with_its_scales(ranks, tmp_path):
    model = random_model("qwen3_vl_moe", **PACKABLE, moe_intermediate_size=384)
    twin = quantize(folder := save(model, tmp_path / "model"), "fp8", stacked=True)
    rewrite_tensors(folder, lambda x: x | {name: x[name].mT for name in x if ".experts." in name})
    reference = auto_class("qwen3_vl_moe").from_pretrained(twin, **EAGER)
    assert errors(reference, folder, tensor_parallel_size=ranks).max() < 5e-4


@pytest.mark.parametrize(
    ("variant", "changes", "tensor"),
    [
        ("qwen2", {"model_type": "mimo"}, "model.mtp_layers.0.input_proj.weight"),
        ("glm4-moe", {}, "model.layers.3.eh_proj.weight"),
        ("minimax-m2", {"num_mtp_modules": 2}, "model.layers.4.eh_proj.weight"),
    ],
)
def test_a_stored_draft_head_is_passed_over(variant, changes, tensor, editable):
    model, folder = editable(variant)
    edit_config(folder, **changes)
    rewrite_tensors(folder, lambda x: x | {tensor: x["model.norm.weight"]})
    assert errors(model, folder).max() < TOLERANCE
