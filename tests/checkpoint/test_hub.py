"""Downloads, through the hub's real client in a process of its own."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.checkpoint.fake_hub import COMMIT, FakeHub
from tests.support.checkpoints import edit_config, random_model, save

SCRIPT = """
import sys
from stoker import LLM
from stoker.errors import StartError
try:
    LLM(sys.argv[1], revision=sys.argv[2], dtype="float32")
except StartError as error:
    sys.exit(f"refused: {error}")
print("huggingface_hub" in sys.modules)
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("model"), max_shard_size="200KB")


@pytest.fixture
def hub(original, tmp_path):
    hub = FakeHub(shutil.copytree(original, tmp_path / "remote"))
    hub.repository = tmp_path / "home/hub/models--org--tiny"

    def start(model="org/tiny", revision="main", **variables):
        env = {name: value for name, value in os.environ.items() if "HF_" not in name}
        env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), **variables}
        hub.requests.clear()
        hub.downloads.clear()
        command = [sys.executable, "-c", SCRIPT, model, revision]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    hub.start = start
    yield hub
    hub.shutdown()
    hub.server_close()


def test_a_cached_model_starts_without_the_hub_or_its_client(hub):
    (hub.folder / "pytorch_model.bin").write_bytes(b"never wanted")
    assert hub.start().stdout == "True\n"
    assert set(hub.downloads) == {
        path.name for path in hub.folder.glob("*.*[ns]") if path.suffix != ".bin"
    }
    for revision in ("main", COMMIT):
        assert hub.start(revision=revision).stdout == "False\n"
        assert hub.requests == []


def test_a_partly_filled_cache_is_completed(hub):
    hub.start()
    snapshot = hub.repository / "snapshots" / COMMIT
    shard = sorted(snapshot.glob("*.safetensors"))[1]
    lost = [shard, snapshot / "generation_config.json", snapshot / "tokenizer_config.json"]
    for path in lost:
        path.resolve().unlink()
    shutil.rmtree(hub.repository / ".no_exist")

    offline = hub.start(HF_HUB_OFFLINE="1")
    assert "whether org/tiny has generation_config.json" in offline.stderr
    assert f"refused: The cache lacks {shard.name}" in offline.stderr
    assert hub.start().returncode == 0
    assert sorted(hub.downloads) == sorted(path.name for path in lost)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_config(hub.folder, model_type="mamba")
    assert "'mamba' are not supported" in hub.start().stderr
    assert not [name for name in hub.downloads if "safetensors" in name]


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
