"""A resumed batch gives what an unbroken one gives, over a model that writes out its seed."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from stoker.cli.main import main
from stoker.config.engine import EngineArgs
from stoker.contracts.batch import Sample
from tests.server import parrot
from tests.server.harness import CHAT, COMPLETIONS
from tests.support.fake_model import use_fake_model

INPUT, OUTPUT = Path("in.jsonl"), Path("out.jsonl")
# `request(0)` to `request(2)`, as the first release answered them.
FIRST_RELEASE = Path(__file__).with_name("first_release_results.jsonl")
TALK = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 16}
ADAPTER = ["--lora-modules", "sql=adapter"]


def spell_seed(self, span, position):
    digits = f"{span.sampling.seed:016x}"
    return Sample(ord(digits[(position - span.num_prompt_tokens) % 16]), None)


def save_weights(path, last=0):
    """Larger than a piece of the hash."""
    values = np.zeros(2**21 + 9 if path.startswith("model/model") else 9, np.float32)
    values[-1] = last
    save_file({"a": values}, path)


def save_adapter(folder, last=0):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "adapter_config.json").write_text("{}")
    save_weights(f"{folder}/adapter_model.safetensors", last)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    parrot.write_tokenizer(Path("model"))
    Path("model/config.json").write_text("{}")
    save_weights("model/model.safetensors")
    monkeypatch.setattr(parrot.Parrot, "sample", spell_seed)

    def plan(args):
        sizes = {"max_num_seqs": args.max_num_seqs, "max_model_len": args.max_model_len}
        return parrot.plan(EngineArgs("model", seed=args.seed, **sizes))

    use_fake_model(plan, monkeypatch.setattr)
    # It takes any adapter's name, and answers as ever.
    monkeypatch.setattr("stoker.server.served.ServedModel.find_adapter", lambda *_: None)
    monkeypatch.setattr("stoker.server.served.ServedModel.answers_to", lambda *_: True)


def request(name, url=COMPLETIONS, **fields):
    body = {"prompt": "a"} if url == COMPLETIONS else {}
    return json.dumps({"custom_id": name, "url": url, "body": body | fields})


def run(lines, *flags, model="model"):
    INPUT.write_text("\n".join(lines))
    return main(["run-batch", model, "-i", str(INPUT), "-o", str(OUTPUT), *flags])


def samples():
    found = []
    for text in OUTPUT.read_text().splitlines():
        body = json.loads(text)["response"]["body"]
        parts = body.get("choices") or body.get("content") or body["output"][0]["content"]
        found += (part.get("text") or part["message"]["content"] for part in parts)
    return found


def test_samples_do_not_depend_on_where_a_run_was_broken():
    kinds = [
        {},
        {"prompt": ["a", "a"], "n": 2},
        {"seed": -1},
        {"url": CHAT, **TALK},
        {"url": "/v1/messages", **TALK},
        {"url": "/v1/responses", "input": "hi", "max_output_tokens": 16},
    ]
    lines = [request(number, **kind) for number, kind in enumerate(kinds * 3)]
    run(lines)
    unbroken = samples()
    assert len(set(unbroken)) == len(unbroken) == 27

    OUTPUT.write_text("".join(OUTPUT.read_text().splitlines(keepends=True)[3:10]))
    run(lines, "--max-num-seqs", "2")
    assert samples() == unbroken

    OUTPUT.unlink()
    run([*lines, request("own", seed=7, n=2)], "--seed", "1")
    assert not set(samples()) & set(unbroken)
    assert samples()[-2:] == [f"{7:016x}", f"{8:016x}"]


def test_the_first_releases_results_are_kept_whole_and_not_repeated(caplog):
    shutil.copy(FIRST_RELEASE, OUTPUT)
    assert run(map(request, range(9))) == 0
    assert OUTPUT.read_bytes().startswith(FIRST_RELEASE.read_bytes())
    assert len(set(samples())) == 9
    assert "which weights and flags made 3 of its results" in caplog.text


def test_an_empty_input_gives_an_empty_output_and_replaces_no_results(capsys):
    assert (run([]), OUTPUT.read_text()) == (0, "")
    assert "holds no requests" in capsys.readouterr().err
    run([request(0)])
    assert (run([]), len(samples())) == (1, 1)


def test_a_later_release_must_find_the_same_origin():
    shutil.rmtree("model")
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    result = json.loads(FIRST_RELEASE.read_text().splitlines()[0])
    result["response"]["request_id"] += ".checkpoint-fa483b034985.dtype-a9d706227706"
    OUTPUT.write_text(json.dumps(result))
    assert run([request(0)], "--dtype", "float32") == 0


def assert_refused(capsys, cause, lines, *flags, **options):
    before = OUTPUT.read_bytes()
    assert run([*lines, request("new")], *flags, **options) == 1
    assert f"answers from another {cause}" in capsys.readouterr().err
    assert OUTPUT.read_bytes() == before


def test_a_checkpoint_that_is_saved_over_is_another(capsys):
    run([request(0), request(1)])
    stat = Path("model/model.safetensors").stat()
    save_weights("model/model.safetensors", last=1)
    os.utime("model/model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_refused(capsys, "checkpoint (lines 1, 2)", [request(0), request(1)])


def test_an_mmproj_file_counts_where_both_runs_have_one(capsys):
    Path("m.gguf").write_bytes(b"GGUF")
    lines = [request(0), request(1)]
    assert run(lines[:1], model="m.gguf") == 0  # as a release that records no tower leaves it
    Path("mmproj-m.gguf").write_bytes(b"GGUF1")
    assert run(lines, model="m.gguf") == 0
    Path("mmproj-m.gguf").write_bytes(b"GGUF2")
    assert_refused(capsys, "tower (line 2)", lines, model="m.gguf")
    assert run(lines, "--language-model-only", model="m.gguf") == 0


def test_a_checkpoint_that_is_saved_while_it_loads_answers_nothing(monkeypatch, capsys):
    def load(self):
        save_weights("model/model.safetensors", last=1)
        return self

    monkeypatch.setattr(parrot.Parrot, "load", load)
    assert (run([request(0)]), OUTPUT.read_text()) == (1, "")
    assert "written while it was loading" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "flags", "cause"),
    [
        ("model/config.json", "", "checkpoint"),
        ("model/generation_config.json", "", "checkpoint"),
        ("model/preprocessor_config.json", "", "checkpoint"),
        ("model/1_Pooling/config.json", "", "checkpoint"),
        ("model/additional_chat_templates/tool_use.jinja", "", "checkpoint"),
        ("other/tokenizer.json", "--tokenizer other", "--tokenizer"),
        ("other/generation_config.json", "--generation-config other", "--generation-config"),
        ("other/template", "--chat-template other/template", "--chat-template"),
    ],
)
def test_every_file_that_shapes_answers_counts(file, flags, cause, capsys):
    Path("model/modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text('{"top_k": 1}')
    assert run([request(0)], *flags.split()) == 0
    Path(file).write_text('{"top_k": 2}')
    assert_refused(capsys, cause, [request(0)], *flags.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--load-format dummy",
        "--quantization fp8",
        "--kv-cache-dtype fp8",
        "--seed 1",
        "--hf-overrides.rope_theta 1",
        "--override-generation-config.top_k 1",
        "--default-chat-template-kwargs.enable_thinking false",
        "--reasoning-parser qwen3",
        "--return-tokens-as-token-ids",
    ],
)
def test_a_flag_that_shapes_answers_cannot_be_dropped(flags, capsys):
    assert run([request(0)], *flags.split()) == 0
    assert_refused(capsys, flags.split()[0].partition(".")[0], [request(0)])


def test_a_copy_of_the_model_goes_on_with_other_resources(caplog):
    run([request(0)])
    kept = OUTPUT.read_text()
    Path("model").rename("first")
    shutil.copytree("first", "model", copy_function=shutil.copy)
    Path("model/training_config.json").write_text("{}")
    save_weights("model/optimizer.safetensors")
    flags = "--threads 1 --max-num-seqs 3 --served-model-name a --load-format safetensors"
    assert run([request(0), request(1)], *flags.split()) == 0
    assert OUTPUT.read_text().startswith(kept)
    assert caplog.messages == []


@pytest.mark.parametrize("naming", [{"model": "sql"}, {"model": "model:sql"}, {"lora_path": "sql"}])
def test_an_adapter_counts_for_the_lines_that_name_it(naming, capsys):
    save_adapter("first"), save_adapter("second", last=1)
    Path("adapter").symlink_to("first")
    lines = [request(0), request(1, **naming)]
    assert run(lines, *ADAPTER) == 0
    Path("adapter").unlink()
    Path("adapter").symlink_to("second")
    assert_refused(capsys, "adapter (line 2)", lines, *ADAPTER)


def test_a_model_on_the_hub_counts_by_its_commit(capsys):
    root, flags = Path("hub/models--a--b"), ("--download-dir", "hub")
    for commit in ("1" * 40, "2" * 40):
        (root / "snapshots" / commit).mkdir(parents=True)
        (root / "snapshots" / commit / "config.json").write_text("{}")
    (root / "refs").mkdir()
    (root / "refs/main").write_text("1" * 40)
    assert run([request(0)], *flags, model="a/b") == 0
    (root / "refs/main").write_text("2" * 40)
    assert_refused(capsys, "checkpoint", [request(0)], *flags, model="a/b")
    assert run([request(0), request(1)], *flags, "--revision", "1" * 40, model="a/b") == 0


def test_the_context_counts_only_for_what_it_has_cut(capsys):
    lines = [
        request("short"),
        request("cut", prompt="a" * 60),
        request("truncated", prompt="a" * 99, truncate_prompt_tokens=-1, stop=list("0123456789")),
        request("refused", prompt="a" * 99),
    ]
    run(lines, "--max-model-len", "64")
    assert_refused(capsys, "--max-model-len (lines 2, 3)", lines, "--max-model-len", "128")
    kept = [text for text in OUTPUT.read_text().splitlines() if ".max_model_len-" not in text]
    OUTPUT.write_text("\n".join(kept))
    assert run(lines, "--max-model-len", "128") == 0
    assert "4 of 4 succeeded (1 in an earlier run)" in capsys.readouterr().err
