"""Whole tiny models on a GPU against transformers, through the kernels and in plain torch."""

import pytest

from tests.formats import models as formats
from tests.formats.test_stored import CASES
from tests.models.variants import LONG_TAIL, TOLERANCE, VARIANTS, errors, is_sampled
from tests.support.checkpoints import random_tokens, reference_logprobs
from tests.support.running import all_logprobs, start
from tests.support.tiers import full, slow

EVERY_OP = ["gpt-oss", "gemma4-text-everything", "gpt2"]
# The rest differ from these only in constants, or in how the checkpoint is read.
FAMILIES = [*EVERY_OP, "llama-tied-biased", "mistral", "qwen2", "qwen3", "qwen3-moe", "mixtral"]
FAMILIES += ["gemma3", "qwen3.5-moe", "nemotron-h-latent", "lfm3"]
FORMATS = ["fp8", "w8a8", "gptq-desc-act", "nf4", "gpt-oss-mxfp4", "mixtral-awq"]
FORMATS += ["nvfp4", "embeddings-and-head", "one-of-each-fused-pair"]


def cases(gpu, names, usual=(), sampled=()):
    """The interpreter takes seconds for a step, so CI has only some of its cases."""

    def marks(name):
        if name in usual:
            return []
        return slow if (gpu == "plain" and is_sampled(name)) or name in sampled else full

    return [pytest.param(gpu, name, marks=marks(name)) for name in names]


def short_errors(model, folder, **settings):
    """Past a page and a window, and no further: the interpreter is slow."""
    tokens, ours = all_logprobs(start(folder, **settings), random_tokens(22), new=2)
    return (ours - reference_logprobs(model, tokens[:-1])).abs()


@pytest.mark.parametrize(
    ("gpu", "variant"),
    [
        *cases("plain", VARIANTS, FAMILIES),
        *cases("triton", [name for name in LONG_TAIL if "tuned" not in name]),
        *cases("triton", ["qwen3-next", "lfm2-moe", "granite", "kimi-linear"]),
        *cases("triton", ["qwen4", "qwen4-moe", "glm5-next"]),
        *cases("triton", FAMILIES, sampled=["qwen3", "gpt-oss", "gpt2"]),
    ],
    indirect=["gpu"],
)
def test_families(gpu, variant, checkpoint, request):
    measure = short_errors if "triton" in request.node.name else errors
    assert measure(*checkpoint(variant), **gpu).max() < TOLERANCE


@pytest.mark.parametrize(
    ("gpu", "case"),
    [
        *cases("plain", CASES, FORMATS),
        *cases("triton", FORMATS, sampled=["one-of-each-fused-pair"]),
    ],
    indirect=["gpu"],
)
def test_stored_formats(gpu, case, quantized):
    family, writer, options = CASES[case]
    try:
        folder, twin = quantized(family, writer, **options)
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} writes this format")
    assert short_errors(formats.reference(twin), folder, **gpu).max() < 3e-4


@pytest.mark.parametrize(
    ("gpu", "quantization"),
    [
        *cases("plain", ["bitsandbytes", "fp8", "int8", "int6", "int4"], ["fp8", "int4"]),
        *cases("triton", ["int4"]),
    ],
    indirect=["gpu"],
)
def test_quantising_on_the_device_is_as_on_the_host(gpu, quantization, checkpoint):
    _, folder = checkpoint("qwen3-moe")
    ours, plain = (
        all_logprobs(start(folder, quantization=quantization, **each), random_tokens(23))[1]
        for each in (gpu, {"backend": "torch", "threads": 1})
    )
    assert (ours - plain).abs().median() < 1e-3  # a GPU may round a few codes the other way


@pytest.mark.parametrize("gpu", ["plain", pytest.param("triton", marks=full)], indirect=True)
@pytest.mark.parametrize(
    ("variant", "settings", "mean_error"),
    [
        ("qwen3-windows-biased", {"dtype": "bfloat16"}, 0.04),
        ("qwen3-windows-biased", {"dtype": "float16", "batch_invariant": True}, 0.005),
        ("qwen3-windows-biased", {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}, 0.15),
        ("qwen3.5", {"dtype": "bfloat16"}, 0.1),  # transformers in bfloat16 is off by 0.046
        ("granite-tuned", {"dtype": "float16", "batch_invariant": True}, 0.005),
    ],
)
def test_narrow_types_stay_within_their_rounding(gpu, variant, settings, mean_error, checkpoint):
    found = short_errors(*checkpoint(variant), **gpu, **settings)
    assert TOLERANCE < found.mean() < mean_error
