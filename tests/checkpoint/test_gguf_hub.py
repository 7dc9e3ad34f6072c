"""GGUF models on the hub, through its real client in a process of its own."""

import shutil

import pytest

from tests.checkpoint.fake_hub import COMMIT
from tests.checkpoint.gguf_bytes import split
from tests.checkpoint.test_hub import CLIENTS_OWN, NEWER, SCRIPT, hub  # noqa: F401
from tests.models.variants import VARIANTS
from tests.support.checkpoints import random_model, save
from tests.support.gguf_files import converted

# ruff: noqa: F811

USUAL = "tiny-Q8_0.gguf"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Its config needs the values of a tensor: `rope_freqs.weight`."""
    family, settings = VARIANTS["llama-rope-llama3"]
    model = random_model(family, **settings | {"hidden_size": 96})
    return converted(save(model, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def original(file, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("published")).joinpath("F16").mkdir()
    file.write(folder / USUAL, "Q8_0")
    split(
        file.write(tmp_path_factory.mktemp("whole") / "a.gguf", "F16"), folder / "F16/tiny-F16", 20
    )
    for name in (".gitattributes", "mmproj-tiny-Q8_0.gguf", "tiny-Q2_K.gguf"):
        (folder / name).write_text("never read")
    return folder


def test_only_the_chosen_file_is_fetched_and_only_once(hub):
    at_once = "from stoker.checkpoint import hub_client; hub_client.LOG_SECONDS = 0"
    first = hub.python("-c", at_once + SCRIPT, "org/tiny:q8_0", "")
    assert first.stdout == "True\n" and f"{USUAL}: 100%" in first.stderr
    assert hub.downloads == [".gitattributes", USUAL]
    assert {path.name for path in hub.repository.iterdir()} == CLIENTS_OWN
    assert hub.start("org/tiny").stdout == "False\n"
    assert hub.requests == []


@pytest.mark.slow
def test_parts_in_a_folder_under_each_spelling(hub):
    assert hub.start("hf.co/org/tiny:F16").returncode == 0
    first, second = hub.downloads[1:]
    assert (first, second) == tuple(f"F16/tiny-F16-0000{n}-of-00002.gguf" for n in (1, 2))
    for name in (f"org/tiny/{second}", f"https://huggingface.co/org/tiny/blob/main/{first}?x=1"):
        assert hub.start(name, HF_HUB_OFFLINE="1").stdout == "False\n"
    assert f"The cache lacks {USUAL}" in hub.start("org/tiny", HF_HUB_OFFLINE="1").stderr
    unknown = hub.start("org/tiny:Q6_K").stderr
    assert "one of F16, Q2_K, Q8_0." in unknown and "--revision main" in unknown


@pytest.mark.slow
def test_a_batch_tells_the_files_of_one_commit_apart(hub):
    script = (
        "from stoker import EngineArgs; from stoker.cli.batch.sources import model_sources\n"
        "for tag in ('', ':Q2_K'):\n"
        "    print(model_sources(EngineArgs('org/tiny' + tag))['checkpoint'].digest)"
    )
    assert hub.python("-c", script).stdout.split() == [
        f"{COMMIT}:{x}" for x in (USUAL, "tiny-Q2_K.gguf")
    ]


@pytest.mark.slow
def test_a_file_that_another_program_has_cached(hub):
    (snapshot := hub.repository / "snapshots" / COMMIT).mkdir(parents=True)
    shutil.copy(hub.folder / USUAL, snapshot)
    (hub.repository / "refs").mkdir()
    (hub.repository / "refs/main").write_text(COMMIT)
    assert (hub.start("org/tiny:Q8_0").stdout, hub.requests) == ("False\n", [])
    assert hub.start("org/tiny", HF_HUB_OFFLINE="1").stdout == "False\n"


@pytest.mark.slow
def test_a_newer_commit_is_taken_if_its_branch_is_named(hub):
    hub.report()
    hub.commit = NEWER
    assert hub.report("main").commit == hub.report(HF_HUB_OFFLINE="1").commit == NEWER


@pytest.mark.slow
@pytest.mark.parametrize("knows_ranges", [True, False])
def test_the_doctor_reads_a_long_header_once_and_no_more(hub, file, knows_ranges):
    hub.knows_ranges = knows_ranges
    long = type(file)("llama", file.keys | {"general.description": "x" * 5_000_000}, file.tensors)
    with long.write(path := hub.folder / USUAL, "Q8_0").open("ab") as opened:
        opened.truncate(40_000_000)
    report = hub.doctor("org/tiny:Q8_0")
    assert (report["problems"], report["tensors_checked"]) == ([], len(file.tensors))
    assert report["download_bytes"] == path.stat().st_size
    assert hub.downloads == [".gitattributes"]
    assert (5_000_000 < sum(size for _, size in hub.peeks) < 10_100_000) == knows_ranges


@pytest.mark.slow
def test_what_cannot_run_is_not_downloaded(hub, file):
    def refusal(name):
        errors = hub.start(name).stderr
        assert set(hub.downloads) <= {".gitattributes"}
        return errors

    (path := hub.folder / USUAL).write_bytes(path.read_bytes()[:-100])
    next(hub.folder.glob("F16/*00002-of*")).unlink()
    assert f"{USUAL} of org/tiny on the hub is cut short" in refusal("org/tiny")
    assert "lacks F16/tiny-F16-00002-of-00002.gguf" in refusal("org/tiny:F16")
    type(file)("llama", file.keys | {"tokenizer.ggml.pre": "novel"}, file.tensors).write(path)
    assert "'novel'" in refusal("org/tiny")
