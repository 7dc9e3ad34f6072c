"""Prompts with pictures in the engine: their forms, the caches, the budget and the refusals."""

import asyncio
import json
import shutil
import threading

import numpy as np
import pytest

from stoker import AsyncLLM, SamplingParams
from stoker.config.engine import EngineArgs
from stoker.errors import RequestError, StartError
from stoker.llm.metering import metering_tiles
from stoker.loader.memory import demand_of
from stoker.loader.runner import ModelRunner
from stoker.loader.start import plan_model
from stoker.machine import Memory
from stoker.multimodal.encoder import Encoder, EncoderCache
from stoker.multimodal.limits import BadMedia
from stoker.multimodal.parts import SharedItem
from tests.media.drawing import asking, data_url, encoded, noise
from tests.media.tiny import IMAGE, VIDEO
from tests.support.checkpoints import rewrite_tensors
from tests.support.internals import plan_of
from tests.support.running import start

A, B = noise(90, 50), noise(90, 50, seed=1)
PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=3)
TEXT = f"Have a good look at this: {IMAGE} and say what it is."


def seeing(picture, text=TEXT, **more):
    return {"prompt": text, "multi_modal_data": {"image": picture}, **more}


def bits(result):
    [output] = result.outputs
    return [{key: entry.logprob for key, entry in each.items()} for each in output.logprobs]


def run(llm, prompt, params=PARAMS):
    return llm.generate(prompt, params, use_tqdm=False)[0]


@pytest.fixture
def steps(monkeypatch):
    """For each step, how many tiles were begun in it or in the turns after it."""
    counts, submit, encode = [0], ModelRunner.submit, Encoder._begin

    def counted(self, tile):
        counts[-1] += 1
        return encode(self, tile)

    monkeypatch.setattr(ModelRunner, "submit", lambda *step: counts.append(0) or submit(*step))
    monkeypatch.setattr(Encoder, "_begin", counted)
    return counts


@pytest.fixture(scope="module")
def llm(tiny):
    return start(tiny("gemma4").folder, threads=1, limit_mm_per_prompt="image=3", max_model_len=200)


def test_the_prefix_cache_knows_the_pixels(tiny, steps):
    llm = start(tiny("gemma4").folder, threads=1)
    first, other, again = (run(llm, seeing(picture)) for picture in (A, B, A.copy()))
    assert first.prompt_token_ids == other.prompt_token_ids
    assert bits(first) == bits(again) != bits(other)
    assert (other.num_cached_tokens, again.num_cached_tokens) == (16, 112)  # up to it, and past it
    run(llm, seeing(A, f"Other words {IMAGE}"))
    assert sum(steps) == 2


@pytest.mark.parametrize("variant", ["gemma3", "gemma4", "gemma4-edge", "idefics3"])
def test_the_same_bits_however_it_is_batched_cut_or_cached(variant, tiny):
    model = tiny(variant)
    prompts = [
        seeing([A, B], f"{model.mark} or {model.mark}?"),
        "No picture",
        seeing(B, f"And now for something else: {model.mark}"),
        seeing([A, A], f"{model.mark} or {model.mark}?"),
    ]
    alone = start(model.folder, threads=1, enable_prefix_caching=False)
    expected = [bits(run(alone, prompt)) for prompt in prompts]
    for settings in ({}, {"max_num_batched_tokens": 13, "mm_processor_cache_gb": 0}):
        llm = start(model.folder, threads=2, **settings)
        assert [*map(bits, llm.generate(prompts * 2, PARAMS, use_tqdm=False))] == expected * 2


def test_the_encoders_work_counts_against_the_budget(tiny, steps):
    llm = start(tiny("gemma4").folder, threads=1, enable_prefix_caching=False)
    three = seeing([noise(50, 50, seed) for seed in range(3)], IMAGE * 3)
    one = SamplingParams(max_tokens=1)
    assert len(run(llm, three, one).prompt_token_ids) < plan_of(llm).limits.max_tokens
    assert max(steps) == 1 < sum(steps) == 3
    steps.clear()
    run(llm, three, one)
    assert steps == [0]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_stream_goes_on_while_a_tile_is_in_the_tower(backend, tiny, monkeypatch):
    """The CPU's turns are shorter than any of this tower's three layers."""
    turns, submit, encode = [], ModelRunner.submit, ModelRunner.encode
    monkeypatch.setattr(ModelRunner, "submit", lambda *x: turns.append("s") or submit(*x))
    monkeypatch.setattr(ModelRunner, "encode", lambda *x: turns.append("e") or encode(*x))
    model, long = tiny("qwen3_vl"), SamplingParams(max_tokens=40, ignore_eos=True)
    settings = {"max_num_batched_tokens": 24, "speculative_config": {"method": "none"}}
    llm = start(model.folder, threads=1, backend=backend, **settings)
    llm.generate(["Go on", seeing(A, model.mark)], [long, PARAMS], use_tqdm=False)
    assert "es" * (12 if backend == "cpu" else 4) in "".join(turns)


