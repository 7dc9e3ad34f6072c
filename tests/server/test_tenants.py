"""The holders of different API keys share no cache and no stored response."""

import asyncio
import json
from contextlib import contextmanager

import pytest

from stoker.config.server import ServerArgs
from stoker.multimodal.encoder import Encoder
from stoker.server.guards import guarded
from stoker.server.store import Store, Stored
from tests.media.conftest import tiny  # noqa: F401
from tests.media.drawing import asking, data_url, encoded, noise
from tests.server.harness import CHAT, COMPLETIONS, PARROT, launch
from tests.server.inside import application, post
from tests.support.checkpoints import random_model, save

ANN, BOB = {"x-api-key": "ann"}, {"authorization": "Bearer bob"}
TEXT = "Something that only one of them knows. " * 3
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def shared(parrot_folder):
    with launch(PARROT, parrot_folder, "--api-key", "ann", "bob") as server:
        yield server.wait_until_ready()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": f"1 {TEXT}", "max_tokens": 1}),
        (COMPLETIONS, {"prompt": f"1 {TEXT}", "max_tokens": 1, "cache_salt": "ours"}),
        ("/generate", {"text": f"2 {TEXT}", "sampling_params": {"max_new_tokens": 1}}),
        ("/inference/v1/generate", {"token_ids": [5] * 40, "sampling_params": {"max_tokens": 1}}),
        (CHAT, {"messages": MESSAGES, "max_tokens": 1}),
        ("/v1/messages", {"system": "3", "messages": MESSAGES, "max_tokens": 1}),
        ("/v1/responses", {"instructions": "4", "input": TEXT, "max_output_tokens": 1}),
    ],
)
def test_a_prefix_is_cached_for_its_own_key(shared, path, body):
    def hits(key):
        before = shared.metrics()["prefix_cache_hits_total"]
        shared.json(path, body, headers=key)
        return shared.metrics()["prefix_cache_hits_total"] > before

    assert [hits(ANN), hits(BOB), hits(ANN), hits(BOB)] == [False, False, True, True]


def test_a_response_is_stored_for_its_own_key(shared):
    assert shared.banner["access"] == "needs one of 2 API keys"
    limit = {"max_output_tokens": 4}
    made = shared.json("/v1/responses", {"input": TEXT, **limit}, headers=ANN)
    path, reference = f"/v1/responses/{made['id']}", {"id": made["output"][0]["id"]}
    for key, status in ((BOB, 404), (ANN, 200)):
        for body in ({"input": "a", "previous_response_id": made["id"]}, {"input": [reference]}):
            assert shared.request("/v1/responses", body | limit, headers=key)[0] == status
        for method in ("GET", "DELETE"):
            assert shared.request(path, method=method, headers=key)[0] == status


def test_no_key_pushes_anothers_responses_out_of_its_share():
    entry = Stored(b"[]", b"{}")
    ann, bob = map(Store(4 * entry.size).of, range(2))
    assert all(ann.put(key, entry) for key in "abcd")
    assert all(bob.put(key, entry) for key in "stuvwxyz")
    assert not bob.put("large", Stored(b"[]", b" " * 2 * entry.size))
    assert [key for key in "abcd" if ann.get(key)] == ["c", "d"]
    assert [key for key in "stuvwxyz" if bob.get(key)] == ["y", "z"]


@contextmanager
def asking_as(folder, **settings):
    app = application(folder, threads=1, kv_cache_memory_bytes=2**24, **settings)
    server = guarded(app, ServerArgs(api_key=["ann", "bob"]))

    def ask(key, path, body):
        sending = post(server, path, json.dumps(body).encode(), headers=[(b"x-api-key", key)])
        status, data = asyncio.run(sending)
        assert status == 200, data
        return app.state.service.served.model.stats

    try:
        yield ask
    finally:
        app.state.service.served.model.close()


def test_an_embedder_caches_a_prefix_for_its_own_key(tmp_path):
    with asking_as(save(random_model("llama"), tmp_path), convert="embed") as ask:
        body = {"input": [*range(5, 60)]}
        stats = [ask(key, "/v1/embeddings", body) for key in (b"ann", b"bob", b"bob")]
    assert [each.prefix_cache_hits for each in stats] == [0, 0, 48]


def test_a_picture_is_cached_for_its_own_key(tiny, monkeypatch):  # noqa: F811
    tiles, encode = [], Encoder._begin
    monkeypatch.setattr(Encoder, "_begin", lambda *given: tiles.append(1) or encode(*given))
    body = {"messages": asking("What?", data_url(encoded(noise(48, 32)))), "max_tokens": 1}
    with asking_as(tiny("gemma4").folder, enable_prefix_caching=False) as ask:
        counts = [ask(key, CHAT, body) and len(tiles) for key in (b"ann", b"bob", b"ann")]
    assert counts == [1, 2, 2]
