"""After an update, an engine gives the bits of a fresh one on the new weights."""

import random
import shutil
import weakref

import numpy as np
import pytest
import torch

from stoker import EngineError, RequestError, SamplingParams
from stoker.checkpoint import weight_cache
from tests.formats.conftest import quantized  # noqa: F401
from tests.gpu.fake_gpu import FakeGpu
from tests.rl.conftest import PROMPT, bits, start, tensors_of, trained
from tests.support.checkpoints import rewrite_tensors
from tests.support.internals import inside
from tests.support.quantized import EXPERTS
from tests.support.running import generate

NORM, QUERIES = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"
slow = pytest.mark.slow


def shuffled(tensors):
    """In any order, and through memory that is spoilt as soon as the next one is asked for."""
    for name in random.Random(0).sample(sorted(tensors), len(tensors)):
        own = tensors[name].clone()
        yield name, own
        own.view(-1).view(torch.uint8).fill_(255)


def check(old, new, **settings):
    llm, fresh = start(old, **settings), start(new, **settings)
    before, expected, control = bits(llm), bits(fresh), inside(llm).control
    old_sums, new_sums = control.checksums(), inside(fresh).control.checksums()
    llm.update_weights(shuffled(tensors_of(new)))
    assert bits(llm) == expected != before
    assert control.checksums() == new_sums != old_sums
    llm.sleep(1)
    llm.wake_up()
    assert bits(llm) == expected
    llm.sleep(2)
    llm.update_weights(old)
    llm.wake_up()
    assert bits(llm) == before
    assert control.checksums() == old_sums


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama-tied-biased", {}),
        ("llama", {"dtype": "float16"}),
        pytest.param("deepseek-v3", {"quantization": "int8", "tp_size": 2}, marks=slow),
        ("llama-tied-biased", {"quantization": "int8"}),
        ("qwen3-moe", {"quantization": "int4"}),
        ("gpt-oss", {}),
        ("gpt2", {}),
        ("qwen3-next", {}),
        pytest.param("nemotron-h-tuned", {"quantization": "int8"}, marks=slow),
        pytest.param("granite", {"backend": "torch"}, marks=slow),
        pytest.param("qwen3.5", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("llama-tied-biased", {"backend": "torch"}, marks=slow),
        ("llama-tied-biased", {"tensor_parallel_size": 2}),
        pytest.param("qwen3-moe", {"backend": "torch", "quantization": "int8"}, marks=slow),
        pytest.param("gpt-oss", {"tp_size": 2, "enable_expert_parallel": True}, marks=slow),
        pytest.param("qwen3-moe", {"tp_size": 2, "quantization": "int8"}, marks=slow),
        pytest.param("llama-tied-biased", {"pipeline_parallel_size": 2}, marks=slow),
    ],
    ids=str,
)
def test_the_bits_are_those_of_a_fresh_engine(pair, variant, settings):
    check(*pair(variant), **settings)


@pytest.mark.parametrize("quantization", [None, pytest.param("int8", marks=slow)])
def test_on_a_device(pair, monkeypatch, quantization):
    if not torch.cuda.is_available():
        FakeGpu(monkeypatch, triton=False)
    check(*pair("qwen3-moe"), device="cuda", quantization=quantization)


@pytest.mark.parametrize(
    ("settings", "places"),
    [
        ({}, ["dp0:pp0:pcp0:tp0"]),
        pytest.param({"backend": "torch"}, ["dp0:pp0:pcp0:tp0"], marks=slow),
        pytest.param({"tp_size": 2}, ["dp0:pp0:pcp0:tp0", "dp0:pp0:pcp0:tp1"], marks=slow),
        pytest.param({"pp_size": 2}, ["dp0:pp1:pcp0:tp0"], marks=slow),
        pytest.param({"dp_size": 2}, ["dp0:pp0:pcp0:tp0", "dp1:pp0:pcp0:tp0"], marks=slow),
    ],
    ids=str,
)
def test_checksums_show_one_value_in_each_rank_that_holds_it(pair, settings, places):
    old, _ = pair("llama")
    llm, tensors = start(old, **settings), tensors_of(old)
    control = inside(llm).control
    before = control.checksums()
    control.zero_weights()
    zeroed = control.checksums()
    assert zeroed.keys() == before.keys() and not zeroed.items() & before.items()
    tensors[NORM][-1] += 1
    tensors[QUERIES][-1, -1] += 1
    llm.update_weights(tensors)
    changed = [key for key, digest in control.checksums().items() if digest != before[key]]
    assert [key for key in changed if NORM in key] == [f"{each}:{NORM}" for each in places]
    others = [key for key in changed if NORM not in key]
    assert len(others) == settings.get("dp_size", 1) and all(QUERIES in key for key in others)


