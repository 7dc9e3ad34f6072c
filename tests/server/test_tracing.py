"""Traces as a collector gets them, and the line about throughput."""

import os
import queue
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from stoker.config.server import ServerArgs
from stoker.errors import StartError
from stoker.server.http.listener import Listener
from tests.server.harness import COMPLETIONS, PARROT, PATIENCE_SECONDS, launch

TRACE, PARENT = "12" * 16, "34" * 8


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def over_http():
    exports = queue.Queue()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                exports.put(messages.ExportTraceServiceRequest.FromString(data))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces", exports
        server.shutdown()


@pytest.fixture
def over_grpc():
    exports = queue.Queue()

    class Collector(services.TraceServiceServicer):
        def Export(self, request, _context):
            exports.put(request)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}", exports
    server.stop(None).wait()


def values(attributes):
    pairs = {each.key.removeprefix("gen_ai."): each.value for each in attributes}
    return {key: getattr(value, value.WhichOneof("value")) for key, value in pairs.items()}


@pytest.mark.parametrize("collector", ["over_http", "over_grpc"])
def test_each_prompt_is_a_span_in_its_callers_trace(parrot_folder, collector, request):
    endpoint, exports = request.getfixturevalue(collector)
    flags = ["--otlp-traces-endpoint", endpoint, "--hf-overrides.step_seconds", "0.01"]
    body = {"prompt": ["private", "hi"], "max_tokens": 3, "request_id": "r"}
    with launch(PARROT, parrot_folder, *flags, "--disable-log-stats") as server:
        server.wait_until_ready()
        began = time.time_ns()
        server.json(COMPLETIONS, body, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
        server.json(COMPLETIONS, body, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
        endless = {"prompt": "a", "max_tokens": 8000}
        with closing(server.send(COMPLETIONS, endless, headers={"traceparent": "junk"})):
            server.wait_for_load(1, 0)
        server.wait_for_load(0, 0)
        server.process.terminate()  # which sends what is left
        assert (server.process.wait(PATIENCE_SECONDS), server.log()) == (0, "")

    batches = [batch for export in exports.queue for batch in export.resource_spans]
    assert values(batches[0].resource.attributes)["service.name"] == "stoker"
    assert "private" not in str(batches)
    *traced, left = (span for batch in batches for span in batch.scope_spans[0].spans)
    assert sorted(values(span.attributes)["usage.prompt_tokens"] for span in traced) == [3, 8]
    for span in traced:
        found = values(span.attributes)
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
        assert (span.name, found["request.id"]) == ("llm_request", "cmpl-r")
        assert found["usage.completion_tokens"] == 3
        assert 0 <= found["latency.time_in_queue"] < found["latency.time_to_first_token"]
        assert found["latency.time_to_first_token"] < found["latency.e2e"]
        assert began < span.start_time_unix_nano < span.end_time_unix_nano < time.time_ns()
    assert not left.parent_span_id
    assert values(left.attributes)["response.finish_reasons"].values[0].string_value == "abort"


@pytest.mark.parametrize("endpoint", ["ftp://127.0.0.1", "http://", "127.0.0.1:port"])
def test_a_malformed_endpoint_stops_the_start(endpoint):
    with pytest.raises(StartError, match="Cannot send traces"):
        Listener(ServerArgs(port=0, otlp_traces_endpoint=endpoint))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "stoker.server.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(StartError, match="otel extra"):
        Listener(ServerArgs(port=0, otlp_traces_endpoint="http://"))


def test_throughput_is_logged_while_there_is_work(parrot_folder):
    flags = ["--log-stats-interval", "0.02", "--hf-overrides.step_seconds", "0.02"]
    with launch(PARROT, parrot_folder, *flags) as server:
        server.wait_until_ready().json(COMPLETIONS, {"prompt": "abc", "max_tokens": 20})
        log = server.log()
    busy = r"Tokens/s: [\d.,]+ in, [1-9][\d.,]+ out; requests: 1 running, 0 waiting; KV cache: "
    assert re.search(f"(?m)^{busy}", log)
    assert "0.0 in, 0.0 out; requests: 0 running, 0 waiting" not in log
