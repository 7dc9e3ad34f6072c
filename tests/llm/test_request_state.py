"""However updates arrive and outputs are read, a request's result is the same."""

import itertools
import random

import pytest

from stoker import EngineArgs, RequestOutputKind, SamplingParams
from stoker.contracts.batch import TokenLogprobs
from stoker.engine.messages import Update
from stoker.llm.model import Model
from stoker.llm.request import GenerationRequest
from stoker.llm.request_state import RequestState
from tests.text.vocabularies import EOS, byte_level, sentencepiece

ATOMS = [*"ab é😀", " the"]


def expected_result(tokenizer, prompt_ids, ids, params):
    """Decode everything again after each token, and look at every place where a stop could end."""
    prompt_length = len(tokenizer.decode(prompt_ids, True))
    text = ""
    for count in range(1, len(ids) + 1):
        decoded = tokenizer.decode(prompt_ids + ids[:count], True)[prompt_length:]
        searched, text = len(text), max(text, decoded.rstrip("\ufffd"), key=len)
        ends = range(searched + 1, len(text) + 1) if count > params.min_tokens else ()
        for end, stop in itertools.product(ends, sorted(params.stop, key=len, reverse=True)):
            if text[:end].endswith(stop):
                cut = end if params.include_stop_str_in_output else end - len(stop)
                return text[:cut], ids[:count], "stop", stop
    return text, ids, "stop" if ids[-1] == EOS else "length", None


def run(model, prepared, ids, rng):
    """The engine sends tokens in random lots, and hears of an abort late or never."""
    state = RequestState(prepared, "id", model.tokenizer, lambda _: None)
    outputs, sent = [], 0
    while sent < len(ids):
        lot = ids[sent : sent + rng.randint(1, 3)]
        sent += len(lot)
        update = Update(prepared.requests[0].id, lot, [TokenLogprobs(-1.0, 1, [], []) for _ in lot])
        if sent == len(ids):
            update.finish_reason = "stop" if lot[-1] == EOS else "length"
        elif state.finished and rng.random() < 0.5:
            update.finish_reason, sent = "abort", len(ids)
        state.apply(update, 1.0)
        if rng.random() < 0.6:
            outputs += state.take().outputs
    return outputs + state.take().outputs


@pytest.mark.parametrize("write", [byte_level, sentencepiece])
def test_streamed_equals_unstreamed(parrot, tmp_path, write):
    parrot.folder = write(tmp_path / "tokenizer")
    model = Model(EngineArgs("parrot"))
    prompt_ids = model.tokenizer.encode("x.")
    rng = random.Random(0)
    reasons = set()
    for _ in range(400):
        ids = model.tokenizer.encode("x." + "".join(rng.choices(ATOMS, k=12)))[len(prompt_ids) :]
        ids += [EOS] * rng.randrange(2)
        params = SamplingParams(
            stop=[
                "".join(rng.choices(ATOMS, k=3))[: rng.randint(1, 4)]
                for _ in range(rng.randrange(4))
            ],
            include_stop_str_in_output=rng.random() < 0.5,
            min_tokens=rng.choice([0, 5]),
            logprobs=0,
        )
        expected = expected_result(model.tokenizer, prompt_ids, ids, params)
        reasons.add((expected[2], type(expected[3])))
        for params.output_kind in RequestOutputKind:
            outputs = run(model, model.prepare(GenerationRequest(prompt_ids, params)), ids, rng)
            last = outputs[-1]
            parts = outputs if params.output_kind is RequestOutputKind.DELTA else [last]
            text = "".join(each.text for each in parts)
            token_ids = [token for each in parts for token in each.token_ids]
            assert (text, token_ids, last.finish_reason, last.stop_reason) == expected
            assert [next(iter(at)) for each in parts for at in each.logprobs] == token_ids
            assert last.cumulative_logprob == -len(token_ids)
            assert len(parts) > 1 or all(text.startswith(each.text) for each in outputs)
    assert len(reasons) == 3
