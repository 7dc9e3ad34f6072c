"""Keys, TLS, CORS, the prefix of a proxy, and foreign web pages."""

import asyncio
import http.client
import ssl
from contextlib import closing
from urllib.parse import urlsplit

import openai
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from starlette.responses import PlainTextResponse

from stoker.config.server import ServerArgs
from stoker.errors import StartError
from stoker.server.app import ROUTES
from stoker.server.guards import guarded
from stoker.server.http.listener import Listener
from tests.server.harness import COMPLETIONS, PARROT, PATIENCE_SECONDS, STOKER, launch


def ask(settings, path=COMPLETIONS, method="POST", **headers):
    """The status, the headers and the body, which is the path that the routes would see."""
    headers = {"host": "127.0.0.1:8000"} | headers
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    scope, sent = {"type": "http", "method": method, "path": path, "headers": pairs}, []

    async def routes(scope, receive, send):
        await PlainTextResponse(scope["path"])(scope, receive, send)

    async def send(message):
        sent.append(message)

    asyncio.run(guarded(routes, ServerArgs(**settings))(scope, None, send))
    return sent[0]["status"], dict(sent[0]["headers"]), sent[1]["body"].decode()


KEYS = {"api_key": ["one", "two"]}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer one"}, 200),
        ({"authorization": "bearer  two"}, 200),
        ({"x_api_key": "two"}, 200),
        ({"x_api_key": "one", "authorization": "Bearer unused"}, 200),
        ({}, 401),
        ({"authorization": "Bearer "}, 401),
        ({"authorization": "Bearer on"}, 401),
        ({"authorization": "Bearer öne"}, 401),
        ({"authorization": "Basic one"}, 401),
        ({"x_api_key": "ONE"}, 401),
    ],
)
def test_a_key_is_read_from_either_header(headers, status):
    assert ask(KEYS, **headers)[0] == status


def test_only_health_metrics_and_the_page_need_no_key():
    paths = {route.path for route in ROUTES} | {"/unknown", "/page/../version", "/health/"}
    open_paths = {path for path in paths if ask(KEYS, path, "GET")[0] != 401}
    page = {path for path in open_paths if path.startswith("/page/") and ".." not in path}
    assert open_paths - page == {"/", "/health", "/ping", "/metrics"}


@pytest.mark.parametrize("settings", [{"host": "0.0.0.0"}, {"allowed_hosts": "llm.test"}])
@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_key_in_the_environment_opens_no_server_to_others(monkeypatch, settings, blank):
    monkeypatch.setenv("VLLM_API_KEY", blank)
    with pytest.raises(StartError, match="VLLM_API_KEY is blank"):
        Listener(ServerArgs(port=0, **settings))


@pytest.mark.parametrize(
    ("settings", "access"),
    [
        ({}, "needs no API key"),
        ({"api_key": "one", "allowed_hosts": "llm.test"}, "needs the API key"),
        (KEYS, "needs one of 2 API keys"),
    ],
)
def test_the_start_says_whether_a_key_is_needed(monkeypatch, settings, access):
    monkeypatch.setenv("VLLM_API_KEY", "")
    with closing(Listener(ServerArgs(port=0, **settings))) as listener:
        assert listener.access == access


def test_a_refusal_has_the_shape_of_its_dialect():
    assert '"type":"AuthenticationError"' in ask(KEYS)[2]
    assert '"type":"authentication_error"' in ask(KEYS, "/v1/messages")[2]


PROXY = {"allowed_hosts": ["llm.test", "*.lab.test"]}


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"host": "LocalHost:1234"}, 200),
        ({}, {"host": "[::1]:8000", "origin": "http://[::1]:8000"}, 200),
        ({}, {"origin": "http://127.0.0.1:8000", "sec_fetch_site": "same-origin"}, 200),
        ({}, {"host": "other.test:8000"}, 403),
        ({}, {"host": "other.test:8000", "origin": "http://other.test:8000"}, 403),
        ({}, {"host": "localhost.other.test"}, 403),
        ({}, {"host": "127.0.0.1.other.test"}, 403),
        ({}, {"origin": "https://other.test"}, 403),
        ({}, {"origin": "http://127.0.0.1:3000"}, 403),
        ({}, {"origin": "null"}, 403),
        ({}, {"sec_fetch_site": "cross-site"}, 403),
        (PROXY, {"host": "llm.test", "origin": "https://llm.test"}, 200),
        (PROXY, {"origin": "https://llm.test"}, 200),
        (PROXY, {"host": "a.lab.test:8443"}, 200),
        (PROXY, {"host": "a.lab.test", "origin": "https://b.lab.test"}, 403),
        (PROXY | {"host": "0.0.0.0"}, {"host": "other.test"}, 403),
        ({"allowed_hosts": "*"}, {"host": "any.test"}, 200),
        ({"allowed_hosts": "*"}, {"host": "any.test", "origin": "https://other.test"}, 403),
        ({"allowed_origins": "https://app.test"}, {"origin": "https://app.test"}, 200),
        ({"allowed_origins": "https://app.test"}, {"origin": "https://other.test"}, 403),
        ({"allowed_origins": "*"}, {"origin": "null"}, 200),
        ({"host": "0.0.0.0"}, {"host": "other.test"}, 200),
        (KEYS, {"host": "other.test", "x_api_key": "one"}, 200),
    ],
)
def test_a_foreign_page_cannot_use_a_local_server(settings, headers, status):
    assert ask(settings, **headers)[0] == status


