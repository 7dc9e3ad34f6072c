"""Checks that an installed stoker serves: `python -m tests.smoke`, with that environment's Python.

It needs nothing but the core's dependencies. `--emulate CPU KERNELS` runs a tiny model under QEMU
instead, and checks that stoker chooses those kernels by itself.
"""

import argparse
import importlib
import json
import math
import os
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

import stoker
from tests.server.harness import CHAT, COMPLETIONS, MODEL, PATIENCE_SECONDS, STOKER, launch

PACKAGE = Path(stoker.__file__).resolve().parent
OPTIONAL = {"av", "opentelemetry", "ray", "torch", "triton", "verl"}
PAGE = Path(__file__).resolve().parents[1] / "src/stoker/server/page"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Lima", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TINY = {"num_hidden_layers": 2, "hidden_size": 72, "intermediate_size": 96, "head_dim": 16}


@contextmanager
def serving(program, *flags):
    with launch(program, MODEL, "--strict", "--max-model-len=256", *flags) as server:
        yield server.wait_until_ready()
        server.process.terminate()
        assert server.process.wait(PATIENCE_SECONDS) == 0, server.log()
        assert "Traceback" not in server.log(), server.log()
        assert "Warning:" not in server.log(), server.log()


def answer(server, **fields):
    reply = server.json(CHAT, {"messages": QUESTION, "temperature": 0, "max_tokens": 40, **fields})
    return reply["choices"][0]["message"]["content"]


def check_imports():
    """Most modules are imported late, so a start alone would not show that they all load."""
    for file in sorted(PACKAGE.rglob("*.py")):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        try:
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL:
                raise


def check_schema(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    text = answer(server, response_format=wanted)
    assert json.loads(text) in ({"city": "Lima"}, {"city": "Paris"}), text


def check_page(server):
    assert server.request("/") == (200, (PAGE / "index.html").read_bytes())
    for file in set(PAGE.iterdir()) - {PAGE / "index.html"}:
        assert server.request(f"/page/{file.name}") == (200, file.read_bytes()), file.name


def check_real_model():
    with serving([str(Path(sysconfig.get_path("scripts"), "stoker"))]) as server:
        assert server.request("/health")[0] == 200
        text = answer(server)
        assert "Paris" in text, text
        check_schema(server)
        check_page(server)
        assert server.metrics()["generation_tokens_total"] > 0
        print(f"Python {sys.version.split()[0]}, {server.banner['kernels']}: {text}")


def logprobs(server):
    request = {"prompt": "The capital of France is", "max_tokens": 1, "echo": True, "logprobs": 0}
    return server.json(COMPLETIONS, request)["choices"][0]["logprobs"]["token_logprobs"][1:-1]


def check_emulated(cpu, kernels):
    flags = "--load-format=dummy", f"--hf-overrides={json.dumps(TINY)}", "--dtype=float32"
    flags += ("--structured-outputs-config.disable_any_whitespace=true",)
    with serving(STOKER, *flags) as server:
        expected = logprobs(server)
    with serving([f"qemu-{os.uname().machine}", "-cpu", cpu, *STOKER], *flags) as server:
        assert kernels in server.banner["kernels"], server.banner
        found = logprobs(server)
        assert len(set(found)) == 4, found
        assert math.dist(found, expected) < 1e-4, (found, expected)
        check_schema(server)
        print(f"{cpu}, {server.banner['kernels']}: the logprobs are those of this processor")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--emulate", nargs=2, metavar=("CPU", "KERNELS"))
    emulate = parser.parse_args().emulate
    assert PACKAGE.is_relative_to(Path(sys.prefix).resolve()), f"{PACKAGE} is a checkout"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["STOKER_CACHE_DIR"] = folder
        if emulate:
            check_emulated(*emulate)
        else:
            check_imports()
            check_real_model()


if __name__ == "__main__":
    main()
