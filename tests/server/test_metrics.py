"""What /metrics counts, and through it, that a client who leaves takes its work along."""

import sys
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.harness import COMPLETIONS, PARROT, launch

ENDLESS = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}


def growth(before, after):
    return {name: after[name] - before.get(name, 0) for name in after}


def test_a_request_is_counted(parrot):
    before = parrot.metrics()
    parrot.json(COMPLETIONS, {"prompt": [97, 98, 99], "n": 2, "max_tokens": 5})
    grown = growth(before, parrot.metrics())
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 10,
        "request_success_total:length": 2,
        "request_success_total:abort": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "request_time_per_output_token_seconds_count": 2,
        "request_prompt_tokens_sum": 6,
        "request_generation_tokens_bucket:2.0": 0,
        "request_generation_tokens_bucket:5.0": 2,
        "request_generation_tokens_bucket:+Inf": 2,
        "request_max_num_generation_tokens_sum": 5,
        "request_params_max_tokens_sum": 10,
        "request_params_n_sum": 2,
        "request_num_preemptions_bucket:0.0": 2,
        "iteration_tokens_total_sum": 2 * (3 + 5),
    }
    assert {name: grown[name] for name in expected} == expected
    queue, prefill, decode, inference = (
        grown[f"request_{phase}_time_seconds_sum"]
        for phase in ("queue", "prefill", "decode", "inference")
    )
    assert min(queue, prefill, decode) >= 0
    assert inference == pytest.approx(prefill + decode)
    assert grown["e2e_request_latency_seconds_sum"] == pytest.approx(queue + inference)
    assert grown["inter_token_latency_seconds_sum"] == pytest.approx(decode)


def test_steps_are_counted_by_their_tokens(parrot):
    before = parrot.metrics()
    parrot.json(COMPLETIONS, {"prompt": [*range(100, 140)], "max_tokens": 3})
    grown = growth(before, parrot.metrics())
    steps = [grown[f"iteration_tokens_total_bucket:{size}.0"] for size in (1, 32, 64)]
    assert (steps, grown["iteration_tokens_total_sum"]) == ([2, 2, 3], 43)


def test_http_is_counted_by_route_and_never_by_a_clients_words(parrot_folder):
    body = b'{"prompt": "a", "max_tokens": 1}'
    with launch(PARROT, parrot_folder, "--api-key", "k", "--root-path", "/llm") as server:
        server.wait_until_ready()
        key = {"x-api-key": "k"}
        replies = [
            server.request(prefix + COMPLETIONS, body, headers=headers)[1]
            for prefix, headers in (("", key), ("/llm", key), ("", {}))
        ]
        for word in ("one", "two"):
            server.request(f"/v1/responses/{word}", headers=key)
            server.request(f"/{word}", method="PATCH", headers=key)
        server.request("/health")
        families = text_string_to_metric_families(server.request("/metrics")[1].decode())
    found = {(x.name, *x.labels.values()): x.value for each in families for x in each.samples}
    assert {key[1:]: x for key, x in found.items() if key[0] == "http_requests_total"} == {
        (COMPLETIONS, "POST", "2xx"): 2,
        (COMPLETIONS, "POST", "4xx"): 1,
        ("/v1/responses/{id}", "GET", "4xx"): 2,
        ("none", "other", "4xx"): 2,
    }
    assert found["http_request_size_bytes_sum", COMPLETIONS] == 3 * len(body)
    assert found["http_response_size_bytes_sum", COMPLETIONS] == sum(map(len, replies))
    assert found["http_request_duration_highr_seconds_count",] == 7
    assert sys.platform != "linux" or found["process_resident_memory_bytes",] > 2**20


def test_drafts_are_counted_and_still_stream_token_by_token(parrot_folder):
    flags = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']
    body = {"prompt": "abc" * 6, "add_special_tokens": False, "max_tokens": 9}
    with launch(PARROT, parrot_folder, *flags) as server:
        chunks = server.wait_until_ready().stream(COMPLETIONS, body)
        counts = server.metrics()
    assert [chunk["choices"][0]["text"] for chunk in chunks] == list("abc" * 3)
    drafts, drafted, accepted = (
        counts[f"spec_decode_num_{name}_total"]
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 0 < drafts < drafted == accepted <= 3 * drafts
    assert counts["generation_tokens_total"] == 9


def test_every_sample_has_vllms_prefix_and_labels(server):
    families = text_string_to_metric_families(server.request("/metrics")[1].decode())
    samples = {sample.name: sample for family in families for sample in family.samples}
    for name, sample in samples.items():
        if name.startswith(("http_", "process_", "python_")):
            continue
        assert name.startswith("vllm:")
        assert (sample.labels["model_name"], sample.labels["engine"]) == ("smol", "0")
    cache = samples["vllm:cache_config_info"].labels
    assert int(cache["block_size"]) * int(cache["num_gpu_blocks"]) >= 2048
    assert samples["vllm:lora_requests_info"].labels["running_lora_adapters"] == ""
    assert {"vllm:num_preemptions_total", "vllm:prefix_cache_hits_total"} < samples.keys()


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_aborts_a_request_whether_it_runs_or_waits(server, stream):
    before = server.wait_for_load(0, 0)
    crowd = ENDLESS | {"prompt": ["Hi", "Ho"], "n": 2, "stream": stream}
    with closing(server.send(COMPLETIONS, crowd)):
        assert server.wait_for_load(4, 0)["kv_cache_usage_perc"] > 0
        with closing(server.send(COMPLETIONS, ENDLESS | {"stream": stream})):
            server.wait_for_load(4, 1)
        server.wait_for_load(4, 0)
    after = server.wait_for_load(0, 0)
    grown = growth(before, after)
    assert (grown["request_success_total:abort"], grown["request_success_total:length"]) == (5, 0)
    assert after["kv_cache_usage_perc"] == 0
