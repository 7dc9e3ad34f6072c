"""A trainer's turn over HTTP."""

import json
from contextlib import closing
from select import select

import pytest
from safetensors.torch import save

from tests.rl.conftest import PROMPT, tensors_of
from tests.server.harness import CHAT, COMPLETIONS, STOKER, launch

FLAGS = ["--threads=1", "--kv-cache-memory-bytes=4M", "--max-model-len=256", "--dtype=bfloat16"]
ASK = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 0}
CHECKER = "/weight_checker"
RPC, RELOAD = "/collective_rpc", {"method": "reload_weights"}
BINARY = {"Content-Type": "application/octet-stream"}


@pytest.fixture(scope="module")
def running(pair):
    template = "--chat-template={{ messages[0].content }}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        with launch(STOKER, pair("llama")[0], *FLAGS, template) as started:
            yield started.wait_until_ready()
            assert "Traceback" not in started.log()


@pytest.fixture
def server(running, pair):
    running.json("/update_weights_from_disk", {"model_path": str(pair("llama")[0])})
    return running


def scores(server):
    return server.json(COMPLETIONS, ASK)["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.slow
def test_the_routes_are_off_without_the_flag(pair):
    with launch(STOKER, pair("llama")[1], *FLAGS) as server:
        server.wait_until_ready()
        for path in (
            "/sleep",
            "/update_weights",
            "/update_weights_from_disk",
            "/pause",
            CHECKER,
            RPC,
        ):
            status, body = server.request(path, {})
            assert status == 404 and b"--enable-control-routes" in body


def test_vllms_turn_with_an_upload(server, pair):
    old, new = pair("llama")
    before = scores(server)
    assert server.json("/sleep?level=2", b"") == {"status": "sleeping", "level": 2}
    assert server.json("/is_sleeping") == {"is_sleeping": True}
    assert server.request("/health_generate")[0] == 200
    states = [name for name, x in server.metrics().items() if x and "sleep_state" in name]
    assert states == ["engine_sleep_state:discard_all"]
    with closing(server.send(COMPLETIONS, ASK)) as held:
        server.wait_for_load(0, 1)
        assert server.json("/wake_up?tags=weights", b"")["status"] == "sleeping"
        file = (new / "model.safetensors").read_bytes()
        server.json("/update_weights?weight_version=v2", file, headers=BINARY)
        assert server.json("/wake_up?tags=kv_cache", b"")["status"] == "awake"
        reply = json.load(held.getresponse())
    assert reply["weight_version"] == server.json("/get_weight_version")["weight_version"] == "v2"
    server.json("/update_weights_from_disk", {"model_path": str(new)})
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == scores(server) != before
    server.json("/update_weights", save(tensors_of(old)), headers=BINARY)
    assert scores(server) == before


def test_the_weight_checker_follows_a_reset_and_a_reload(server):
    baseline = server.json(CHECKER, {"action": "checksum"})["checksums"]
    compare = {"action": "compare", "baseline": baseline}
    assert server.json(CHECKER, {"action": "reset"}) == {"status": "reset"}
    assert server.json(CHECKER, compare) == {"match": False, "mismatches": sorted(baseline)}
    assert server.request(COMPLETIONS, ASK)[0] == 503
    assert server.json(RPC, RELOAD) == {"results": [None]}
    assert server.json(CHECKER, compare) == {"match": True, "mismatches": []}
    strangers = {f"dp{number:04}": "0" * 64 for number in range(2000)}
    reply = server.json(CHECKER, compare | {"baseline": baseline | strangers})
    assert reply["mismatches"] == list(strangers)
    assert server.request(CHECKER, {"action": "compare"})[0] == 400
    server.json("/sleep?level=1", b"")
    status, body = server.request(CHECKER, compare)
    server.json("/wake_up", b"")
    assert status == 400 and b"asleep" in body


def test_sglangs_turn_and_the_version_on_every_api(server, pair):
    server.json("/pause_generation", {"mode": "retract"})
    server.json("/release_memory_occupation", {})
    server.json("/resume_memory_occupation", {"tags": ["weights"]})
    folder = {"model_path": str(pair("llama")[1]), "weight_version": "v3"}
    assert server.json("/update_weights_from_disk", folder)["success"]
    server.json("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
    assert server.json("/is_paused") == {"is_paused": True}
    server.json("/continue_generation", {})

    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    replies = [
        server.json("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 2}})[
            "meta_info"
        ],
        server.json("/get_model_info"),
        server.json(CHAT, chat),
        *server.stream(CHAT, chat),
        *server.stream(COMPLETIONS, ASK),
        server.json("/v1/messages", chat),
        server.json("/v1/responses", {"input": "Hi", "max_output_tokens": 2}),
    ]
    assert {each["weight_version"] for each in replies} == {"v3"}


def test_bad_requests_change_nothing(server, pair):
    before, tensors = scores(server), tensors_of(pair("llama")[1])
    whole = save(tensors)
    tensors.pop("model.norm.weight")
    for path, body, words in [
        ("/sleep?level=deep", b"", "level must be"),
        ("/pause?clear_cache=perhaps", b"", "true or false"),
        ("/update_weights_from_disk", {}, "model_path is required"),
        ("/update_weights_from_disk", {"model_path": "no\0where"}, "is not a folder"),
        (RPC, {"method": "update_config"}, "no method 'update_config'"),
        (RPC, RELOAD | {"kwargs": {"weights_path": "no/where"}}, "is not a folder"),
        (RPC, RELOAD | {"kwargs": {"path": "."}}, "kwargs must be a map of weights_iterator"),
        (RPC, RELOAD | {"args": [None, None, False]}, "is_checkpoint_format must be"),
        (RPC, RELOAD | {"args": [[["model.norm.weight", [1]]]]}, "model.norm.weight"),
        ("/update_weights", {"update_info": {}}, "NCCL"),
        ("/update_weights_from_tensor", {}, "pickles"),
        ("/update_weights", b"some other file", "not a valid safetensors"),
        ("/update_weights", whole[:-4], "cut short"),
        ("/update_weights", save(tensors), "model.norm.weight is missing"),
    ]:
        status, reply = server.request(path, body, headers=BINARY if type(body) is bytes else {})
        assert status == 400 and words in reply.decode()
    assert scores(server) == before


def test_a_broken_upload_leaves_a_503(server, pair):
    file = (pair("llama")[1] / "model.safetensors").read_bytes()
    headers = BINARY | {"Content-Length": str(len(file))}
    with closing(server.send("/update_weights", file[:-4], headers=headers)):
        held = server.send(COMPLETIONS, ASK)
        while not server.metrics()["num_requests_waiting"]:
            if select([held.sock], [], [], 0.01)[0]:  # it came before the update began
                held.close()
                held = server.send(COMPLETIONS, ASK)
    with closing(held):
        reply = held.getresponse()
        assert reply.status == 503 and b"failed part-way" in reply.read()
    assert server.request(COMPLETIONS, ASK)[0] == 503
    assert server.request("/health")[0] == 200
