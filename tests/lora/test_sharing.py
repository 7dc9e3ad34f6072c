"""What a request gets does not depend on the others, on its slot, or on what was there before."""

import asyncio
import json
import shutil

import pytest
from safetensors.numpy import load_file

from stoker import AsyncLLM, EngineArgs, LoRARequest, RequestError, SamplingParams
from stoker.checkpoint.tensors import Tensor
from stoker.graph.fuse import FusedLinear, fuse_linears
from stoker.graph.ops import AllReduce, Combine
from stoker.graph.shard import ParallelLayout, shard
from stoker.loader.start import plan_model
from tests.lora.adapters import PROMPT, assert_same, score, start
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.internals import inside
from tests.support.running import DISTINCT_KERNELS, generate

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize(
    "isa",
    [DISTINCT_KERNELS[0], *(pytest.param(x, marks=pytest.mark.slow) for x in DISTINCT_KERNELS[1:])],
)
def test_the_same_bits_in_any_company(folder, adapters, isa, quantization):
    settings = {"isa": isa, "dtype": "bfloat16", "quantization": quantization}
    requests = [*(each.request for each in adapters), None]
    prompts = [random_tokens(length, length) for length in (2, 40, 7, 13)]
    lone = start(folder, enable_lora=True, **settings)
    alone = [score(lone, [each], [own])[0] for each, own in zip(requests, prompts, strict=True)]
    assert_same(score(start(folder, **settings), [None], prompts[3:]), alone[3:])

    settings |= {"max_lora_rank": 32, "max_num_batched_tokens": 29, "max_num_seqs": 8}
    for slots in (2, 5):
        llm = start(folder, enable_lora=True, max_loras=slots, threads=2, **settings)
        assert_same(score(llm, requests[::-1] * 2, prompts[::-1] * 2), alone[::-1] * 2)


def test_the_prefix_cache_goes_by_the_weights(folder, adapters, tmp_path):
    llm, (first, second, _) = start(folder, enable_lora=True), adapters
    twin = LoRARequest("twin", 7, shutil.copytree(first.folder, tmp_path / "twin"))
    order = [None, first.request, second.request, twin, None]
    results = [generate(llm, [PROMPT], GREEDY, lora_request=each)[0] for each in order]
    assert [each.num_cached_tokens for each in results] == [0, 0, 0, 16, 16]
    assert [each.lora_request for each in results] == order


def test_an_adapter_that_is_saved_again(folder, adapters, tmp_path):
    llm = start(folder, enable_lora=True, max_cpu_loras=4)
    first, second = score(llm, [each.request for each in adapters[:2]])
    shutil.copytree(adapters[0].folder, tmp_path, dirs_exist_ok=True)
    assert_same(score(llm, [LoRARequest("own", 5, tmp_path)]), [first])
    shutil.copytree(adapters[1].folder, tmp_path, dirs_exist_ok=True)
    assert_same(score(llm, [LoRARequest("own", 5, tmp_path)]), [first])
    assert_same(score(llm, [LoRARequest("own", 6, tmp_path)]), [second])
    assert_same(score(llm, [LoRARequest("own", 5, tmp_path, load_inplace=True)]), [second])
    assert_same(score(llm, [LoRARequest("own", 5, adapters[0].folder)]), [first])
    assert inside(llm).adapters.ids == {2, 5, 6}


def test_slots_beside_cached_weights(folder, adapters):
    requests = [adapters[0].request, None]
    first, *later = (
        score(start(folder, enable_lora=True, weight_cache_bytes=size), requests)
        for size in (0, 1 << 30, 1 << 30)
    )
    for each in later:
        assert_same(each, first)


def test_an_adapter_from_tensors(folder, adapters):
    llm, source = start(folder, enable_lora=True), adapters[1]
    arrays = load_file(source.folder / "adapter_model.safetensors")
    tensors = {name: Tensor("float32", array) for name, array in arrays.items()}
    config = json.loads((source.folder / "adapter_config.json").read_text())
    inside(llm).adapters.add(LoRARequest("sent", 9), tensors=tensors, config=config)
    for array in arrays.values():
        array[:] = 0  # the trainer's own again
    assert_same(score(llm, [LoRARequest("sent", 9, "no path")]), score(llm, [source.request]))


def test_drafts_change_nothing(folder, adapters):
    def tokens(**settings):
        llm, requests = start(folder, enable_lora=True, **settings), [adapters[0].request, None]
        results = generate(llm, [PROMPT] * 2, GREEDY, lora_request=requests)
        return [each.outputs[0].token_ids for each in results]

    assert tokens(speculative_config={"model": str(folder)}) == tokens()


def test_adding_removing_and_sleeping(folder, adapters, tmp_path):
    llm = AsyncLLM(EngineArgs(folder, enable_lora=True, dtype="float32", threads=1))
    request = LoRARequest("own", 4, shutil.copytree(adapters[0].folder, tmp_path / "own"))

    async def logprob(request, meanwhile=None):
        async for output in llm.generate(
            {"prompt_token_ids": PROMPT}, GREEDY, "id", lora_request=request
        ):
            last = output.outputs[0]
            if meanwhile:
                await meanwhile()
        return last.cumulative_logprob

    async def run():
        assert await llm.add_lora(request)
        shutil.rmtree(request.lora_path)
        assert await llm.list_loras() == {4}
        expected = await logprob(request)
        assert expected != await logprob(None)
        await llm.sleep(1)
        await llm.wake_up()
        assert await logprob(request, lambda: llm.remove_lora(4)) == expected
        assert not await llm.remove_lora(4)
        with pytest.raises(RequestError, match="is not a folder"):
            await logprob(request)

    try:
        asyncio.run(run())
    finally:
        llm.shutdown()


@pytest.mark.parametrize("quantization", [None, "bitsandbytes"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_gains_no_product_and_no_meeting_of_the_ranks(tmp_path, ranks, quantization):
    save(random_model("llama", hidden_size=384, intermediate_size=192), tmp_path)

    def steps(**settings):
        job = plan_model(EngineArgs(tmp_path, quantization=quantization, **settings)).decoder.spec
        [own] = shard(job, ParallelLayout(ranks), [0])
        found = fuse_linears(own.graph, own.quantizations, adapters=True)
        kinds = FusedLinear, AllReduce, Combine
        return [sum(isinstance(step, kind) for step in found) for kind in kinds]

    assert steps(enable_lora=True) == steps()