def test_a_tile_that_spans_steps_is_encoded_once_with_no_cache(tiny, steps):
    small = {"max_num_batched_tokens": 16, "mm_processor_cache_gb": 0}
    run(start(tiny("gemma4-edge").folder, threads=1, **small), seeing(A))
    assert sum(steps) == 1


def test_the_cache_drops_the_least_recently_used():
    cache, rows = EncoderCache(100), np.zeros(10, np.float32)
    for key in (b"a", b"b"):
        cache.put(key, rows)
    assert cache.get(b"a") is rows
    cache.put(b"c", rows)
    cache.put(b"large", np.zeros(26, np.float32))
    assert [key for key in (b"a", b"b", b"c", b"large") if key in cache] == [b"a", b"c"]


def test_every_form_of_a_prompt_gives_the_same(llm):
    text, url = f"[user]{IMAGE}What?[assistant]", data_url(encoded(A))
    expected = run(llm, seeing(A, text))
    narrow, wide = llm.get_tokenizer().encode(text), expected.prompt_token_ids
    prompts = [seeing(each, text) for each in (np.asarray(A), np.stack([A]), encoded(A), [url])]
    prompts += [seeing(A, None, prompt_token_ids=ids) for ids in (narrow, wide)]
    assert all(bits(run(llm, prompt)) == bits(expected) for prompt in prompts)

    [chat] = llm.chat(asking("What?", url), PARAMS, use_tqdm=False)
    assert chat.prompt_token_ids == wide[1:]
    for part in ({"type": "image_pil", "image_pil": A}, {"type": "image", "image": url}):
        messages = [{"role": "user", "content": [part, "What?"]}]
        assert bits(llm.chat(messages, PARAMS, use_tqdm=False)[0]) == bits(chat)


def test_a_template_that_takes_no_parts_gets_the_placeholder(llm):
    messages, template = asking("What?", data_url(encoded(A))), "{{ messages[0].content }}"
    [result] = llm.chat(messages, PARAMS, use_tqdm=False, chat_template=template)
    assert result.prompt == f"{IMAGE}\nWhat?"


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}"])
def test_a_placeholder_that_is_typed_beside_a_picture_is_text(llm, template):
    def ids(text):
        messages = asking(text, data_url(encoded(A)))
        return llm.chat(messages, PARAMS, use_tqdm=False, chat_template=template)[
            0
        ].prompt_token_ids

    typed, encode = f"{IMAGE}{VIDEO}<boi>", llm.get_tokenizer().encode
    plain, letters = ids("~"), [encode(each, False)[0] for each in typed]
    at = plain.index(*encode("~", False))
    assert ids(typed) == [*plain[:at], *letters, *plain[at + 1 :]]


def test_a_shared_picture_counts_once_against_a_requests_memory(llm):
    shared, alone, counted = SharedItem(A), [], []
    with metering_tiles(alone.append):
        expected = bits(run(llm, seeing(A)))
    with metering_tiles(counted.append):
        assert [bits(run(llm, seeing(shared))) for _ in range(2)] == [expected] * 2
    assert counted == alone != []


def test_the_metrics_count_tiles_and_those_that_were_cached(llm):
    def totals():
        found = {each.name: each.value for each in llm.get_metrics()}
        return np.array([found["vllm:mm_cache_queries"], found["vllm:mm_cache_hits"]])

    before = totals()
    for seed in (71, 72, 71):
        run(llm, seeing(noise(90, 50, seed)))
    assert (totals() - before).tolist() == [3, 1]


def test_forms_of_a_video(llm):
    frames = [A, B]
    forms = (frames, [frames], np.stack(frames), (np.stack(frames), {"fps": 24}))
    results = [run(llm, {"prompt": VIDEO, "multi_modal_data": {"video": each}}) for each in forms]
    assert all(bits(result) == bits(results[0]) for result in results)


@pytest.mark.parametrize(
    ("prompt", "sentence"),
    [
        (seeing([A, b"junk"], IMAGE * 2), "Image 2 is in none of the formats"),
        (seeing(7), "The image must be a Pillow image"),
        (seeing(A, "No placeholder"), r"1 image\(s\) but 0 of <image>"),
        (seeing(A, IMAGE * 2), r"1 image\(s\) but 2 of <image>"),
        (seeing([b"never read"] * 4, IMAGE * 4), "at most 3 image"),
        (seeing([noise(9, 9)] * 3, IMAGE * 3 + "x" * 9), "maximum context length is 200"),
        (seeing(A, None, prompt_token_ids=[268] * 60 + [5] + [268] * 6), "do not fit"),
        (seeing(A, mm_processor_kwargs={"crop": 1}), "options are max_soft_tokens"),
        (seeing(A, mm_processor_kwargs={"max_soft_tokens": 71}), "one of 70, 140"),
        (seeing(A, mm_processor_kwargs={"max_soft_tokens": 140}), "--mm-processor-kwargs"),
        ({"prompt": "x", "multi_modal_data": {"audio": b"x"}}, "not 'audio'"),
        ({"prompt": "x", "multi_modal_data": [A]}, "must be a map"),
    ],
)
def test_a_bad_prompt_is_refused(prompt, sentence, llm):
    with pytest.raises(RequestError, match=sentence):
        run(llm, prompt)


