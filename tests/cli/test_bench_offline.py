"""`stoker bench throughput` and `latency`, on a tiny model."""

import json
import statistics

import pytest
from transformers import AutoTokenizer

from stoker import LLM
from stoker.cli.main import main
from tests.server.parrot import write_tokenizer
from tests.support.checkpoints import random_model

TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("model"))
    random_model("llama", vocab_size=288).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def bench(model, tmp_path):
    """Runs a command, and returns its JSON."""

    def run(command, flags):
        path = tmp_path / "new" / "figures.json"
        line = f"bench {command} --model {model} --threads 1 --max-model-len 64 {flags}"
        return main(f"{line} --output-json {path}".split()) or json.loads(path.read_text())

    return run


@pytest.fixture
def calls(monkeypatch):
    """The results of each call of `LLM.generate`."""
    results, generate = [], LLM.generate

    def recorded(*args, **keywords):
        results.append(generate(*args, **keywords))
        return results[-1]

    monkeypatch.setattr(LLM, "generate", recorded)
    return results


def test_throughput_counts_every_reply_and_no_warm_up(bench, calls, capsys):
    flags = "--backend vllm --input-len 40 --output-len 3 --num-prompts 5 --n 2 --num-warmups 7"
    figures = bench("throughput", flags)
    warming, timed = calls
    assert (len(warming), {each.num_cached_tokens for each in timed}) == (7, {0})
    assert (figures["num_requests"], figures["total_num_tokens"]) == (5, 5 * (40 + 2 * 3))
    assert figures["tokens_per_second"] == pytest.approx(230 / figures["elapsed_time"])
    assert "Total num output tokens:  30\n" in capsys.readouterr().out


def test_throughput_reads_the_files_of_bench_serve(bench, calls, model, tmp_path):
    tokenizer, path = AutoTokenizer.from_pretrained(model), tmp_path / "prompts"
    path.write_text(json.dumps([{"conversations": [{"value": "Why so?"}, {"value": "Because"}]}]))
    bench("throughput", f"--dataset-path {path} --no-oversample")
    path.write_text('{"prompt": "Hi"}')
    bench(
        "throughput", f"--dataset-path {path} --dataset-name custom --num-prompts 1 --output-len 2"
    )
    found = [(x.prompt_token_ids, len(x.outputs[0].token_ids)) for [x] in calls]
    assert found == [
        (tokenizer.encode("Why so?"), len(tokenizer.encode("Because"))),
        (tokenizer.encode("<user>Hi", add_special_tokens=False), 2),
    ]


@pytest.mark.parametrize(("flag", "cached"), [("", 0), ("--enable-prefix-caching", 32)])
def test_latency_times_whole_batches(bench, calls, flag, cached):
    flags = "--input-len 40 --output-len 2 --batch-size 3 --num-iters-warmup 1 --num-iters 3"
    figures = bench("latency", f"{flags} {flag}")
    assert [len(each) for each in calls] == [3] * 4
    assert {each.num_cached_tokens for each in calls[-1]} == {cached}
    assert len(figures["latencies"]) == 3
    assert figures["percentiles"]["50"] == statistics.median(figures["latencies"])


def test_latency_of_a_beam_search(bench, calls):
    flags = "--use-beam-search --n 2 --output-len 2 --num-iters-warmup 0 --num-iters 1"
    assert bench("latency", flags)["avg_latency"] > 0 and not calls


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("latency", "--input-len 60 --output-len 5", "needs a context of 65 tokens"),
        ("throughput", "--backend hf", "--backend must be"),
        ("throughput", "--lora-path x", "--lora-path is not supported"),
    ],
)
def test_what_cannot_be_measured_is_refused(bench, capsys, command, flags, message):
    assert bench(command, flags) == 1
    assert message in capsys.readouterr().err
