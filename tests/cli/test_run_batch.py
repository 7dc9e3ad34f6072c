"""`stoker run-batch`, over a model that repeats its prompt."""

import codecs
import fcntl
import io
import json
import os
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from stoker.cli.batch.requests import read_lines
from stoker.cli.main import main
from stoker.config.engine import EngineArgs
from tests.server import parrot
from tests.server.harness import CHAT, COMPLETIONS, PARROT, PATIENCE_SECONDS
from tests.support.fake_model import use_fake_model

INPUT, OUTPUT = Path("in.jsonl"), Path("out.jsonl")
COMMAND = ["run-batch", "model", "-i", str(INPUT), "-o", str(OUTPUT)]


@pytest.fixture(autouse=True)
def loads(tmp_path, monkeypatch):
    """Works in a folder that has the model. The list grows whenever it is loaded."""
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    parrot.write_tokenizer(Path("model"))
    loads = []
    use_fake_model(lambda a: loads.append(a) or parrot.plan(a), monkeypatch.setattr)
    return loads


def line(name, prompt=None, **fields):
    prompt = prompt or name
    body = {"prompt": prompt, "max_tokens": len(prompt.encode()), "add_special_tokens": False}
    request = {"custom_id": name, "method": "POST", "url": COMPLETIONS, "body": body | fields}
    return json.dumps(request, ensure_ascii=False)


def run(*lines, flags=(), model="model"):
    INPUT.write_text("\n".join(lines), encoding="utf-8", errors="surrogateescape")
    return main(["run-batch", str(model), *COMMAND[2:], *flags])


def results():
    return [json.loads(text) for text in OUTPUT.read_text(encoding="utf-8").splitlines()]


def answers():
    """Each custom_id with its text, or None for a failure."""
    bodies = [(each["custom_id"], each["response"]["body"]) for each in results()]
    return [(name, body and body["choices"][0]["text"]) for name, body in bodies]


def test_results_have_openais_shape_and_the_order_of_the_input(capsys):
    talk = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 9, "model": "model"}
    urls = {
        CHAT: talk,
        "/v1/messages": talk,
        "/v1/responses": {"input": "a", "max_output_tokens": 9},
    }
    others = [json.dumps({"custom_id": url, "url": url, "body": urls[url]}) for url in urls]
    assert run(line("long", "x" * 300), *others) == 0
    long, chat, message, response = results()
    assert [each["custom_id"] for each in results()] == ["long", *urls]
    assert list(long) == ["id", "custom_id", "response", "error"]
    assert (chat["response"]["status_code"], chat["error"]) == (200, None)
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == "user: hi\n"
    assert message["response"]["body"]["content"][0]["text"] == "user: hi\n"
    assert response["response"]["body"]["object"] == "response"
    assert "4/4" in capsys.readouterr().err


BAD_LINES = {
    '{"custom_id": "cut", "bo': "not valid JSON",
    "[]": "one JSON object",
    "[" * 10**5: "nested too deeply",
    '{"url": "/v1/completions", "body": {}}': "custom_id is required",
    line("first", "again"): "Line 1 has this custom_id",
    line("get").replace("POST", "GET"): "method must be POST",
    line("url").replace(COMPLETIONS, "/flush_cache"): "url must be one of",
    '{"custom_id": "bare", "url": "/v1/completions"}': "body is required",
    line("stream", stream=True): "no streams",
    line("hot", temperature=9): "temperature must be",
    line("nan", top_p=float("nan")): "top_p holds NaN",
    line("model", model="other"): "'other' does not exist",
    line("latin", "é").replace("é", "\udce9"): "invalid UTF-8",
    line("é", "a").replace("é", "\udce9"): "custom_id is not valid Unicode",
    line("huge", "x" * 2**18): "longer than",
}


def test_a_bad_line_fails_alone_with_its_number(monkeypatch, capsys):
    monkeypatch.setattr("stoker.cli.batch.requests.MAX_BODY_BYTES", 2**17)
    assert run(line("first"), "", *BAD_LINES, line("last")) == 0
    first, *failures, last = answers()
    assert (first, last) == (("first", "first"), ("last", "last"))
    assert {text for _, text in failures} == {None}
    for number, (each, words) in enumerate(
        zip(results()[1:-1], BAD_LINES.values(), strict=True), 3
    ):
        assert each["error"]["line"] == number
        assert each["error"]["message"].startswith(f"Line {number}: ")
        assert words in each["error"]["message"]
    assert f"2 of {len(BAD_LINES) + 2} succeeded" in capsys.readouterr().err

    before = OUTPUT.read_bytes()
    assert (main(COMMAND), OUTPUT.read_bytes()) == (0, before)


