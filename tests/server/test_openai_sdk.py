"""The official client against the real model."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from stoker import __version__
from tests.server.harness import MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "smol", "temperature": 0}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the SDK says of completions


def test_models_and_version(client, server):
    cards = client.models.list().data
    assert [(card.id, card.root, card.max_model_len) for card in cards] == [
        ("smol", MODEL, 2048),
        (MODEL, MODEL, 2048),
    ]
    assert server.json("/version") == {"version": __version__}


def test_a_chat_plain_and_through_the_stream_helper(client):
    ask = {"messages": QUESTION, "logprobs": True, "top_logprobs": 2, "max_tokens": 30, **GREEDY}
    reply = client.chat.completions.create(**ask)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert len(choice.logprobs.content) == reply.usage.completion_tokens
    assert all(each.top_logprobs[0].logprob == each.logprob for each in choice.logprobs.content)
    type(reply).model_validate(reply.to_dict())  # the client itself does not check the schema

    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.choices[0].logprobs == choice.logprobs
    assert streamed.usage.total_tokens == reply.usage.total_tokens


def test_a_completion_stops_at_a_string_that_spans_tokens(client):
    ask = {**GREEDY, "model": MODEL, "prompt": "1, 2, 3, 4,", "stop": "6, 7"}
    reply = client.completions.create(**ask)
    assert (reply.model, reply.choices[0].text) == ("smol", " 5, ")
    chunks = list(client.completions.create(**ask, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5, "
    assert len(chunks) == reply.usage.completion_tokens
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_scoring_a_text_gives_the_logprobs_that_generated_it(client, server):
    prompt = server.json("/tokenize", {"prompt": "The sea is"})["tokens"]
    ask = {"logprobs": 1, "extra_body": {"return_token_ids": True}, **GREEDY}
    (written,) = client.completions.create(prompt=prompt, max_tokens=6, **ask).choices
    whole = [prompt + written.token_ids]
    (scored,) = client.completions.create(prompt=whole, max_tokens=0, echo=True, **ask).choices
    assert scored.text == "The sea is" + written.text
    assert scored.logprobs.token_logprobs[len(prompt) :] == written.logprobs.token_logprobs
    for token, offset in zip(scored.logprobs.tokens, scored.logprobs.text_offset, strict=True):
        assert scored.text.startswith(token, offset)


def test_sample_i_uses_seed_plus_i_in_any_company(client):
    def texts(seed, n=1):
        ask = {"model": "smol", "prompt": "Once", "temperature": 1.5, "max_tokens": 6}
        return [each.text for each in client.completions.create(**ask, seed=seed, n=n).choices]

    together = texts(5, n=3)
    with ThreadPoolExecutor(3) as pool:
        assert [text for (text,) in pool.map(texts, (5, 6, 7))] == together
    assert len(set(together)) == 3


def test_cached_tokens_are_reported_and_kept_apart_by_salt(client):
    def cached(salt):
        ask = {"prompt": list(range(100, 140)), "max_tokens": 1, "extra_body": {"cache_salt": salt}}
        return client.completions.create(**ask, **GREEDY).usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_steering_fields_reach_the_sampler(client, server):
    (cat,) = server.json("/tokenize", {"prompt": " cat"})["tokens"]
    ask = {"prompt": "The capital of France is", "max_tokens": 2, **GREEDY}

    def text(**fields):
        return client.completions.create(**ask, extra_body=fields).choices[0].text

    assert text(logit_bias={str(cat): 100}) == text(allowed_token_ids=[cat]) == " cat cat"
    assert "Paris" in text()
    assert "Paris" not in text(bad_words=["Paris"])


def test_errors_become_the_clients_exceptions(client):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(
            messages=QUESTION, tool_choice="required", stream=True, **GREEDY
        )
    assert caught.value.param == "tool_choice"


def test_tokenize_agrees_with_the_chat_route(client, server):
    counted = server.json("/tokenize", {"messages": QUESTION})
    reply = client.chat.completions.create(messages=QUESTION, max_tokens=1, **GREEDY)
    assert counted["count"] == reply.usage.prompt_tokens
    text = server.json("/detokenize", {"tokens": counted["tokens"]})["prompt"]
    assert text.endswith("France?<|im_end|>\n<|im_start|>assistant\n")


def test_each_listed_model_can_be_retrieved(client):
    listed = client.models.list().data
    assert any("/" in card.id for card in listed)
    assert [client.models.retrieve(card.id) for card in listed] == listed
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.models.retrieve("no/such")
