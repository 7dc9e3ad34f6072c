import openai
import pytest

from tests.server.harness import MODEL, PARROT, STOKER, launch
from tests.server.parrot import write_tokenizer


@pytest.fixture(scope="session")
def server():
    """The real model."""
    flags = "--max-model-len 2048 --max-num-seqs 4 --enable-prompt-tokens-details"
    with launch(STOKER, MODEL, *flags.split(), "--served-model-name", "smol", MODEL) as started:
        yield started.wait_until_ready()
        assert "Traceback" not in started.log()


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client


@pytest.fixture(scope="session")
def parrot_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parrot")
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def parrot(parrot_folder):
    flags = "--trust-request-chat-template --enable-log-requests --scheduling-policy priority"
    with launch(PARROT, parrot_folder, *flags.split()) as started:
        yield started.wait_until_ready()
        assert "Traceback" not in started.log()
