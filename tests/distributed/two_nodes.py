"""What `test_ray.py` runs within its namespace, whose end is the end of every process here."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

from tests.server.harness import COMPLETIONS, PATIENCE_SECONDS, STOKER, launch

NODE = "ray start --block --node-ip-address=127.0.0.1 --num-cpus=1 --object-store-memory=100000000"


def start_node(*flags):
    return subprocess.Popen([*NODE.split(), *flags], stdout=sys.stderr, start_new_session=True)


def eventually(holds):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def head_listens():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", 6379)) == 0


def main(folder, request):
    interfaces = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True)
    assert [line.split()[0] for line in interfaces.splitlines()] == ["lo"], "not isolated"
    import ray

    start_node("--head", "--include-dashboard=false", "--port=6379")
    eventually(head_listens)
    second = start_node("--address=127.0.0.1:6379", '--resources={"second": 1}')
    ray.init(address="auto")
    eventually(lambda: ray.cluster_resources().get("CPU") == 2)
    [doomed] = [node["NodeID"] for node in ray.nodes() if "second" in node["Resources"]]

    seen = {"killed": doomed}
    for layout in ("-pp=2", "-tp=2"):  # the second has room only if the first has left nothing
        flags = layout, "--distributed-executor-backend=ray", "--dtype=float32"
        flags += ("--engine-process",) * (layout == "-pp=2")  # which is then Ray's driver
        with launch(STOKER, folder, *flags, "--kv-cache-memory-bytes=64M") as server:
            [choice] = server.wait_until_ready().json(COMPLETIONS, request)["choices"]
            groups = ray.util.placement_group_table().values()
            [nodes] = [each["bundles_to_node_id"] for each in groups if each["state"] == "CREATED"]
            scores = choice["logprobs"]["token_logprobs"]
            seen[layout] = {"logprobs": scores, "nodes": len(set(nodes.values()))}
            if layout == "-tp=2":
                seen |= lose(second, server)
    print(json.dumps(seen), flush=True)


def lose(node, server):
    endless = {"prompt": [5, 6, 7], "max_tokens": 50_000, "ignore_eos": True}
    with closing(server.send(COMPLETIONS, endless)) as link:
        server.wait_for_load(1, 0)
        killed_at = time.monotonic()
        os.killpg(node.pid, signal.SIGKILL)
        reply = link.getresponse()
        message = json.loads(reply.read())["error"]["message"]
    print(f"After {time.monotonic() - killed_at:.1f} s: {message}", file=sys.stderr)
    return {"status": reply.status, "message": message, "health": server.request("/health")[0]}


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