@slow
def test_every_replica_is_updated(pair):
    old, new = pair("llama")
    llm, params = start(old, data_parallel_size=2), SamplingParams(temperature=0, logprobs=5)
    llm.sleep(2)
    llm.update_weights(new)
    llm.wake_up()
    prompts = [PROMPT[:length] for length in range(5, 9)]  # which are dealt out by load
    ours, fresh = (generate(each, prompts, params) for each in (llm, start(new)))
    assert [each.outputs for each in ours] == [each.outputs for each in fresh]
    assert all(each.prefix_cache_queries for each in inside(llm).client.replicas._stats)


@pytest.mark.parametrize(
    ("family", "writer", "options", "settings"),
    [
        pytest.param("qwen3_moe", "gptq-desc-act", {}, {}, marks=slow),
        ("gpt_oss", "mxfp4", {"only": EXPERTS, "stacked": True}, {}),
        pytest.param("qwen3_moe", "gptq-desc-act", {}, {"backend": "torch"}, marks=slow),
        pytest.param("qwen3_next", "awq", {}, {}, marks=slow),
        pytest.param("deepseek_v3", "awq", {}, {}, marks=slow),
        pytest.param("qwen3_moe", "awq", {}, {"tensor_parallel_size": 2}, marks=slow),
    ],
)
def test_a_quantised_checkpoint_takes_its_own_format(
    request, tmp_path, family, writer, options, settings
):
    def changed(tensors):
        codes = (name for name in tensors if name.endswith(("qweight", "_blocks")))
        return tensors | {name: tensors[name].flip(0) for name in codes}

    old, floats = request.getfixturevalue("quantized")(family, writer, **options)
    check(old, rewrite_tensors(shutil.copytree(old, tmp_path / "new"), changed), **settings)
    if not settings:
        with pytest.raises(RequestError, match="start from a 16-bit checkpoint"):
            start(old).update_weights(floats)


@pytest.mark.parametrize(
    "variant", ["llama-tied-biased", "mixtral", "gpt2", "nemotron-h", "granite", "kimi-linear"]
)
def test_a_trainers_own_names_fill_a_dummy_model(pair, variant):
    """transformers stacks the experts in memory, and names a tied head."""
    old, new = pair(variant)
    llm = start(old, load_format="dummy")
    llm.update_weights(trained(variant).state_dict())
    assert bits(llm) == bits(start(new))


@pytest.mark.parametrize("event", ["update", "sleep"])
def test_no_snapshot_of_a_recurrent_state_outlasts(pair, event):
    old, new = pair("qwen3-next")
    llm, params = start(old), SamplingParams(temperature=0, max_tokens=4, logprobs=5)
    results = [generate(llm, [PROMPT], params)[0] for _ in range(2)]
    if event == "update":
        llm.update_weights(new)
    else:
        llm.sleep(1)
        llm.wake_up()
    results += [generate(llm, [PROMPT], params)[0] for _ in range(2)]
    assert [each.num_cached_tokens for each in results] == [0, 32, 0, 32]
    [fresh] = generate(start(new if event == "update" else old), [PROMPT], params)
    assert results[2].outputs == results[3].outputs == fresh.outputs


def test_numpy_arrays_in_any_layout_are_let_go_one_by_one(pair):
    old, new = pair("llama")
    sent = []

    def arrays():
        for number, (name, tensor) in enumerate(tensors_of(new).items()):
            assert sum(each() is not None for each in sent) <= 1
            array = tensor.numpy().astype(("<f4", ">f4", "<f8")[number % 3], order="CF"[number % 2])
            sent.append(weakref.ref(array))
            yield name, array

    llm = start(old)
    llm.update_weights(arrays())
    assert bits(llm) == bits(start(new))


