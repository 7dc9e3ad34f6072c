import json

import pytest

from stoker.backends.cpu.ceilings import Ceilings
from stoker.cli.bench import local
from stoker.cli.commands import flag_table
from stoker.cli.main import main
from stoker.cli.parsing import parse
from stoker.config.engine import EngineArgs
from stoker.loader.start import plan_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = "--max-model-len 16 --requests 3 --prompt-tokens 4 --output-tokens 2"


@pytest.fixture(autouse=True)
def known_ceilings(monkeypatch):
    ceilings = Ceilings(bytes_per_second=1e10, flops_per_second=1e11)
    monkeypatch.setattr("stoker.backends.cpu.ceilings.measure_ceilings", lambda *_: ceilings)


@pytest.mark.slow
def test_a_model_is_served_measured_and_compared_with_the_ceilings(capsys):
    assert main(f"bench {MODEL} {SMALL} --json".split()) == 0
    report = json.loads(capsys.readouterr().out)
    decode, prefill, batch = (report[name] for name in ("decode", "prefill", "batch"))
    counts = [(each["prompt_tokens"], each["output_tokens"]) for each in (decode, prefill, batch)]
    assert counts == [(3 * 8, 3 * 8), (3 * 15, 3), (3 * 4, 3 * 2)]
    assert report["ceilings"] == {"bytes_per_second": 1e10, "flops_per_second": 1e11}
    planned = plan_model(EngineArgs(MODEL))
    bytes_per_second = decode["stream_tokens_per_second"] * planned.decoder.weight_bytes_per_token
    flops_per_second = 3 * planned.decoder.prompt_flops(15) / prefill["seconds"]
    assert report["shares"] == pytest.approx(
        {"decode_bandwidth": bytes_per_second / 1e10, "prefill_flops": flops_per_second / 1e11}
    )


@pytest.mark.slow
def test_drafted_tokens_do_not_count_as_bandwidth(capsys):
    assert main(f"bench {MODEL} {SMALL} --json --speculative-config.method ngram".split()) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["shares"].keys() == {"prefill_flops"}
    assert "speculation" in output.err


def test_a_server_that_cannot_start_gives_its_reason(capsys):
    flags = "--override-generation-config.temperature -1"
    assert main(f"bench {MODEL} {SMALL} {flags}".split()) == 1
    assert "temperature must be" in capsys.readouterr().err.splitlines()[-1]


def test_a_batch_longer_than_the_context_is_refused(capsys):
    assert main(f"bench {MODEL} --max-model-len 16".split()) == 1
    assert "needs a context of 192 tokens" in capsys.readouterr().err


def test_the_server_gets_the_same_settings():
    args = EngineArgs(MODEL, cuda_graph_bs=[4, 1], lora_modules=["a=b"], rope_theta=2)
    assert EngineArgs(**parse(flag_table("serve"), [*local._flags(args)])[EngineArgs]) == args
