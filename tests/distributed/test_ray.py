"""A real Ray cluster of two nodes. Ray probes outside addresses, so it gets its own network."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from stoker import SamplingParams
from tests.models.variants import PROMPT
from tests.support.running import generate, start

UNSHARE = ["unshare", "-n", "-p", "-f", "--kill-child", "--mount-proc"]
UNSHARE += ["--map-root-user"] * (os.geteuid() != 0)
NEW_TOKENS = 6


def why_no_namespace():
    try:
        made = subprocess.run([*UNSHARE, "ip", "link", "set", "lo", "up"], capture_output=True)
    except OSError as error:
        return str(error)
    return made.returncode and (made.stderr.decode().strip() or "unshare failed")


@pytest.mark.slow
def test_a_model_is_served_over_two_nodes_until_one_is_killed(checkpoint):
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    if reason := why_no_namespace():
        pytest.skip(f"no loopback-only network namespace can be made here: {reason}")
    folder = checkpoint("gpt-oss")
    request = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0}
    scenario = [sys.executable, "-m", "tests.distributed.two_nodes", folder, json.dumps(request)]
    script = "ip link set lo up; ray get-auth-token --generate >/dev/null; "
    with tempfile.TemporaryDirectory() as home:  # short, since Ray puts sockets in it
        done = subprocess.run(
            [*UNSHARE, "sh", "-c", script + shlex.join(map(str, scenario))],
            env=os.environ
            | {"HOME": home, "RAY_TMPDIR": home, "RAY_ADDRESS": "127.0.0.1:6379"}
            | {"RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}
            | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=900,
        )
    sys.stderr.write(done.stderr)
    assert done.returncode == 0
    seen = json.loads(done.stdout.splitlines()[-1])

    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0)
    for flag, layout in (("-pp=2", {"pp_size": 2}), ("-tp=2", {"tp_size": 2})):
        [result] = generate(start(folder, threads=1, **layout), [PROMPT], params)
        [output] = result.outputs
        scores = zip(output.logprobs, output.token_ids, strict=True)
        assert seen[flag]["logprobs"] == [entry[token].logprob for entry, token in scores]
        assert seen[flag]["nodes"] == 2
    assert seen["status"] >= 500 and seen["health"] == 503
    assert "Rank " in seen["message"] and f"Ray node {seen['killed'][:8]}" in seen["message"]
