"""Models whose matrices each have a quantised form of their own, as in a GGUF file."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from stoker.backends.torch import hardware, ops, quantization, trials
from stoker.backends.torch.selftest import suite
from stoker.backends.torch.selftest.child import Outcome
from stoker.backends.torch.weights import empty_packed
from stoker.config.engine import EngineArgs
from stoker.loader.start import plan_model
from tests.gpu.test_models import short_errors
from tests.gpu.test_selftest import DEVICE, lines
from tests.models.variants import TOLERANCE
from tests.support.running import all_logprobs, start
from tests.support.tiers import full, slow
from tests.triton_kernels.formats import FORMATS

QUANTISED = [name for name, form in FORMATS.items() if form]


@pytest.fixture(scope="module")
def mixed_file(tmp_path_factory):
    """Its queries, keys and values differ in type, and so do its experts' gates and values."""
    pytest.importorskip("gguf")
    from tests.gguf.tiny import narrowed, tiny

    folder = tmp_path_factory.mktemp("mixed")
    sizes = {"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 1}
    return narrowed(
        *tiny(folder, "mixtral", **sizes), folder, "Q4_K", "Q6_K", "Q5_1", "Q5_0", "Q4_1"
    )


@pytest.mark.parametrize("gpu", ["plain", pytest.param("triton", marks=slow)], indirect=True)
def test_a_file_of_mixed_types_matches_transformers(gpu, mixed_file):
    assert short_errors(*mixed_file, **gpu).max() < TOLERANCE


@pytest.mark.parametrize("inputs", [384, 4096])
def test_a_matrix_of_whole_blocks_takes_the_bytes_of_its_form(inputs):
    for form in map(FORMATS.get, QUANTISED):
        stack = empty_packed(form, 3, 10, inputs, torch.device("meta"))
        arrays = [*stack.by_output().values(), *[stack.order] * form.reordered]
        assert sum(array.nbytes for array in arrays) == 3 * form.num_bytes(10, inputs), form


def test_a_start_tries_the_forms_that_the_model_has(fake_gpu, mixed_file, caplog):
    import gguf

    start(mixed_file[1], device="cuda")
    assert {(name, form) for name, form in map(suite.subject_of, fake_gpu.checks) if form} == {
        ("routed_linear" if "_exps" in x.name else "linear", FORMATS[x.tensor_type.name.lower()])
        for x in gguf.GGUFReader(mixed_file[1]).tensors
        if x.tensor_type.name != "F32" and x.name != "token_embd.weight"
    }

    failing = suite.form_check("routed_linear", FORMATS["q6_k"])
    fake_gpu.outcomes[failing] = Outcome("crashes", "SIGBUS")
    assert short_errors(*mixed_file, device="cuda").max() < TOLERANCE
    [line] = lines(caplog)
    assert "linear failed (for 6bit codes with int8 scales in groups of 16: SIGBUS)" in line


@slow
@pytest.mark.parametrize("kernel", ["linear", "routed_linear"])
@pytest.mark.parametrize("part", ["high", "scales", "offsets", "super_scales", "super_offsets"])
def test_the_trial_finds_an_array_that_is_misread(kernel, part, monkeypatch):
    def confused(x, matrix, *others, **options):
        matrix = replace(matrix, **{part: getattr(matrix, part).roll(1, -1)})
        return getattr(ops, kernel)(x, matrix, *others, **options)

    monkeypatch.setattr(trials, "kernel", lambda _: confused)
    with pytest.raises(trials.WrongAnswer):
        trials.attempt(suite.form_check(kernel, FORMATS["q5_k"]), *suite.Setup("cpu"))


@slow
@pytest.mark.skipif(DEVICE != "cpu", reason="it spoils the interpreter")
@pytest.mark.parametrize(("instruction", "name"), [("lop3.b32", "awq"), ("prmt.b32", "int4")])
def test_the_trial_finds_an_instruction_that_a_gpu_runs_otherwise(instruction, name, monkeypatch):
    interpreter = pytest.importorskip("stoker.backends.torch.triton.interpreter")
    right = interpreter.ON_WORDS[instruction]
    monkeypatch.setitem(interpreter.ON_WORDS, instruction, lambda a, b, *c: right(b, a, *c) ^ 1)
    with pytest.raises(trials.WrongAnswer):
        trials.attempt(suite.form_check("linear", FORMATS[name]), *suite.Setup(DEVICE))


@pytest.mark.parametrize("kernel", ["linear", "routed_linear"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=slow if name == "q5_k" else full) for name in QUANTISED]
)
def test_each_form_passes_its_trial(kernel, name):
    pytest.importorskip("triton")
    check = suite.form_check(kernel, FORMATS[name])
    assert trials.attempt(check, *suite.Setup(DEVICE)) == "passed"


@slow
@pytest.mark.parametrize(
    ("writer", "minor", "settings", "rounds"),
    [
        ("fp8", 9, {}, True),
        ("fp8-dynamic", 9, {}, True),
        ("fp8-gptqmodel", 9, {}, False),
        ("fp8", 6, {}, False),
        ("fp8", 9, {"fp8_activations": False}, False),
        ("fp8", 9, {"batch_invariant": True}, False),
    ],
)
def test_activations_are_fp8_where_the_plan_says_so(
    fake_gpu, quantized, monkeypatch, writer, minor, settings, rounds
):
    card = SimpleNamespace(name="Fake", major=8, minor=minor)
    monkeypatch.setattr(hardware.torch.cuda, "get_device_properties", lambda _: card)
    sizes = []
    monkeypatch.setattr(ops, "rounded", lambda x, size: sizes.append(size) or x)
    folder, settings = quantized("llama", writer)[0], settings | {"device": "cuda", "dtype": "half"}
    line = plan_model(EngineArgs(str(folder), **settings)).summary["kernels"]
    all_logprobs(start(folder, **settings), list(range(40)), new=1)
    assert ("FP8 activations" in line) == bool(sizes) == rounds


@full
@pytest.mark.parametrize("gpu", ["triton"], indirect=True)
def test_a_cuda_graph_may_hold_matrices_that_are_decoded_for_torch(gpu, mixed_file, monkeypatch):
    monkeypatch.setattr(quantization, "MANY_ROWS", 1)
    assert short_errors(*mixed_file, **gpu).max() < TOLERANCE
