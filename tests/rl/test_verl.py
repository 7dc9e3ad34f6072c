"""The plugin under the real verl. Ray probes outside addresses, so it gets its own network."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from stoker import SamplingParams
from tests.distributed.test_ray import UNSHARE, why_no_namespace
from tests.rl.conftest import PROMPT
from tests.support.internals import plan_of
from tests.support.running import generate, start

PYTHON = os.environ.get("VERL_PYTHON")  # verl needs an older transformers than the other tests


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="tests/rl/verl runs this, in an environment that has verl")
def test_verl_sleeps_updates_and_generates(pair):
    if reason := why_no_namespace():
        pytest.skip(f"no loopback-only network namespace can be made here: {reason}")
    folders = pair("llama")
    scenario = [PYTHON, Path(__file__).with_name("under_verl.py"), json.dumps(PROMPT), *folders]
    with tempfile.TemporaryDirectory() as home:  # short, since Ray puts sockets in it
        done = subprocess.run(
            [*UNSHARE, "sh", "-c", "ip link set lo up; " + shlex.join(map(str, scenario))],
            env=os.environ
            | {"HOME": home, "RAY_TMPDIR": home, "RAY_ADDRESS": "local"}
            | {"RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"},
            cwd=home,
            capture_output=True,
            text=True,
            timeout=1200,
        )
    sys.stderr.write(done.stdout + done.stderr)
    assert done.returncode == 0
    seen = json.loads(done.stdout.partition("seen: ")[2].splitlines()[0])

    settings = {"dtype": "bfloat16", "logprobs_mode": "processed_logprobs", "threads": 1}
    params = SamplingParams(
        temperature=0.7, top_p=0.9, seed=3, max_tokens=6, ignore_eos=True, logprobs=0
    )
    for step, folder in enumerate(folders):
        llm = start(folder, tensor_parallel_size=2, **settings)
        padding = range(len(llm.get_tokenizer()), plan_of(llm).vocab_size)
        params.logit_bias = dict.fromkeys(padding, -100.0)
        [output] = generate(llm, [PROMPT], params)[0].outputs
        scores = zip(output.logprobs, output.token_ids, strict=True)
        assert seen["steps"][step] == {
            "token_ids": output.token_ids,
            "log_probs": [entry[token].logprob for entry, token in scores],
            "stop_reason": "completed",
            "steps": step,
        }
    assert seen["http"] == "1"
    assert (seen["rejected"]["stop_reason"], seen["rejected"]["token_ids"]) == ("aborted", [])
    assert seen["resumed"] == seen["steps"][1]
