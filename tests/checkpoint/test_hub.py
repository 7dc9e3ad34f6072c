"""Downloads, through the hub's real client in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from collections import namedtuple

import pytest
from safetensors.torch import load_file, save_file

from tests.checkpoint.fake_hub import COMMIT, FakeHub
from tests.support.checkpoints import edit_config, random_model, save

SCRIPT = """
import sys
from stoker import LLM
from stoker.errors import StartError
try:
    LLM(sys.argv[1], revision=sys.argv[2] or None, dtype="float32")
except StartError as error:
    sys.exit(f"refused: {error}")
print("huggingface_hub" in sys.modules)
"""
# Says what it serves, and waits for the check that follows a start.
REPORT = """
import json, sys, threading
from stoker import LLM
from stoker.checkpoint import hub, hub_client
from tests.support.internals import inside, plan_of
hub_client.RETRY_SECONDS, hub.UPDATE_CHECK_SECONDS = (0, 0), 0.01
reported, look_up = threading.Event(), hub_client.look_up
def held_back(*given):
    if threading.current_thread().name == "stoker-update-check":
        reported.wait()
    return look_up(*given)
hub_client.look_up = held_back
llm = LLM("org/tiny", revision=sys.argv[1] or None, dtype="float32")
asked = "huggingface_hub" in sys.modules
print(json.dumps([plan_of(llm).summary["commit"], asked, inside(llm).tokenizer.chat_template]))
reported.set()
[each.join() for each in threading.enumerate() if each.name == "stoker-update-check"]
"""
NEWER = "beef" + "1" * 36
CLIENTS_OWN = {"blobs", "refs", "snapshots", "trees"}  # what `huggingface_hub` writes
Report = namedtuple("Report", "commit asked templates log")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("model"), max_shard_size="200KB")


@pytest.fixture
def hub(original, tmp_path):
    hub = FakeHub(shutil.copytree(original, tmp_path / "remote"))
    hub.repository = tmp_path / "home/hub/models--org--tiny"

    def python(*arguments, **variables):
        env = {name: value for name, value in os.environ.items() if "HF_" not in name}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), **variables}
        hub.requests.clear()
        hub.downloads.clear()
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    def start(model="org/tiny", revision="", **variables):
        return python("-c", SCRIPT, model, revision, **variables)

    def report(revision="", **variables):
        run = python("-c", REPORT, revision, **{"STOKER_NO_UPDATE_CHECK": ""} | variables)
        assert run.returncode == 0, run.stderr
        return Report(*json.loads(run.stdout), run.stderr)

    def doctor(model="org/tiny"):
        return json.loads(python("-m", "stoker", "doctor", model, "--port=0", "--json").stdout)

    hub.python, hub.start, hub.report, hub.doctor = python, start, report, doctor
    hub.shards = sorted(hub.folder.glob("*.safetensors"))
    yield hub
    hub.shutdown()
    hub.server_close()


def test_a_cached_model_starts_without_the_hub_or_its_client(hub):
    (hub.folder / "pytorch_model.bin").write_bytes(b"never wanted")
    assert hub.start().stdout == "True\n"
    assert set(hub.downloads) == {
        path.name for path in hub.folder.glob("*.*[ns]") if path.suffix != ".bin"
    }
    assert {path.name for path in hub.repository.iterdir()} == CLIENTS_OWN
    for revision in ("", COMMIT):
        assert hub.start(revision=revision).stdout == "False\n"
        assert hub.requests == []


@pytest.mark.slow
def test_a_partly_filled_cache_is_completed(hub):
    hub.start()
    snapshot = hub.repository / "snapshots" / COMMIT
    shard = sorted(snapshot.glob("*.safetensors"))[1]
    lost = [shard, snapshot / "generation_config.json", snapshot / "tokenizer_config.json"]
    for path in lost:
        path.resolve().unlink()
    shutil.rmtree(hub.repository / "trees")

    assert "The cache lacks generation_config.json" in hub.start(HF_HUB_OFFLINE="1").stderr
    for path in lost[1:]:
        path.unlink()
    offline = hub.start(HF_HUB_OFFLINE="1")
    assert "whether org/tiny has generation_config.json" in offline.stderr
    assert f"refused: The cache lacks {shard.name}" in offline.stderr
    assert hub.start().returncode == 0
    assert sorted(hub.downloads) == sorted(path.name for path in lost)


@pytest.mark.slow
def test_a_cold_start_outlasts_a_busy_hub_and_takes_what_a_folder_would_give(hub):
    tensors = {name: each for shard in hub.shards for name, each in load_file(shard).items()}
    save_file(tensors, hub.folder / "weights.safetensors")
    for path in hub.folder.glob("model*"):
        path.unlink()
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (hub.folder / "chat_template.jinja").write_text("{{ messages }}")
    templates = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    hub.stumbles = True
    assert hub.report()[:3] == (COMMIT, True, templates)
    assert hub.report(HF_HUB_OFFLINE="1") == (COMMIT, False, templates, "")

    # As a program that records no listing, and wants no named templates, leaves the cache.
    shutil.rmtree(hub.repository / "trees")
    shutil.rmtree(hub.repository / "snapshots" / COMMIT / "additional_chat_templates")
    assert "additional_chat_templates" in hub.report(HF_HUB_OFFLINE="1").log
    assert hub.report().templates == templates


@pytest.mark.slow
def test_the_file_that_stands_for_a_template_is_fetched_once(hub):
    edit_config(hub.folder, model_type="qwen4")
    (hub.folder / "tokenizer-compat").mkdir()
    (hub.folder / "tokenizer-compat/chat_template.jinja").write_text("{{ 4 }}")
    (hub.folder / "tokenizer_config.json").write_text("{}")
    (hub.folder / "chat_template.jinja").unlink(missing_ok=True)
    script = (
        "from stoker.checkpoint.layouts import open_tokenizer\n"
        "print(open_tokenizer('org/tiny', None).tokenizer().templates())"
    )
    assert hub.python("-c", script).stdout == "{{ 4 }}\n"
    assert hub.python("-c", script).stdout == "{{ 4 }}\n" and not hub.requests


@pytest.mark.slow
def test_a_newer_commit_is_announced_after_the_start_and_taken_if_its_branch_is_named(hub):
    assert "newer" not in hub.report().log
    hub.commit = NEWER
    stale = hub.report()
    assert (stale.commit, stale.asked) == (COMMIT, False)
    [line] = stale.log.splitlines()
    assert NEWER in line and "--revision main" in line
    assert hub.report("main").commit == NEWER
    current = hub.report()
    assert (current.commit, current.asked, current.log) == (NEWER, False, "")


@pytest.mark.slow
def test_a_cached_model_outlasts_what_the_hub_does_later(hub):
    hub.report()
    hub.commit = NEWER
    for revision, variable in [
        (COMMIT, "UNRELATED"),
        ("", "STOKER_NO_UPDATE_CHECK"),
        ("", "TRANSFORMERS_OFFLINE"),
        ("main", "HF_HUB_OFFLINE"),
    ]:
        assert hub.report(revision, **{variable: "1"})[:2] == (COMMIT, False)
        assert hub.requests == []

    edit_config(hub.folder, intermediate_size=96)
    assert "instead of [96, 72]" in hub.start(revision="main").stderr
    hub.refusal = 503, ""
    fallback = hub.report("main")
    assert fallback.commit == COMMIT and "serving the cached" in fallback.log


@pytest.mark.parametrize(
    "refusal", [(401, "RepoNotFound"), pytest.param((403, "GatedRepo"), marks=pytest.mark.slow)]
)
def test_a_cached_model_needs_no_token(hub, refusal):
    shutil.copytree(hub.folder, hub.repository / "snapshots" / COMMIT)
    (hub.repository / "refs").mkdir()
    (hub.repository / "refs/main").write_text(COMMIT)
    hub.refusal = refusal
    report = hub.report()
    assert report.commit == COMMIT and "HF_TOKEN" in report.log


def test_a_token_opens_every_download_and_is_kept_nowhere(hub, tmp_path):
    hub.token = "hf_s3cret"
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "the", "max_tokens": 1}}
    (tmp_path / "in").write_text(json.dumps(line))
    command = ["-m", "stoker", "run-batch", "org/tiny", "--engine-process", "--verbose"]
    command += ["-i", tmp_path / "in", "-o", tmp_path / "out", "--kv-cache-dir", tmp_path / "kv"]
    run = hub.python(*command, "--hf-token", hub.token, HF_TOKEN="hf_other")
    assert run.returncode == 0, run.stderr
    assert hub.peeks and set(hub.authorizations) == {"Bearer hf_s3cret"}
    assert "s3cret" not in run.stdout + run.stderr
    assert not [x for x in tmp_path.rglob("*") if x.is_file() and b"s3cret" in x.read_bytes()]
    assert "hf_token" not in (tmp_path / "out").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("token", "sent"), [("hf_wrong", "Bearer hf_wrong"), ("false", None)])
def test_a_token_that_gives_no_access_is_not_shown(hub, token, sent):
    hub.token = "hf_s3cret"
    command = ["-m", "stoker", "chat", "org/tiny", "--verbose", "--hf-token", token]
    run = hub.python(*command, HF_TOKEN=hub.token)
    assert "--hf-token if it is private" in run.stderr and "hf_wrong" not in run.stderr
    assert set(hub.authorizations) == {sent}


SMALL_FILES = {"config.json", "generation_config.json", "model.safetensors.index.json"}


def test_a_model_that_cannot_start_is_refused_before_anything_large_is_fetched(hub):
    edit_config(hub.folder, intermediate_size=96)
    hub.shards[1].write_bytes(hub.shards[1].read_bytes()[:-5])
    errors = hub.start().stderr
    assert f"{hub.shards[1].name} of org/tiny on the hub is cut short" in errors
    assert "[100, 72] instead of [96, 72]" in errors
    assert set(hub.downloads) == SMALL_FILES


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_the_doctor_reads_only_headers(hub, knows_ranges):
    hub.knows_ranges = knows_ranges
    long_header = hub.shards[0]
    tensors = {name: tensor.clone() for name, tensor in load_file(long_header).items()}
    save_file(tensors, long_header, {"note": "x" * 200_000})
    report = hub.doctor()
    assert report["problems"] == []
    assert report["tensors_checked"] == sum(len(load_file(shard)) for shard in hub.shards)
    assert report["download_bytes"] == sum(shard.stat().st_size for shard in hub.shards)
    assert set(hub.downloads) == SMALL_FILES
    assert len(hub.peeks) == (len(hub.shards) + 1 if knows_ranges else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "sentence"),
    [
        (lambda path: path.write_bytes(b""), "on the hub is not a valid safetensors file"),
        (lambda path: path.unlink(), "which its index names"),
    ],
)
def test_a_shard_that_is_empty_or_absent_on_the_hub(hub, damage, sentence):
    damage(hub.shards[1])
    [problem] = hub.doctor()["problems"]
    assert hub.shards[1].name in problem
    assert sentence in problem


@pytest.mark.slow
def test_modelopts_own_config_is_fetched(hub):
    (hub.folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NOVEL"}}')
    assert "NOVEL" in hub.doctor()["problems"][0]


def test_weights_that_the_disk_cannot_hold_are_not_fetched(hub):
    full_disk = "import os; os.statvfs = lambda _: os.statvfs_result([1, 1, 9**9, 9, 9, *[0] * 5])"
    assert "KiB of disk in" in hub.python("-c", full_disk + SCRIPT, "org/tiny", "main").stderr
    assert set(hub.downloads) == SMALL_FILES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "revision", "sentence"),
    [
        ("org/absent", "main", "org/absent is neither a folder nor a model"),
        ("org/gated", "main", "org/gated is gated: ask for access"),
        ("org/tiny", "v9", "org/tiny has no revision 'v9'"),
    ],
)
def test_a_model_that_cannot_be_had(hub, model, revision, sentence):
    assert hub.start(model, revision).stderr.startswith(f"refused: {sentence}")