@pytest.mark.parametrize(
    ("mark", "encoding", "newline"),
    [
        (codecs.BOM_UTF8, "utf-8", "\r\n"),
        (b"", "utf-8", "\n \t\n\n"),
        (b"", "utf-8", "\r"),
        (b"", "utf-8", "\n\ufeff"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
        (b"", "utf-16-le", "\n"),
    ],
)
def test_a_file_reads_like_a_clean_one(mark, encoding, newline):
    names = ["añ\u2028😀", "b"]
    INPUT.write_bytes(mark + "".join(line(name) + newline for name in names).encode(encoding))
    assert main(COMMAND) == 0
    assert answers() == [(name, name) for name in names]


def test_a_utf16_file_that_is_cut_within_a_character_is_named(capsys):
    INPUT.write_bytes((line("a") + "\n").encode("utf-16")[:-1])
    assert main(COMMAND) == 1
    assert f"{INPUT} is not whole UTF-16 text" in capsys.readouterr().err


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_results_are_as_private_as_the_requests(mode):
    INPUT.write_text(line("long", "x" * 99) + "\n" + line("a"))
    usual = INPUT.stat().st_mode
    INPUT.chmod(mode)
    assert main(COMMAND) == 0
    assert OUTPUT.stat().st_mode & 0o644 == usual & (mode | 0o600)


def test_pipes_serve_as_files():
    os.mkfifo(INPUT), os.mkfifo(OUTPUT)
    threading.Thread(target=INPUT.write_text, args=(line("a"),), daemon=True).start()
    with os.fdopen(os.open(OUTPUT, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert main(COMMAND) == 0
        assert json.load(pipe)["custom_id"] == "a"


def cure(monkeypatch):
    """From now on the parrot ignores its overrides, which a rerun must repeat."""
    use_fake_model(lambda a: parrot.plan(EngineArgs(a.model)), monkeypatch.setattr)


def test_a_rerun_after_a_kill_does_only_what_is_missing(caplog, monkeypatch):
    INPUT.write_text("\n".join([line("slow", max_tokens=4000), *map(line, "abc")]))
    command = [*COMMAND, "--hf-overrides.step_seconds", "0.05"]
    with subprocess.Popen([*PARROT, *command], stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not OUTPUT.exists() or OUTPUT.read_text().count("\n") < 3:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        process.kill()
    *whole, torn = OUTPUT.read_text().splitlines()
    OUTPUT.write_text("\n".join([*whole, torn[:-9]]))

    caplog.set_level("INFO", "stoker")
    cure(monkeypatch)
    assert main([*command, "--log-requests"]) == 0
    assert len(caplog.messages) == 2
    assert answers() == [("slow", "slow" * 1000), *zip("abc", "abc", strict=True)]
    assert set(whole) < set(OUTPUT.read_text().splitlines())


@pytest.mark.parametrize("kept", [0, 3, 40, -2, -1])
def test_the_first_line_may_be_torn_anywhere(kept):
    run(line("a"))
    OUTPUT.write_bytes(OUTPUT.read_bytes()[:kept])
    assert run(line("a"), line("b")) == 0
    assert answers() == [("a", "a"), ("b", "b")]


def test_a_result_belongs_to_the_adapter_that_its_line_names():
    def ids(**adapters):
        lines = io.StringIO(f"{line('a')}\n{line('b', model='sql')}")
        return [each.id for each in read_lines(lines, "model", adapters)]

    (base, tuned), (same_base, retuned) = ids(sql="old"), ids(sql="new")
    assert base == same_base == ids()[0] and tuned != retuned


def test_mended_and_added_lines_run_and_a_finished_batch_loads_no_model(loads):
    run(line("a", top_p=2), line("b"), "{")
    kept = results()[1]
    OUTPUT.chmod(0o640)
    for _ in range(2):
        assert run(line("new"), line("a"), line("b"), line("c")) == 0
    assert [text for _, text in answers()] == ["new", "a", "b", "c"]
    assert (results()[2], len(loads), OUTPUT.stat().st_mode & 0o777) == (kept, 2, 0o640)
    assert sorted(map(str, Path().iterdir())) == ["in.jsonl", "model", "out.jsonl"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: run(line("other")),
        lambda: run(line("a", "another prompt")),
        lambda: run(line("a"), line("more")),
        lambda: run(line("a"), model=Path("model").resolve()),
        lambda: run(line("failed", top_p=2)),
        lambda: OUTPUT.write_text("notes"),
        lambda: OUTPUT.write_text('{"id": "vllm-1", "custom_id": "a", "error": null}\n'),
    ],
)
def test_another_batchs_output_is_left_alone(make, loads, capsys):
    make()
    before = OUTPUT.read_bytes(), len(loads)
    assert run(line("a")) == 1
    assert "is not the output of this batch" in capsys.readouterr().err
    assert (OUTPUT.read_bytes(), len(loads)) == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-o link", "is the input"),
        ("-o no/such/folder", "Cannot write the output file"),
        ("-o model", "Cannot write the output file"),
        ("-o locked", "Another run is writing"),
        ("-i gone", "Cannot read the input file"),
        ("-i https://files.test/a", "not a URL"),
    ],
)
def test_the_files_are_checked_before_the_model_loads(flags, words, loads, capsys):
    Path("link").symlink_to(INPUT)
    with Path("locked").open("w") as locked:
        fcntl.flock(locked, fcntl.LOCK_EX)
        assert run(line("a"), flags=flags.split()) == 1
    assert words in capsys.readouterr().err
    assert (loads, INPUT.read_text()) == ([], line("a"))


def test_a_dead_engine_ends_the_run_and_blames_no_line(capsys, monkeypatch):
    lines = [line(f"a{number}") for number in range(9)]
    flags = ["--max-num-seqs", "1", "--hf-overrides.poison", str(ord("!"))]
    assert run(*lines, line("!"), line("z"), flags=flags) == 1
    assert "stoker: poisoned" in capsys.readouterr().err
    assert all(name == text for name, text in answers())
    cure(monkeypatch)
    assert (main([*COMMAND, *flags]), len(answers())) == (0, 11)


def test_vllms_module_is_the_same_command(monkeypatch):
    INPUT.write_text(line("a"))
    monkeypatch.setattr(sys, "argv", ["", "-i", "in.jsonl", "-o", "out.jsonl", "--model", "model"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("stoker.entrypoints.openai.run_batch", run_name="__main__")
    assert answers() == [("a", "a")]
