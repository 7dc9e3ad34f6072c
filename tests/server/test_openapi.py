"""The OpenAPI document, held against jsonschema and the server's own answers."""

import json

import jsonschema
import pytest

from stoker.server.api.page import PUBLIC_PATHS
from stoker.server.app import ROUTES
from tests.server.harness import PARROT, launch

HI = [{"role": "user", "content": "Hi"}]


def test_every_route_but_the_page_is_listed(parrot):
    paths = parrot.json("/openapi.json")["paths"]
    assert set(paths) == {route.path_format for route in ROUTES} - PUBLIC_PATHS
    assert set(paths["/v1/responses/{id}"]) == {"get", "delete"}
    assert paths["/v1/models/{id}"]["get"]["parameters"][0]["name"] == "id"


def test_the_schemas_suit_client_generators(parrot):
    schemas = parrot.json("/openapi.json")["components"]["schemas"]
    assert all(name.isidentifier() and each["title"] == name for name, each in schemas.items())
    assert {"OpenaiChatBody", "CohereChatBody", "OllamaChatBody"} <= schemas.keys()
    assert schemas["MessagesBody"]["properties"]["mcp_servers"]["anyOf"][0]["items"] == {}
    assert "default" not in schemas["Compact"]["properties"]["trigger"]


@pytest.mark.parametrize(
    ("path", "body", "is_valid"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}, True),
        ("/v1/completions", {"max_tokens": 1}, False),
        ("/v1/chat/completions", {"messages": HI, "max_tokens": 1}, True),
        ("/v1/chat/completions", {"messages": HI, "stream_options": 1}, False),
        ("/api/chat", {"messages": [{"role": 1}]}, False),
        ("/api/show", {"model": 1}, False),
        ("/api/pull", {"model": 1}, False),
    ],
)
def test_the_schema_and_the_server_agree_on_a_body(parrot, path, body, is_valid):
    document = parrot.json("/openapi.json")
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    assert validator.is_valid(body) == is_valid
    assert parrot.request(path, body)[0] == (200 if is_valid else 400)


@pytest.mark.slow
def test_it_needs_the_key_and_names_the_prefix(parrot_folder):
    with launch(PARROT, parrot_folder, "--api-key", "k", "--root-path", "/llm") as started:
        server = started.wait_until_ready()
        assert server.request("/llm/openapi.json")[0] == 401
        document = json.loads(server.request("/llm/openapi.json", headers={"x-api-key": "k"})[1])
    assert (document["servers"], document["security"]) == ([{"url": "/llm"}], [{"key": []}])
    assert document["paths"]["/health"]["get"]["security"] == []


@pytest.mark.slow
def test_it_can_be_turned_off(parrot_folder):
    with launch(PARROT, parrot_folder, "--disable-fastapi-docs") as started:
        assert started.wait_until_ready().request("/openapi.json")[0] == 404
