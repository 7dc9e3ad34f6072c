"""A server in a process of its own, and plain HTTP to talk to it."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOKER = [sys.executable, "-m", "stoker"]
PARROT = [sys.executable, str(Path(__file__).with_name("parrot.py"))]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PATIENCE_SECONDS = 120
DETAILS = ("le", "finished_reason", "sleep_state")  # labels


@contextmanager
def launch(program, model, *flags, command="serve"):
    command = [*program, *command.split(), str(model), "--port", "0", *flags]
    if "PYTEST_XDIST_WORKER" in os.environ and program == STOKER and "--threads" not in flags:
        command += ["--threads", "1"]  # the other cores belong to the other workers
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.kill()


class Server:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    def wait_until_ready(self):
        self.banner = {}
        while "time" not in self.banner:
            line = self.process.stdout.readline()
            assert line, self.log()
            label, text = line.strip().split(maxsplit=1)
            self.banner[label] = text
        self.url = self.banner["address"]
        return self

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE_SECONDS)

    def send(self, path, body=None, *, method=None, headers=None):
        """Returns the connection, without waiting for the reply."""
        link = self.connect()
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        method = method or ("GET" if body is None else "POST")
        link.request(method, path, data, {"Content-Type": "application/json", **(headers or {})})
        return link

    def request(self, path, body=None, **options):
        with closing(self.send(path, body, **options)) as link:
            reply = link.getresponse()
            return reply.status, reply.read()

    def json(self, path, body=None, **options):
        status, data = self.request(path, body, **options)
        assert status == 200, data
        return json.loads(data)

    def stream(self, path, body):
        status, data = self.request(path, {**body, "stream": True})
        assert status == 200, data
        return events(data)

    def metrics(self):
        """By sample name without the prefix, with any of its `DETAILS` after a colon."""
        values = {}
        for family in text_string_to_metric_families(self.request("/metrics")[1].decode()):
            for name, labels, value, *_ in family.samples:
                detail = next(filter(None, map(labels.get, DETAILS)), None)
                values[name.removeprefix("vllm:") + (f":{detail}" if detail else "")] = value
        return values

    def wait_for(self, **wanted):
        """Returns all the metrics, once these have those values."""
        return until(lambda: wanted.items() <= (values := self.metrics()).items() and values)

    def wait_for_load(self, running, waiting):
        return self.wait_for(num_requests_running=running, num_requests_waiting=waiting)


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def events(data):
    *blocks, done, rest = data.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert all(block.startswith(b"data: ") for block in blocks)
    return [json.loads(block.removeprefix(b"data: ")) for block in blocks]
