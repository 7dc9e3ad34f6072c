"""Follows a page from top to bottom, as a reader would."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from tests.docs.stand_ins import PREAMBLES, with_small_model
from tests.server.harness import PATIENCE_SECONDS, STOKER, launch

LANGUAGES = ("python", "sh", "console", "yaml")
USUAL_PORT = "8000"
_LOOPBACK = re.compile(r"http://(?:127\.0\.0\.1|localhost):(\d+)(?![\w.:@-])")
_DOES_NOT_FIT = "--kv-cache-memory-bytes 71g"  # sizes another machine, so the status may be 1


def outside_urls(text):
    return re.findall(r"\w+://\S*", _LOOPBACK.sub("", text))


class Reader(ExitStack):
    """`stoker serve` gets a free port, to which later examples are sent for the one it names."""

    def __init__(self, usual_server):
        super().__init__()
        self._usual_server = usual_server
        self._servers = {}

    def follow(self, example):
        text = with_small_model(example.text).removeprefix(".venv/bin/")
        assert not outside_urls(text), example
        text = _LOOPBACK.sub(lambda url: self._address(url[1]), text)
        match example.language:
            case "python":
                _run(sys.executable, "-c", PREAMBLES.get(example.page, "") + text)
            case "yaml":
                Path("config.yaml").write_text(text)
                _run(*STOKER, "doctor", "--config", "config.yaml", "--port", "0")
            case "console":
                command, shown = text.removeprefix("$ ").split("\n", 1)
                assert _labels(_shell(command)) == _labels(shown), example
            case "sh" if text.startswith("stoker serve "):
                self._serve(shlex.split(text, comments=True)[2:])
            case "sh" if _DOES_NOT_FIT in text:
                assert "KV cache" in _shell(text, statuses=(0, 1))
            case "sh":
                _shell(text)

    def _address(self, port):
        if port == USUAL_PORT and port not in self._servers:
            return self._usual_server.url
        return self._servers[port].url

    def _serve(self, words):
        named = dict(pairwise(words)).get("--port", USUAL_PORT)
        flags = [*words, "--port", "0", "--host", "127.0.0.1"]
        server = self.enter_context(launch(STOKER, *flags)).wait_until_ready()
        assert server.json("/v1/models")["data"]
        self._servers[named] = server


def _shell(command, statuses=(0,)):
    return _run("bash", "-eo", "pipefail", "-c", command, statuses=statuses)


def _run(*command, statuses=(0,)):
    typed = "Name a colour.\n"
    done = subprocess.run(
        command, input=typed, capture_output=True, text=True, timeout=5 * PATIENCE_SECONDS
    )
    assert done.returncode in statuses, f"{command[-1]}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def _labels(output):
    """The figures beside them depend on the machine."""
    return [line.split("  ")[0] for line in output.splitlines()]
