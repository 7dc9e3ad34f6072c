"""`--watermark-config`, from the flag to the text."""

import dataclasses
import pickle

import pytest

from stoker import EngineArgs, SamplingParams, StartError
from stoker.engine.spec_decode import speculator
from tests.llm.test_speculation import answers
from tests.support.checkpoints import random_model, save
from tests.support.internals import stats_of
from tests.support.running import generate, start
from tests.support.watermark import z_score

KEY = 2**63 + 12345
MARKS = {"key": KEY}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("model"))


def text(llm, **fields):
    params = SamplingParams(max_tokens=80, ignore_eos=True, seed=1, **fields)
    return list(generate(llm, [[5, 6, 7]], params)[0].outputs[0].token_ids)


def test_only_the_key_finds_the_mark_and_a_request_may_decline_it(folder):
    llm, plain = start(folder, watermark_config=MARKS), text(start(folder))
    marked = text(llm)
    assert z_score(KEY, marked) > 8
    assert max(z_score(KEY + 1, marked), z_score(KEY, plain)) < 3
    assert text(llm, watermarking=False) == plain
    enforced = start(folder, watermark_config=MARKS | {"enforce": True})
    assert text(enforced, watermarking=False) == marked


@pytest.mark.parametrize("source", ["ngram", "model"])
def test_drafts_change_no_marked_token(folder, monkeypatch, source):
    monkeypatch.setattr(speculator, "_MARGIN", 0.01)
    drafts = {"method": "ngram"} if source == "ngram" else {"model": str(folder)}
    llm = start(folder, watermark_config=MARKS, speculative_config=drafts)
    without = start(folder, watermark_config=MARKS, speculative_config={"method": "none"})
    assert answers(llm) == answers(without)
    assert stats_of(llm).num_draft_tokens > 0


def test_the_key_is_read_from_a_file_and_is_in_no_repr(tmp_path):
    (tmp_path / "key").write_text(f" {KEY}\r\n", "utf-8-sig")
    for config in (MARKS, {"key_file": tmp_path / "key"}):
        args = pickle.loads(pickle.dumps(EngineArgs("m", watermark_config=config)))
        assert int(args.watermarking.key) == KEY
        assert str(KEY) not in f"{vars(args)} {dataclasses.asdict(args)}"


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (MARKS | {"algorithm": "dual_key_gumbel"}, "dual_key_gumbel"),
        (MARKS | {"alpha": 0.5}, "alpha"),
        (MARKS | {"key_file": "key"}, "either key or key_file"),
        ({"algorithm": "gumbel"}, "either key or key_file"),
        ({"key_file": "absent"}, "key_file cannot be read"),
        ({"key_file": KEY}, "key_file must be"),
        ({"key_file": str(KEY)}, "key_file cannot be read"),
        ({f"key:{KEY}": None}, "Unknown setting 'key:"),  # as YAML reads it with no space
        ({"key": 10 * KEY}, "key must be"),
        (f'{{"key": {KEY}', "must be a JSON object"),
    ],
)
def test_a_refusal_names_the_cause_and_not_the_key(config, named):
    with pytest.raises(StartError, match=named) as refusal:
        EngineArgs("m", watermark_config=config)
    assert str(KEY) not in str(refusal.value)


def test_the_torch_backend_refuses(folder):
    with pytest.raises(StartError, match="--watermark-config is not supported"):
        start(folder, watermark_config=MARKS, backend="torch")


def test_false_is_no_watermark():
    assert EngineArgs("m", watermark_config="false") == EngineArgs("m")
