"""`--quantization` on a checkpoint that is not quantised."""

import pytest
import torch

from stoker.backends.torch.quantization import decode
from stoker.checkpoint.config import Config
from stoker.models import build_graph
from stoker.weights.binding import bind
from stoker.weights.online_quant import POLICIES
from tests.formats.models import bound, errors, tiny
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.quantized import PROJECTIONS, WRITERS, Writer, quantize
from tests.support.quantized import packed as quantize_matrix
from tests.support.running import KERNELS, all_logprobs, start

ENDS = "embed_tokens|lm_head"


def reference_writer(form):
    return Writer({}, lambda matrix: ({}, decode(quantize_matrix(matrix, form))))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save(tiny("qwen3_moe"), tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module", params=POLICIES)
def policy_and_twin(request, tmp_path_factory):
    """NF4 is rounded by bitsandbytes, and the others by the reference."""
    name, policy = request.param, POLICIES[request.param]
    writer = WRITERS["nf4"] if name == "bitsandbytes" else reference_writer(policy.layers)
    folder = save(tiny("qwen3_moe"), tmp_path_factory.mktemp(name) / "model")
    if policy.shared_values:
        twin = quantize(folder, writer, f"^(?!.*v_proj).*({PROJECTIONS})")
        twin = quantize(twin, reference_writer(policy.shared_values), "v_proj")
    else:
        twin = quantize(folder, writer)
    return name, quantize(twin, reference_writer(policy.ends), ENDS) if policy.ends else twin


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_logprobs_match(policy_and_twin, kernels, plain):
    name, twin = policy_and_twin
    # Where two tries of a search all but tie, rounding decides. int4's own error is far larger.
    tolerance = 0.05 if POLICIES[name].layers.searched else 2e-3
    assert errors(plain, twin, quantization=name, **kernels).max() < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("family", ["gpt_oss", "gpt2"])
def test_backends_agree_on_short_groups_and_transposed_matrices(family, name, tmp_path):
    save(random_model(family, num_hidden_layers=2).bfloat16(), tmp_path)
    ours, theirs = (
        all_logprobs(start(tmp_path, quantization=name, backend=backend), random_tokens(20))[1]
        for backend in ("cpu", "torch")
    )
    assert (ours - theirs).abs().max() < (0.05 if POLICIES[name].layers.searched else 2e-3)


@pytest.mark.parametrize(
    ("name", "kind", "strategy"), [("fp8", "float", "channel"), ("int8", "int", "group")]
)
def test_the_reference_rounds_as_compressed_tensors_does(name, kind, strategy):
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize

    form, matrix = POLICIES[name].layers, torch.randn(50, 96)
    packed = quantize_matrix(matrix, form)
    args = QuantizationArgs(type=kind, strategy=strategy, group_size=form.group_size or None)
    assert torch.equal(decode(packed), fake_quantize(matrix, packed.scales.float(), None, args))
    largest = matrix.unflatten(1, (packed.scales.shape[1], -1)).abs().amax(-1)
    top = 448 if kind == "float" else 127
    assert torch.allclose(packed.scales.float() * top, largest, rtol=2**-8)


def test_the_search_beats_plain_rounding():
    torch.manual_seed(0)
    form, matrix = POLICIES["int4"].layers, torch.randn(64, 256)
    unsearched = type(form)(**vars(form) | {"searched": False})
    ours, plain = (
        (decode(quantize_matrix(matrix, each)) - matrix).square().unflatten(1, (-1, 32)).sum(-1)
        for each in (form, unsearched)
    )
    assert (ours <= 1.1 * plain).all()
    assert ours.sum() < 0.85 * plain.sum()


@pytest.mark.parametrize("name", POLICIES)
def test_zeros_and_short_groups_survive(name):
    form, matrix = POLICIES[name].layers, torch.randn(3, 77)
    matrix[1] = 0
    packed = quantize_matrix(matrix, form)
    assert not decode(packed)[1].any()
    assert (decode(packed) - matrix).norm() < 0.15 * matrix.norm()
    assert packed.codes.nbytes + packed.scales.nbytes == form.num_bytes(3, 77)


@pytest.mark.parametrize("name", POLICIES)
def test_routers_are_spared_and_the_ends_follow_the_policy(name, plain):
    binding = bound(plain, name)
    spared = {
        w.name for w in binding.graph.weights if w.shape[1:] and w not in binding.quantizations
    }
    ends = set() if name.startswith("int") else {"model.embed_tokens.weight", "lm_head.weight"}
    assert spared == {"model.layers.1.mlp.gate.weight", *ends}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3_5_moe", {"conv1d", "in_proj_a", "in_proj_b", "gate", "shared_expert_gate"}),
        ("nemotron_h", {"conv1d", "in_proj", "gate"}),
    ],
)
def test_a_hybrid_keeps_its_convolutions_decays_and_gates(family, expected):
    config = Config(tiny(family).config.to_dict())
    binding = bind(build_graph(config), config, None, "int4")
    spared = [w for w in binding.graph.weights if w.shape[1:] and w not in binding.quantizations]
    assert {weight.name.split(".")[-2] for weight in spared} == expected
    assert all(min(weight.shape) <= 8 for weight in spared)  # of Mamba's in_proj, only dt


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_gpt2_keeps_its_head(name, tmp_path):
    binding = bound(save(random_model("gpt2", num_hidden_layers=1), tmp_path), name)
    assert {weight.name.split(".")[1] for weight in binding.quantizations} == {"h"}


@pytest.mark.parametrize(
    ("writer", "wanted", "description"),
    [
        ("awq", "awq", "AWQ"),
        ("nf4", "bitsandbytes", "NF4"),
        ("w8a8", "compressed-tensors", "W8A8"),
        ("fp8-dynamic", "fp8", "FP8"),
    ],
)
def test_a_checkpoints_own_format_may_be_named(writer, wanted, description, quantized):
    folder, _ = quantized("qwen3_moe", writer)
    binding = bound(folder, wanted)
    assert (binding.problems, binding.description) == ([], description)
    assert binding.quantizations == bound(folder).quantizations


def test_another_format_is_refused(quantized, plain):
    [problem] = bound(quantized("qwen3_moe", "w8a8")[0], "fp8").problems
    assert "fp8 does not fit this checkpoint, which is already quantised with compressed" in problem
    [problem] = bound(plain, "awq").problems
    assert "awq needs a checkpoint in that format" in problem