def test_another_site_may_link_to_the_chat_page():
    assert ask({}, "/", "GET", sec_fetch_site="cross-site")[0] == 200


def test_an_allowed_page_needs_no_key_for_its_preflight_and_can_read_a_401():
    origin = "https://app.test"
    settings = KEYS | {"allowed_origins": origin, "allowed_methods": '["post"]'}
    preflight = {"method": "OPTIONS", "origin": origin}
    assert ask(settings, **preflight, access_control_request_method="POST")[0] == 200
    assert ask(settings, **preflight, access_control_request_method="PUT")[0] == 400
    status, headers, _ = ask(settings, origin=origin)
    assert (status, headers[b"access-control-allow-origin"]) == (401, origin.encode())
    assert b"access-control-allow-origin" not in ask(KEYS, origin=origin)[1]


@pytest.mark.parametrize(
    ("prefix", "path", "seen"),
    [
        ("/a/b", "/a/b/health", "/health"),
        ("/a/b", "/health", "/health"),
        ("/a/b", "/a/b/", "/"),
        ("/a", "/ab/health", "/ab/health"),
        ("/v1", "/v1/models", "/v1/models"),
        ("/v1", "/v1/v1/models", "/v1/models"),
        ("/generate", "/generate", "/generate"),
    ],
)
def test_a_proxy_may_strip_its_prefix_or_not(prefix, path, seen):
    assert ask({"root_path": prefix}, path)[2] == seen


def test_the_bare_prefix_leads_to_the_page():
    status, headers, _ = ask({"root_path": "/llm"}, "/llm", "GET")
    assert (status, headers[b"location"]) == (307, b"/llm/")


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def pems(authority, tmp_path_factory):
    folder, issued = tmp_path_factory.mktemp("pems"), authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca")
    authority.private_key_pem.write_to_path(folder / "other-key")
    issued.cert_chain_pems[0].write_to_path(folder / "cert")
    issued.private_key_pem.write_to_path(folder / "key")
    locked = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"s3cret-word"),
    )
    (folder / "locked-key").write_bytes(locked)
    return folder


PAIR = {"certfile": "cert", "keyfile": "key"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"keyfile": "key"}, "need --ssl-certfile"),
        ({"certfile": "cert"}, "cert holds no private key"),
        ({"certfile": "key", "keyfile": "cert"}, "--ssl-certfile key holds no certificate"),
        (PAIR | {"keyfile": "gone"}, "Cannot read --ssl-keyfile gone"),
        (PAIR | {"keyfile": "other-key"}, "not that of the first certificate"),
        (PAIR | {"keyfile": "locked-key"}, "is encrypted"),
        (PAIR | {"keyfile": "locked-key", "keyfile_password": "wrong"}, "is encrypted"),
        (PAIR | {"cert_reqs": 2}, "needs --ssl-ca-certs"),
        (PAIR | {"ca_certs": "key"}, "--ssl-ca-certs key holds no certificate"),
        (PAIR | {"ciphers": "rot13"}, "names no cipher"),
    ],
)
def test_a_wrong_tls_flag_is_a_sentence(pems, monkeypatch, flags, words):
    monkeypatch.chdir(pems)
    with pytest.raises(StartError, match=words):
        Listener(ServerArgs(port=0, **{f"ssl_{name}": value for name, value in flags.items()}))


def test_a_bad_certificate_is_found_along_with_the_models_problems(tmp_path):
    with launch(STOKER, tmp_path, "--ssl-certfile", str(tmp_path / "gone")) as started:
        assert started.process.wait(PATIENCE_SECONDS) == 1
        about_file, about_model = started.log().splitlines()
    assert "Cannot read --ssl-certfile" in about_file
    assert "has no config.json" in about_model


@pytest.mark.filterwarnings("ignore:deprecated")  # what the SDK says of completions
def test_the_sdk_streams_through_all_of_it_and_no_secret_is_shown(parrot_folder, pems, authority):
    flags = "--api-key s3cret-1 s3cret-2 --root-path /llm --ssl-keyfile-password s3cret-word "
    flags += "--ssl-cert-reqs 2 --verbose --log-requests --uvicorn-log-level info"
    files = {"certfile": "cert", "keyfile": "locked-key", "ca-certs": "ca"}
    paths = [f"--ssl-{flag}={pems / name}" for flag, name in files.items()]
    context = ssl.create_default_context(cafile=pems / "ca")
    with launch(PARROT, parrot_folder, *flags.split(), *paths) as server:
        url = server.wait_until_ready().url
        stranger = http.client.HTTPSConnection(urlsplit(url).netloc, context=context)
        with closing(stranger), pytest.raises(OSError):  # it has no certificate
            stranger.request("GET", "/health")
            stranger.getresponse()

        authority.issue_cert("client.test").configure_cert(context)
        link = openai.DefaultHttpxClient(verify=context, trust_env=False)
        with openai.OpenAI(base_url=f"{url}/llm/v1", api_key="s3cret-2", http_client=link) as sdk:
            chunks = sdk.completions.create(model="", prompt=[104, 105], max_tokens=4, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == "hihi"
            with pytest.raises(openai.AuthenticationError) as refusal:
                sdk.with_options(api_key="s3cret-3").models.list()
            info = link.get(f"{url}/get_server_info", headers={"x-api-key": "s3cret-1"})
            assert info.status_code == link.get(f"{url}/llm/health").status_code == 200
        server.process.terminate()
        shown = [
            server.process.stdout.read(),
            server.log(),
            server.banner,
            info.text,
            refusal.value,
        ]
    assert "s3cret" not in str(shown)
