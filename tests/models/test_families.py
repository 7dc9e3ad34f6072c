"""Each family against transformers, on every set of kernels."""

import functools

import pytest
import torch

from tests.support.checkpoints import (
    edit_config,
    random_model,
    random_tokens,
    reference_logprobs,
    save,
)
from tests.support.running import ALL_KERNELS, all_logprobs, start

TOLERANCE = 2e-4  # on any logprob, in float32
PROMPT = random_tokens(70)

SHORT = {"original_max_position_embeddings": 64, "rope_theta": 1000.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **SHORT}
LATE_WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 1000.0} | parameters}


VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1, "head_dim": 48}),
    "llama-no-sharing": ("llama", {"num_key_value_heads": 6, "rms_norm_eps": 0.01}),
    "llama-rope-linear": ("llama", rope(rope_type="linear", factor=4.0)),
    "llama-rope-llama3": ("llama", rope(**LLAMA3, **SHORT)),
    "llama-rope-yarn": ("llama", rope(**YARN)),
    "llama-rope-yarn-tuned": (
        "llama",
        rope(**YARN, truncate=False, beta_fast=4.0, beta_slow=0.5, attention_factor=1.3),
    ),
    "llama-rope-proportional": ("llama", rope(rope_type="proportional", partial_rotary_factor=0.5)),
    "mistral": ("mistral", {"sliding_window": 20}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2-windows": ("qwen2", LATE_WINDOWS),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-windows-biased": ("qwen3", {"head_dim": 24, "attention_bias": True, **LATE_WINDOWS}),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(variant):
        family, settings = VARIANTS[variant]
        model = random_model(family, **settings)
        return model, save(model, tmp_path_factory.mktemp(variant))

    return make


def errors(model, folder, **settings):
    """Over a prompt in chunks and then single tokens."""
    llm = start(folder, max_num_batched_tokens=32, **settings)
    tokens, ours = all_logprobs(llm, PROMPT, new=6)
    return (ours - reference_logprobs(model, tokens[:-1])).abs()


@pytest.mark.parametrize("kernels", ALL_KERNELS, indirect=True)
@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_transformers(variant, kernels, checkpoint):
    assert errors(*checkpoint(variant), **kernels).max() < TOLERANCE


@pytest.mark.parametrize("kernels", ALL_KERNELS, indirect=True)
@pytest.mark.parametrize(("dtype", "mean_error"), [("bfloat16", 0.04), ("float16", 0.005)])
def test_16_bit_types_stay_within_their_rounding(dtype, mean_error, kernels, checkpoint):
    found = errors(*checkpoint("qwen3-windows-biased"), dtype=dtype, **kernels)
    assert TOLERANCE < found.mean() < mean_error


@pytest.mark.parametrize("kernels", ALL_KERNELS, indirect=True)
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_files_widen_exactly(stored, kernels, tmp_path):
    save(random_model("qwen2").to(stored), tmp_path, max_shard_size="50KB")
    model = random_model("qwen2")
    for weight in model.parameters():
        weight.data = weight.data.to(stored).float()
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert errors(model, tmp_path, **kernels).max() < TOLERANCE


@pytest.mark.parametrize("kernels", ALL_KERNELS, indirect=True)
def test_wide_layers_and_a_context_of_several_segments(kernels, tmp_path):
    sizes = {"hidden_size": 288, "intermediate_size": 600, "num_hidden_layers": 2}
    model = random_model("qwen2", **sizes, **LATE_WINDOWS | {"sliding_window": 300})
    tokens, ours = all_logprobs(start(save(model, tmp_path), **kernels), random_tokens(600), new=3)
    assert (ours - reference_logprobs(model, tokens[:-1])).abs().max() < 5 * TOLERANCE


@pytest.mark.parametrize("variant", [name for name in VARIANTS if "rope" in name])
def test_the_published_spelling_of_rope(variant, tmp_path):
    family, settings = VARIANTS[variant]
    model, scaling = random_model(family, **settings), dict(settings["rope_parameters"])
    scaling["type"] = scaling.pop("rope_type")
    theta = scaling.pop("rope_theta")
    save(model, tmp_path)
    edit_config(tmp_path, drop=["rope_parameters"], rope_theta=theta, rope_scaling=scaling)
    assert errors(model, tmp_path).max() < TOLERANCE


def test_qwen_windows_follow_the_published_keys(tmp_path):
    for used in (True, False):
        model = random_model("qwen2", **LATE_WINDOWS | {"use_sliding_window": used})
        edit_config(save(model, tmp_path), drop=["layer_types"], sliding_window=20)
        assert errors(model, tmp_path).max() < TOLERANCE


# The tests above would notice a missing feature: without it, transformers is far from stoker.


@pytest.mark.parametrize(
    ("variant", "part", "attribute", "nothing"),
    [
        ("qwen3", "self_attn", "q_norm", torch.nn.Identity()),
        ("qwen3", "self_attn", "k_norm", torch.nn.Identity()),
        ("qwen2", "q_proj", "bias", None),
        ("qwen2", "k_proj", "bias", None),
        ("qwen2", "v_proj", "bias", None),
        ("llama-tied-biased", "o_proj", "bias", None),
        ("llama-tied-biased", "gate_proj", "bias", None),
        ("llama-tied-biased", "down_proj", "bias", None),
        ("llama-rope-yarn", "rotary_emb", "attention_scaling", 1.0),
    ],
)
def test_a_part_left_out_is_noticed(variant, part, attribute, nothing, checkpoint):
    family, settings = VARIANTS[variant]
    crippled = random_model(family, **settings)
    for name, module in crippled.named_modules():
        if name.endswith(part):
            setattr(module, attribute, nothing)
    assert errors(crippled, checkpoint(variant)[1]).max() > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("mistral", {"sliding_window": 21}),
        ("qwen2-windows", {"max_window_layers": 2}),
        ("llama-no-sharing", {"rms_norm_eps": 1e-6}),
        *((name, rope(rope_type="default")) for name in VARIANTS if "rope" in name),
    ],
)
def test_a_setting_ignored_is_noticed(variant, change, checkpoint):
    family, settings = VARIANTS[variant]
    other = random_model(family, **settings | change)
    assert errors(other, checkpoint(variant)[1]).max() > 100 * TOLERANCE