def test_a_picture_is_not_cut_off_in_silence(llm):
    with pytest.raises(RequestError, match="cannot be truncated"):
        run(llm, seeing(A), SamplingParams(truncate_prompt_tokens=30))


def test_stalled_urls_hold_up_no_other_request(tiny, monkeypatch):
    llm, may_go_on = AsyncLLM(EngineArgs(tiny("gemma4").folder, threads=1)), threading.Event()

    def stall(*_):
        may_go_on.wait()
        raise BadMedia("is late")

    async def answer(prompt):
        return [output async for output in llm.generate(prompt, PARAMS, "id")][-1]

    async def crowd():
        slow = [asyncio.create_task(answer(seeing("stalled"))) for _ in range(300)]
        try:
            assert (await asyncio.wait_for(asyncio.create_task(answer(seeing(A))), 60)).finished
            assert not any(each.done() for each in slow)
        finally:
            may_go_on.set()
        errors = await asyncio.gather(*slow, return_exceptions=True)
        assert set(map(str, errors)) == {"The image is late."}

    monkeypatch.setattr("stoker.multimodal.reading.read_source", stall)
    asyncio.run(crowd())
    llm.shutdown()


@pytest.mark.parametrize(
    "settings",
    [{"language_model_only": True}, {"limit_mm_per_prompt": '{"image": 0, "video": 0}'}],
)
def test_the_tower_can_be_left_out(settings, tiny, llm):
    text_only = start(tiny("gemma4").folder, threads=1, **settings)
    assert plan_of(text_only).encoder is None
    assert bits(run(text_only, "Text")) == bits(run(llm, "Text"))
    with pytest.raises(RequestError, match="only text"):
        run(text_only, seeing(A))


def test_the_tower_is_in_the_plan(tiny, monkeypatch):
    monkeypatch.setattr("stoker.machine.memory", lambda: Memory(1 << 30, 1 << 30))
    usual = {"threads": 1, "gpu_memory_utilization": 0.5, "mm_processor_cache_gb": 0.125}
    seeing, blind = (
        plan_model(EngineArgs(tiny("gemma3").folder, limit_mm_per_prompt={"image": n}, **usual))
        for n in (1, 0)
    )
    tower = demand_of(seeing.encoder, replicas=1).fixed_bytes
    assert blind.encoder is None
    assert blind.decoder.cache_bytes - seeing.decoder.cache_bytes == pytest.approx(tower, rel=0.01)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("gemma3").folder, tmp_path / "copy")


def test_without_processor_files_it_serves_text_and_says_so(folder, caplog):
    (folder / "preprocessor_config.json").unlink()
    llm = start(folder, threads=1)
    assert "runs as a text model, since it has no preprocessor_config.json" in caplog.text
    assert run(llm, "Text").finished
    with pytest.raises(RequestError, match="'image_url', which this model does not take"):
        llm.chat(asking("What?", data_url(encoded(A))))


def test_the_layouts_of_published_checkpoints(folder, tiny):
    def renamed(tensors):
        flat = {name.replace(".vision_model.", "."): value for name, value in tensors.items()}
        return {name.replace("tower.", "tower.vision_model."): x for name, x in flat.items()}

    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    (folder / "preprocessor_config.json").unlink()
    prompt = seeing(A, tiny("gemma3").mark)
    expected = bits(run(start(tiny("gemma3").folder, threads=1), prompt))
    assert bits(run(start(rewrite_tensors(folder, renamed), threads=1), prompt)) == expected


def test_problems_of_a_start(folder):
    with pytest.raises(StartError, match="is not a folder"):
        start(folder, allowed_local_media_path=folder / "absent")
    with pytest.raises(StartError, match="options are do_pan_and_scan"):
        start(folder, mm_processor_kwargs={"max_soft_tokens": 70})
    rewrite_tensors(folder, lambda all: {k: v for k, v in all.items() if "fc1.bias" not in k})
    with pytest.raises(StartError, match=r"fc1\.bias.*--language-model-only"):
        start(folder)


def test_a_flag_for_media_says_that_it_does_nothing_without_a_tower(tiny, caplog):
    start(tiny("gemma3").folder, threads=1, language_model_only=True, allowed_media_domains=["*"])
    assert "--allowed-media-domains has no effect" in caplog.text
