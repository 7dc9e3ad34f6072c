import argparse
import json
import random
import re
import socket
import statistics
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import msgspec
import pytest

from stoker.cli.bench import serve, serve_report
from stoker.cli.bench.client import Client, Recording
from stoker.cli.bench.load import Job, Percentiles, Workload, send, summarise
from stoker.cli.bench_options import BenchServeArgs
from stoker.cli.main import main
from stoker.server.api.decisions.openai import DecisionsBody
from stoker.server.api.decisions.system_one import SystemOneBody


def line(event):
    return b"data: " + json.dumps(event).encode() + b"\n"


def piece(text="x", finish_reason=None):
    return line({"choices": [{"text": text, "finish_reason": finish_reason}]})


def delta(finish_reason=None, **fields):
    return line({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


def usage(prompt_tokens, completion_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return line({"choices": [], "usage": counts})


class Peer(BaseHTTPRequestHandler):
    """An OpenAI-compatible server that counts 1000 tokens in every prompt."""

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "peer-model"}]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.answer(200, json.dumps({"count": len(body["prompt"].split())}).encode())
            return
        with self.server.lock:
            self.server.seen.append((self.path, self.headers["Authorization"], body))
            number = len(self.server.seen)
        if number in self.server.failing:
            self.answer(503, b'{"error": {"message": "busy\\u001b[2J"}}')
        elif "questions" in body:
            self.answer(200, b'{"usage":\n{"input_tokens": 1000, "output_tokens": 3}}')
        else:
            count = body["max_tokens"]
            self.answer(200, piece() * (count - 1) + piece("x", "length") + usage(1000, count))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Keeps stderr for the command under test."""


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.seen, server.failing, server.lock = [], (), threading.Lock()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def bench(peer, flags=""):
    url = f"http://127.0.0.1:{peer.server_port}"
    return main(f"bench --url {url} --requests 6 --concurrency 2 {flags}".split())


def test_the_load_is_as_asked_and_the_counts_are_the_servers(peer, capsys):
    flags = "--prompt-tokens 5 --prefix-tokens 7 --output-tokens 3 --api-key k --json"
    assert bench(peer, flags) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["succeeded"], report["prompt_tokens"], report["output_tokens"]) == (6, 6000, 18)
    _trial, *seen = peer.seen
    assert {(path, key, body["model"]) for path, key, body in seen} == {
        ("/v1/completions", "Bearer k", "peer-model")
    }
    prompts = [tuple(body["prompt"]) for *_, body in seen]
    assert {len(prompt) for prompt in prompts} == {12}
    assert (len({prompt[:7] for prompt in prompts}), len(set(prompts))) == (1, 6)


def test_prompts_repeat_only_with_a_seed(peer):
    def prompts(flags):
        peer.seen.clear()
        bench(peer, flags)
        return sorted(body["prompt"] for *_, body in peer.seen)

    assert prompts("--seed 1") == prompts("--seed 1")
    assert prompts("") != prompts("")


def test_the_chat_route_gets_words(peer):
    assert bench(peer, "--api chat --prompt-tokens 9 --model named") == 0
    path, _, body = peer.seen[-1]
    assert (path, body["model"]) == ("/v1/chat/completions", "named")
    assert len(body["messages"][0]["content"].split()) == 9


def test_failures_are_reported_and_fail_the_command(peer, capsys):
    peer.failing = (3, 5)
    assert bench(peer) == 1
    out, err = capsys.readouterr()
    assert "4 of 6" in out
    assert "2 failed: HTTP 503: busy\\x1b[2J" in out
    assert err.startswith("stoker: 2 of 6 requests failed")


def test_a_server_that_takes_no_request_ends_the_run_early(peer, capsys):
    peer.failing = range(100)
    assert bench(peer) == 1
    assert "trial request" in capsys.readouterr().err
    assert len(peer.seen) == 1


@pytest.mark.parametrize(("listens", "cause"), [(False, "Connection refused"), (True, "timed out")])
def test_a_server_that_is_down_or_silent(listens, cause, capsys):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        url = f"127.0.0.1:{port.getsockname()[1]}"
        assert main(["bench", "--url", url, "--timeout", "0.05"]) == 1
    assert capsys.readouterr().err == f"stoker: Cannot read http://{url}/v1/models: {cause}.\n"


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_url_may_go_on_to_a_route(tail):
    assert Client(f"https://host/proxy{tail}", None, 1).url == "https://host/proxy/v1"


def test_the_figures_of_known_streams():
    completion = [(1, piece()), (2, piece()), (3, piece()), (9, piece("", "length"))]
    chat = [(0, delta(role="assistant", content="")), (3, delta(content="a"))]
    chat += [(7, delta(content="b")), (9, delta("stop")), (9, usage(20, 2)), (9, b"data: [DONE]")]
    recordings = [Recording(0, [*completion, (9, usage(10, 3))]), Recording(0, chat)]
    result = summarise(Workload(2, 2, 10, 3), recordings, seconds=10)
    assert result.first_token_ms == Percentiles(median=2000, p99=3000)
    assert result.gap_ms == Percentiles(median=1000, p99=4000)
    assert (result.output_tokens_per_second, result.total_tokens_per_second) == (0.5, 3.5)
    assert result.stream_tokens_per_second == (1 + 0.25) / 2
    assert (result.short_replies, result.failures) == (1, {})


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([piece()], "ended early"),
        ([piece("x", "length")], "no token counts"),
        ([piece("x", "abort"), usage(1, 1)], "'abort'"),
        ([piece(), line({"error": {"message": "oom"}})], "error in the stream: oom"),
        ([b"data: <html>"], "not in OpenAI's format"),
        ([b"data: [1]"], "not in OpenAI's format"),
    ],
)
def test_a_broken_stream_is_a_failure(lines, cause):
    result = summarise(Workload(1, 1, 1, 1), [Recording(0, list(enumerate(lines)))], seconds=1)
    (failure,) = result.failures
    assert cause in failure
    assert (result.succeeded, result.output_tokens_per_second, result.gap_ms) == (0, 0, None)


def bench_serve(peer, flags):
    return main(f"bench serve --port {peer.server_port} --dataset-name random {flags}".split())


def test_bench_serve_sends_what_vllms_flags_ask_and_saves_its_keys(peer, capsys, tmp_path):
    flags = "--num-prompts 40 --max-concurrency 3 --random-input-len 10 --random-output-len 4"
    flags += " --random-range-ratio 0.5 --random-prefix-len 2 --top-k 7 --extra-body.n 1"
    flags += " --model org/m --served-model-name small --header authorization=mine"
    flags += f" --backend vllm --save-result --result-dir {tmp_path}/new --metadata tp=1"
    assert bench_serve(peer, flags) == 0
    _trial, *seen = peer.seen
    bodies = [body for *_, body in seen]
    assert {(key, x["model"], x["top_k"], x["n"]) for _, key, x in seen} == {
        ("mine", "small", 7, 1)
    }
    assert not any("temperature" in body for body in bodies)
    assert {len(body["prompt"]) for body in bodies} <= set(range(7, 18))
    assert {body["max_tokens"] for body in bodies} == {2, 3, 4, 5, 6}
    [path] = (tmp_path / "new").glob("vllm-infqps-concurrency3-m-*.json")
    saved = json.loads(path.read_text())
    assert saved["total_output_tokens"] == sum(body["max_tokens"] for body in bodies)
    assert (saved["completed"], saved["request_rate"], saved["tp"]) == (40, "inf", "1")
    assert 1 <= saved["max_concurrent_requests"] <= 3
    out, err = capsys.readouterr()
    assert f"{'P99 TTFT (ms):':<40} {saved['p99_ttft_ms']:.2f}\n" in out
    assert "E2EL" not in out and "no effect" not in err


def test_bench_serve_joins_the_endpoint_to_a_url_with_v1(peer):
    url = f"http://127.0.0.1:{peer.server_port}/v1"
    assert bench_serve(peer, f"--num-prompts 1 --base-url {url} --endpoint /completions") == 0
    assert {path for path, *_ in peer.seen} == {"/v1/completions"}


def test_bench_serve_appends_and_keeps_failures_in_their_places(peer, tmp_path):
    peer.failing, path = (3,), tmp_path / "r.json"
    flags = "--num-prompts 3 --max-concurrency 1 --backend openai-chat --input-len 5 --output-len 2"
    flags += f" --append-result --save-detailed --result-filename {path}"
    assert (bench_serve(peer, flags), bench_serve(peer, flags)) == (1, 0)
    first, second = map(json.loads, path.read_text().splitlines())
    assert (first["output_lens"], second["output_lens"]) == ([2, 0, 2], [2, 2, 2])
    assert first["errors"][1].startswith("HTTP 503")
    assert {path for path, *_ in peer.seen} == {"/v1/chat/completions"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset-name sonnet", "--dataset-name must be"),
        ("--num-prompts 0", "at least 1 for the random dataset"),
        ("--dataset-name custom", "--dataset-path and --dataset-name"),
        ("--dataset-name custom --dataset-path /dev/null/x", "Cannot read /dev/null/x"),
        ("--endpoint /v1/chat/completions", "--endpoint must end in /v1/completions"),
        ("--request-rate 0", "--request-rate must be"),
        ("--random-range-ratio 1", "--random-range-ratio must be"),
        ("--goodput itl:5", "--goodput must be"),
        ("--header s3cret", "--header must be words like NAME=VALUE.\n"),
        ("--model m --save-result --result-dir /dev/null/x", "Cannot write /dev/null/x"),
    ],
)
def test_bench_serve_refuses_before_it_sends(peer, capsys, flags, message):
    assert (bench_serve(peer, flags), peer.seen) == (1, [])
    assert message in capsys.readouterr().err


def sent_from(peer, folder, data, flags, name="custom"):
    """The paths and the bodies of the timed requests, in their order."""
    (path := folder / "prompts").write_bytes(data)
    peer.seen.clear()
    flags = f"--dataset-name {name} --dataset-path {path} --max-concurrency 1 {flags}"
    assert bench_serve(peer, flags) == 0
    return {path for path, *_ in peer.seen}, [body for *_, body in peer.seen[1:]]


LINES = '{"prompt": "é\u2028", "output_tokens": 2}\r\n\r\n{"prompt": "b", "output_tokens": "3"}'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_custom_prompts_repeat_with_their_own_lengths(peer, tmp_path, encoding):
    flags = "--num-prompts 3 --disable-shuffle --custom-output-len -1 --skip-chat-template"
    paths, bodies = sent_from(peer, tmp_path, LINES.encode(encoding), flags)
    assert paths == {"/v1/completions"}
    found = [(x["prompt"], x["max_tokens"], x["ignore_eos"]) for x in bodies]
    assert found == [("é\u2028", 2, False), ("b", 3, False), ("é\u2028", 2, False)]


def test_custom_prompts_get_the_servers_template(peer, tmp_path, capsys):
    flags = "--no-oversample --output-len 5 --ignore-eos --random-input-len 9"
    paths, bodies = sent_from(peer, tmp_path, LINES.encode(), flags)
    assert paths == {"/v1/chat/completions"}
    found = sorted((x["messages"][0]["content"], x["max_tokens"], x["ignore_eos"]) for x in bodies)
    assert found == [("b", 5, True), ("é\u2028", 5, True)]
    err = capsys.readouterr().err
    assert "--random-input-len has no effect: the dataset is custom" in err
    assert "gives 2 of 1000 prompts, so no more are sent" in err


def test_no_count_takes_a_whole_file(peer, tmp_path, capsys):
    _, bodies = sent_from(peer, tmp_path, LINES.encode(), "--num-prompts -1")
    assert (len(bodies), capsys.readouterr().err) == (2, "")


def test_a_script_runs_the_benchmark_and_gets_its_figures(peer, caplog):
    from stoker.benchmarks import serve

    serve.add_cli_args(parser := argparse.ArgumentParser())
    flags = f"--port {peer.server_port} --num-prompts 3 --random-input-len 5 --temperature 0"
    flags += " --random-range-ratio 0 --metric-percentiles 50,90 --header authorization=mine"
    args = parser.parse_args(flags.split())
    args.input_len, args.output_len, peer.failing = 1024, 2, (2,)
    figures = serve.main(args)
    assert (figures["completed"], figures["failed"], figures["total_output_tokens"]) == (2, 1, 4)
    assert "p90_ttft_ms" in figures and not caplog.records
    _, key, body = peer.seen[-1]
    assert (key, len(body["prompt"]), body["temperature"]) == ("mine", 1024, 0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "holds no prompt"),
        (b'\n{"prompt": "a",}', "Line 2 of .* is not one JSON value"),
        (b'{"text": "a"}', "Line 1 of .* missing required field `prompt`"),
        (b'{"prompt": "a"}', "Line 1 of .* needs output_tokens"),
        (b'{"prompt": "\xe9"}', "save it as UTF-8"),
    ],
)
def test_a_bad_custom_file_is_named_before_anything_is_sent(peer, tmp_path, capsys, data, message):
    (path := tmp_path / "prompts").write_bytes(data)
    flags = f"--dataset-name custom --dataset-path {path} --custom-output-len -1"
    assert (bench_serve(peer, flags), peer.seen) == (1, [])
    assert re.search(message, capsys.readouterr().err)


def test_sharegpt_takes_first_turns_of_a_usual_length(peer, tmp_path):
    lengths = [(4, 4), (3, 9), (9, 3), (1025, 9), (1024, 1025), (9,), (1024, 7, 1)]
    talks = [{"conversations": [{"value": "a " * n} for n in turns]} for turns in lengths]
    talks[0]["image"] = ""
    _, bodies = sent_from(peer, tmp_path, json.dumps(talks).encode(), "--no-oversample", "sharegpt")
    assert sorted((len(x["prompt"].split()), x["max_tokens"]) for x in bodies) == [
        (4, 4),
        (1024, 7),
    ]


def test_sharegpt_with_media_is_refused(peer, tmp_path, capsys):
    (path := tmp_path / "talks").write_text('[{}, {"image": "cat.png"}]')
    assert bench_serve(peer, f"--dataset-name sharegpt --dataset-path {path}") == 1
    assert f"Conversation 2 of {path} has media" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("backend", "route", "schema", "field"),
    [
        ("openai-decisions", "/v1/decisions", DecisionsBody, "input"),
        ("vllm-systemone", "/v1/systemone", SystemOneBody, "state"),
    ],
)
def test_decisions_are_timed_whole(peer, tmp_path, capsys, backend, route, schema, field):
    flags = f"--backend {backend} --endpoint {route} --num-prompts 1 --output-len 9"
    paths, bodies = sent_from(peer, tmp_path, b'{"prompt": "a"}', flags)
    assert (paths, set(bodies[0]), bodies[0][field]) == (
        {route},
        {"model", field, "questions"},
        "a",
    )
    assert len(msgspec.convert(bodies[0], schema).questions) == 3
    out, err = capsys.readouterr()
    assert re.search("Total input tokens: +1000", out)
    assert "E2EL" in out and "TTFT" not in out
    assert err == "--output-len has no effect: a decision generates no reply.\n"


def test_probes_are_counted_apart(peer, capsys):
    flags = "--num-prompts 2 --output-len 3 --request-rate 10 --probe-request-rate 50"
    assert bench_serve(peer, flags) == 0
    probes = [body["max_tokens"] for *_, body in peer.seen if body["prompt"] == "Hi"]
    out = capsys.readouterr().out
    assert set(probes) == {1}
    assert re.search(f"Probe requests completed: +{len(probes)}\n", out)
    assert re.search("Total generated tokens: +6\n", out)


@pytest.mark.parametrize(("burstiness", "variation"), [("1", 1), ("0.25", 2), ("inf", 0)])
def test_arrivals_have_the_rate_and_the_spread_of_a_gamma_process(burstiness, variation):
    args = BenchServeArgs(request_rate=8, burstiness=burstiness)
    times = serve._due_times(args, random.Random(0), 4000)
    gaps = [b - a for a, b in pairwise(times)]
    assert times[-1] == pytest.approx(500)
    assert statistics.stdev(gaps) * 8 == pytest.approx(variation, rel=0.1, abs=1e-6)


def test_no_request_is_sent_before_it_is_due():
    began = time.perf_counter()
    jobs = [Job(due, lambda: Recording(time.perf_counter())) for due in (0, 0.02, 0.04)]
    recordings, _ = send(jobs, concurrency=2)
    assert all(x.sent_at - began >= job.due for x, job in zip(recordings, jobs, strict=True))


def test_vllms_figures_of_known_streams():
    slow = [(1, piece()), (1.5, piece()), (5, piece("x", "length")), (5, usage(10, 3))]
    quick = [(2.5, piece()), (2.75, piece("xxx", "length")), (3, usage(20, 4))]
    recordings = [Recording(0, slow), Recording(2, quick), Recording(0, failure="refused")]
    args = BenchServeArgs(
        goodput=["ttft:1000", "e2el:900"], percentile_metrics="tpot,itl,e2el", metric_percentiles=75
    )
    found = serve_report.figures(args, recordings, seconds=10)
    expected = {"completed": 2, "failed": 1, "request_goodput": 0.1, "total_token_throughput": 3.7}
    expected |= {"max_output_tokens_per_s": 4, "max_concurrent_requests": 2}
    expected |= {"mean_tpot_ms": (2000 + 250 / 3) / 2, "median_itl_ms": 500, "p75_itl_ms": 2000}
    expected |= {"mean_e2el_ms": 2875, "std_e2el_ms": 2125}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
