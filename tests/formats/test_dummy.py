"""`--load-format dummy`"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from stoker.backends.torch import ops
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.weights import DeviceWeights, weight_bytes
from stoker.checkpoint.config import Config
from stoker.checkpoint.gguf.blocks import DECODERS
from stoker.contracts.runner import StepLimits
from stoker.graph.spec import ModelSpec
from stoker.models import build_graph
from stoker.weights.binding import bind
from stoker.weights.dummy import DummySource
from tests.formats.models import bound, tiny
from tests.support.checkpoints import LINEAR, edit_config, random_tokens
from tests.support.quantized import WRITERS, values_of
from tests.support.running import KERNELS, all_logprobs, start
from tests.text.vocabularies import byte_level

CASES = [
    ("gpt_oss", "mxfp4", None),
    ("gpt_oss", "fp8-dynamic", None),
    ("qwen3_moe", "gptq-desc-act", None),
    ("mixtral", "w8a8", None),
    ("qwen3_moe", "modelopt-nvfp4", None),
    ("gemma4", None, "bitsandbytes"),
    ("gemma4_text", None, None),
    ("gemma3", "awq", None),
    ("gpt2", None, "int4"),
    pytest.param("qwen3_next", "awq", None, marks=pytest.mark.full),
    ("nemotron_h", None, "int4"),
]


def config_alone(folder, family, writer, **changes):
    tiny(family).config.save_pretrained(folder)
    edit_config(folder, quantization_config=writer and WRITERS[writer].config, **changes)
    return byte_level(folder)


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize(("family", "writer", "wanted"), CASES)
def test_logprobs_are_finite_varied_and_the_same_on_every_backend(
    family, writer, wanted, kernels, tmp_path
):
    def logprobs(**settings):
        llm = start(tmp_path, load_format="dummy", quantization=wanted, **settings)
        return all_logprobs(llm, random_tokens(20))[1]

    config_alone(tmp_path, family, writer)
    ours = logprobs(**kernels)
    assert 0.5 < ours.std(-1).min() < ours.std(-1).max() < 4
    assert len(ours.argmax(-1).unique()) > 10
    assert (ours - logprobs(backend="torch")).abs().max() < 1e-3
    assert (ours - logprobs(seed=1, **kernels)).abs().mean() > 0.5


@pytest.mark.parametrize(
    "writer", ["mxfp4", "fp8", "w8a8", "awq", "nf4", "gptq-desc-act", "nvfp4", "mxfp8", None]
)
def test_weights_take_the_planned_bytes_and_have_one_size_in_every_format(writer, tmp_path):
    binding = bound(config_alone(tmp_path, "gpt_oss", writer), headers=False)
    job = ModelSpec(
        binding.graph, "float32", StepLimits(1, 1, 1, 1), quantizations=binding.quantizations
    )
    weights = DeviceWeights(job, Hardware(torch.device("cpu")))
    matrices = {each: weights.matrix(each) for each in job.graph.weights if len(each.shape) == 2}
    vectors = [weights.vector(each) for each in job.graph.weights if each not in matrices]
    weights.load(binding.dummy_source(0), lambda _: None, threads=1)
    assert sum(array.nbytes for array in (*weights.stacks(), *vectors)) == weight_bytes(job)
    for weight, stack in matrices.items():
        if weight.experts:
            size = weight.shape[1]
            own = ops.routed_linear(torch.eye(size), stack, ops.group(torch.ones(size, 1), 2))
            assert 0.125 < own.std() * size**0.5 < 0.5


@pytest.mark.parametrize("name", DECODERS)
def test_every_gguf_form_has_the_size_of_plain_weights(name, tmp_path):
    graph = bound(config_alone(tmp_path, "llama", None), headers=False).graph
    weight = next(each for each in graph.weights if "down_proj" in each.name)
    form, inputs = DECODERS[name].form, weight.shape[1]
    values = values_of(DummySource(graph, {weight: form}, 0).read(weight), form, inputs)
    assert 0.125 < values.std() * inputs**0.5 < 0.5


def test_every_expert_of_gpt_oss_20b_differs():
    path = Path(__file__).parent.parent / "models/configs/gpt-oss-20b.json"
    config = Config(json.loads(path.read_text()))
    binding = bind(build_graph(config), config, None, None)
    source = binding.dummy_source(0)
    matrices = [source.read(w, e) for w in binding.quantizations for e in range(w.experts)]
    assert len({zlib.crc32(matrix.codes[0]) for matrix in matrices}) == 24 * 32 * 3
    assert len(np.unique(matrices[0].codes, axis=0)) == 2880


DEEP = {"num_hidden_layers": 24, "layer_types": None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "writer", "sizes"),
    [
        ("gpt_oss", "mxfp4", DEEP | {"num_local_experts": 16}),
        ("qwen3_next", None, DEEP | {"num_experts": 16}),
        ("nemotron_h", None, {"layers_block_type": [LINEAR, "moe"] * 23, "n_routed_experts": 16}),
    ],
)
def test_routing_is_spread_in_the_last_layer_of_a_deep_model(
    family, writer, sizes, tmp_path, monkeypatch
):
    name = "scored_route" if family == "nemotron_h" else "route"
    choices, route = [], getattr(ops, name)

    def recording(*args, **options):
        choices.append(route(*args, **options))
        return choices[-1]

    monkeypatch.setattr(ops, name, recording)
    config_alone(tmp_path, family, writer, **sizes)
    all_logprobs(start(tmp_path, load_format="dummy", backend="torch"), random_tokens(200))
    counts = choices[-1].experts.flatten().bincount(minlength=16)
    assert counts.min() > counts.float().mean() / 2
