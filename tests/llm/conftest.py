import pytest

from stoker import LLM, AsyncLLM, EngineArgs
from tests.llm.parrot import Parrot, plan_with
from tests.support.fake_model import use_fake_model
from tests.text.vocabularies import byte_level


@pytest.fixture
def folder(tmp_path):
    return byte_level(tmp_path)


@pytest.fixture
def parrot(folder, monkeypatch):
    parrot = Parrot(folder)
    use_fake_model(plan_with(parrot), monkeypatch.setattr)
    yield parrot
    parrot.gate.set()


@pytest.fixture
def llm(parrot):
    return LLM("parrot")


@pytest.fixture
def async_llm(parrot):
    llm = AsyncLLM.from_engine_args(EngineArgs("parrot"))
    yield llm
    parrot.gate.set()
    llm.shutdown()
