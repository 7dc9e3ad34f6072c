"""The command with a cache that is full, read-only, contended or cut, in processes of its own."""

import json
import os
import resource
import subprocess
import sys

import pytest
import torch

from tests.support.checkpoints import random_model, save

pytestmark = pytest.mark.slow

BODY = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "logprobs": 1}
CUT_DURING_A_STEP = """
import os, sys, threading
from stoker import LLM
from stoker.backends.cpu.library import ThreadPool
from stoker.checkpoint.weight_cache import entries

run, to_cut = ThreadPool.run, []
ThreadPool.run = lambda *given: ([os.truncate(each.path, 1 << 20) for each in to_cut], run(*given))
llm = LLM(sys.argv[1], kv_cache_memory_bytes="8M", threads=2)
[thread.join() for thread in threading.enumerate() if thread.name == "stoker-cache"]
to_cut += entries()
llm.generate({"prompt_token_ids": [5]})
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Just large enough for the cache."""
    large = random_model("llama", vocab_size=180_000, tie_word_embeddings=True)
    folder = save(large.to(torch.bfloat16), tmp_path_factory.mktemp("model"))
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": BODY}
    (folder / "batch.jsonl").write_text(json.dumps(line))
    return folder


def launch(model, home, *before, flags=(), **options):
    command = [sys.executable, "-m", "stoker", "run-batch", "--model", model, "--threads", "1"]
    command += ["-i", model / "batch.jsonl", "-o", "/dev/stdout", "--kv-cache-memory-bytes", "8M"]
    environment = os.environ | {"HOME": str(home), "STOKER_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*before, *command, *flags], env=environment, **pipes, **options)


def answer(process):
    output, log = process.communicate(timeout=120)
    assert process.returncode == 0, log
    return json.loads(output)["response"]["body"]["choices"], log


@pytest.fixture(scope="module")
def expected(model):
    return answer(launch(model, model, flags=["--weight-cache-bytes", "0"]))[0]


def test_two_first_starts_at_once_leave_one_sound_file(model, expected, tmp_path):
    both = [launch(model, tmp_path) for _ in range(2)]
    assert [answer(each)[0] for each in both] == [expected] * 2
    [path] = (tmp_path / ".cache/stoker/weights").iterdir()
    choices, log = answer(launch(model, tmp_path))
    assert (path.suffix, choices, "damaged" in log) == (".packed", expected, False)


@pytest.mark.parametrize(
    ("mount", "reason"), [("ro", "Read-only file system"), ("size=1m", "the disk nearly full")]
)
def test_a_home_that_takes_no_file_costs_one_line(model, expected, tmp_path, mount, reason):
    script = f'mount -t tmpfs -o {mount} none {tmp_path} && exec "$@"'
    before = ["sh", "-c", 'exec unshare -rm sh -c "$0" - "$@"', script]
    if subprocess.run([*before, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user cannot mount a file system")
    choices, log = answer(launch(model, tmp_path, *before))
    assert (choices, log.count(reason)) == (expected, 1)


def test_a_write_that_fails_leaves_nothing(model, expected, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    choices, log = answer(launch(model, tmp_path, preexec_fn=limit_files))
    assert (choices, log.count("File too large")) == (expected, 1)
    assert not any((tmp_path / ".cache/stoker/weights").iterdir())


def test_a_cut_in_the_middle_of_a_step_ends_with_a_line(model, tmp_path):
    environment = os.environ | {"STOKER_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", CUT_DURING_A_STEP, model]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    [path] = (tmp_path / "weights").iterdir()
    assert ended.stderr.count(f"{path} was cut short while it was in use") == 1
    assert ended.returncode == 1
