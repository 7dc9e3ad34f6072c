"""Pictures with the engine's other features."""

import json
import subprocess

import pytest

from stoker import SamplingParams
from tests.media.drawing import asking, data_url, encoded
from tests.media.test_requests import A, B, bits, run, seeing
from tests.media.tiny import BEGIN
from tests.server.harness import CHAT, STOKER
from tests.support.internals import stats_of
from tests.support.running import start


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16", "quantization": "int8", "kv_cache_dtype": "fp8"},
        {"load_format": "dummy"},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ],
)
def test_pictures_go_with_other_features(settings, tiny):
    llm = start(tiny("gemma4").folder, threads=1, **settings)
    assert bits(run(llm, seeing(A))) != bits(run(llm, seeing(B)))


def test_a_crowd_on_replicas_with_tiny_caches_gets_the_bits_of_each_alone(tiny):
    folder, usual = tiny("gemma3").folder, {"threads": 1, "max_model_len": 200}
    prompts = [seeing(picture, f"See {BEGIN}.") for picture in (A, B, A)]
    params = SamplingParams(seed=0, n=3, max_tokens=90, ignore_eos=True, logprobs=0)
    alone = start(folder, enable_prefix_caching=False, **usual)
    expected = [run(alone, prompt, params).outputs for prompt in prompts]
    tight = {"kv_cache_memory_bytes": 210 * 1024, "mm_processor_cache_gb": 0}
    llm = start(folder, max_num_batched_tokens=50, data_parallel_size=2, **tight, **usual)
    assert [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)] == expected
    assert stats_of(llm).num_preemptions


@pytest.mark.slow
def test_run_batch(tiny, tmp_path):
    folder, messages = tiny("gemma4").folder, asking("What?", data_url(encoded(A)))
    asked = {"good": messages, "bad": asking("What?", data_url(encoded(A)[:99]))}
    for name, url in {"named": data_url(encoded(B)), "unsent": None}.items():
        part = {"type": "image_url", "image_url": url, "uuid": "cat"}
        asked[name] = [{"role": "user", "content": [part]}]
    greedy = {"temperature": 0, "max_tokens": 4}
    lines = [
        {"custom_id": name, "url": CHAT, "body": {"messages": each, **greedy}}
        for name, each in asked.items()
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = ["-i", tmp_path / "in", "-o", tmp_path / "out", "--model", folder, "--threads", "1"]
    subprocess.run([*STOKER, "run-batch", *flags, "--dtype", "float32"], capture_output=True)
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    bad, good, named, unsent = sorted(results, key=lambda each: each["custom_id"])
    assert named["error"] is None
    assert "No image is found by its uuid here" in str(unsent["error"])  # in any order of lines
    [expected] = start(folder, threads=1).chat(messages, SamplingParams(**greedy))
    reply = good["response"]["body"]
    assert reply["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    assert reply["choices"][0]["message"]["content"] == expected.outputs[0].text
    assert "The image is damaged" in str(bad["error"])