def test_the_cache_file_is_never_written(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 0)
    monkeypatch.setattr(weight_cache, "SPARE_DISK_BYTES", 0)
    old, new = pair("llama")
    llm = start(old)
    before = bits(llm)
    while not weight_cache.entries():
        pass  # another thread is saving it
    [entry], neighbour = weight_cache.entries(), start(old)
    content = entry.path.read_bytes()
    llm.update_weights(new)
    neighbour.sleep(1)
    neighbour.wake_up()
    assert bits(neighbour) == before != bits(llm)
    assert entry.path.read_bytes() == content


def test_replies_name_their_version_and_find_no_old_prefix(pair):
    old, new = pair("llama")
    llm, params = start(old), SamplingParams(max_tokens=1)

    def reply():
        [result] = generate(llm, [PROMPT], params)
        return result.weight_version, result.num_cached_tokens

    assert [reply(), reply()] == [("default", 0), ("default", 32)]
    assert llm.update_weights(new) == "1"
    assert reply() == ("1", 0)
    assert llm.update_weights(old, version="step 7") == llm.get_weight_version() == "step 7"
    assert reply() == ("step 7", 0)
    assert [llm.update_weights(old, version=each) for each in (np.int64(3), None)] == ["3", "4"]


FAULTS = {
    "is not part of the model": lambda pairs: [*pairs, ("module." + NORM, np.ones(72))],
    r"shape \[72, 71\] instead of \[72, 72\]": lambda pairs: [
        *(each for each in pairs if each[0] != QUERIES),
        (QUERIES, np.ones((72, 71))),
    ],
    "int32 instead of a 16- or 32-bit float": lambda pairs: [
        *(each for each in pairs if each[0] != NORM),
        (NORM, np.ones(72, np.int32)),
    ],
    "came twice": lambda pairs: [*pairs, pairs[0]],
    f"{QUERIES} is missing": lambda pairs: [each for each in pairs if each[0] != QUERIES],
    "is a list, not a torch or numpy tensor": lambda pairs: [*pairs, (NORM, [1.0])],
    "pairs, not of Tensor": lambda pairs: [*pairs, pairs[0][1]],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_refused_and_no_mix_is_served(pair, message):
    old, new = pair("llama")
    llm, faulty = start(old), FAULTS[message](list(tensors_of(new).items()))
    before = bits(llm)
    with pytest.raises(RequestError, match=message):
        llm.update_weights(faulty)  # a list is checked first
    assert bits(llm) == before
    with pytest.raises(RequestError, match=message):
        llm.update_weights(iter(faulty))
    llm.wake_up()
    llm.resume_generation()
    with pytest.raises(EngineError, match="failed part-way"):
        bits(llm)
    assert llm.update_weights(old) == "1"
    assert bits(llm) == before


def test_what_is_refused_before_a_write_changes_nothing(pair, tmp_path):
    llm = start(pair("llama")[0])
    before = bits(llm)
    for weights, message in [
        (iter([("nothing", np.ones(3))]), "not part of the model"),
        (iter([]), r"\(and 29 more\) is missing"),
        (tmp_path / "absent", "is not a folder"),
        (tmp_path, "has no model.safetensors"),
        (pair("gpt2")[0], "not part of the model"),
        (7, "of type int"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.update_weights(weights)
    assert bits(llm) == before


def test_a_stream_cannot_wait_for_its_own_engine(pair):
    old, new = pair("llama")
    llm = start(old)
    with pytest.raises(EngineError, match="cannot use the engine"):
        llm.update_weights(bits(llm) and each for each in tensors_of(new).items())


def test_a_reload_reads_its_folder_as_it_is_by_then(pair, tmp_path):
    old, new = pair("llama")
    first, second = bits(start(old)), bits(start(new))
    llm = start(folder := shutil.copytree(old, tmp_path / "model"), load_format="dummy")

    def reloaded(**kwargs):
        assert llm.collective_rpc("reload_weights", kwargs=kwargs) == [None]
        return bits(llm)

    assert reloaded() == first
    shutil.copy(new / "model.safetensors", folder)
    assert reloaded() == second
    assert reloaded(weights_path=old) == first
    assert reloaded(weights_iterator=iter(tensors_of(new).items())) == second
    llm.sleep(2)
    llm.wake_up()
    assert reloaded() == first
    with pytest.raises(RequestError, match="no method <built-in"):
        llm.collective_rpc(print)
