"""A reader of `Model.stream` gets the same deltas, however far it falls behind."""

import pytest

from stoker import EngineArgs, SamplingParams
from stoker.engine.messages import Update
from stoker.llm.deltas import DeltaReader
from stoker.llm.model import Model
from stoker.llm.request import GenerationRequest
from stoker.llm.request_state import RequestState


def read(model, params, ids, *, every, by_token=True):
    prepared = model.prepare(GenerationRequest("x", params))
    state = RequestState(prepared, "id", model.tokenizer, lambda _: None)
    reader, deltas = DeltaReader(prepared, by_token), []
    for count, token in enumerate(ids, 1):
        update = Update(prepared.requests[0].id, [token], [])
        update.finish_reason = "length" if count == len(ids) else None
        state.apply(update, 1.0)
        if count % every == 0 or state.finished:
            deltas += reader.take(state)
    return [(x.start, x.token_ids, x.text, x.events, x.finish_reason) for x in deltas]


@pytest.mark.parametrize("params", [{}, {"stop": "b é!"}, {"stop": "é😀"}, {"detokenize": False}])
def test_each_token_keeps_its_own_text(parrot, params):
    model, params = Model(EngineArgs("parrot")), SamplingParams(**params)
    ids = model.tokenizer.encode("ab é😀 b é", add_special_tokens=False)
    in_time = read(model, params, ids, every=1)
    assert read(model, params, ids, every=3) == read(model, params, ids, every=99) == in_time
    [(_, all_ids, text, _, _)] = read(model, params, ids, every=99, by_token=False)
    assert all_ids == [each[1][0] for each in in_time]
    assert text == "".join(each[2] for each in in_time)
