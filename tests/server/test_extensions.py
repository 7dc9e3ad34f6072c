"""Beams, named tokens, label scores, batches, a suffix and the usage, over HTTP."""

from math import exp

import pytest
from tokenizers import Tokenizer

from tests.server.harness import CHAT, COMPLETIONS, PARROT, launch
from tests.server.parrot import BOS, write_tokenizer
from tests.support.tiers import slow

HELLO = [{"role": "user", "content": "Hello"}]
CAPITAL = "The capital of France is"
AS_IDS = {"temperature": 0, "max_tokens": 1, "return_tokens_as_token_ids": True}


def top_logprobs(server, prompt=CAPITAL, **fields):
    [choice] = server.json(COMPLETIONS, {"prompt": prompt, **AS_IDS, **fields})["choices"]
    [top] = choice["logprobs"]["top_logprobs"]
    return {int(token.removeprefix("token_id:")): value for token, value in top.items()}


def test_named_tokens_have_the_logprobs_that_they_have_among_the_best(server):
    best = list(top_logprobs(server, logprobs=20).items())
    named = top_logprobs(server, logprobs=0, logprob_token_ids=[best[19][0], best[4][0]])
    assert list(named.items()) == [best[0], best[19], best[4]]

    asked = {"messages": HELLO, "logprobs": True, "logprob_token_ids": list(range(100, 130))}
    [position] = server.json(CHAT, asked | AS_IDS)["choices"][0]["logprobs"]["content"]
    shown = {each["token"] for each in position["top_logprobs"]}
    assert shown == {position["token"], *(f"token_id:{each}" for each in range(100, 130))}


def test_a_score_is_the_first_label_s_probability(server):
    best = top_logprobs(server, logprobs=5)
    (first, high), (second, low) = list(best.items())[2:4]
    asked = {"query": "The capital of", "items": [" Spain is", " France is"]}
    asked["label_token_ids"] = [second, first]

    def score(**fields):
        return server.json("/generative_scoring", asked | fields)["data"][-1]["score"]

    assert score(apply_softmax=False) == pytest.approx(exp(low))
    assert score() == pytest.approx(exp(low) / (exp(low) + exp(high)))
    assert score(query=" France is", items=["The capital of"], item_first=True) == score()
    assert server.request("/generative_scoring", asked | {"label_token_ids": [10**6]})[0] == 400
    _, refusal = server.request("/generative_scoring", asked | {"query": [1] * 10**4})
    assert "no room for an answer; shorten it." in str(refusal)


def test_beams_come_best_first_and_a_stream_has_the_same(server):
    asked = {"prompt": [CAPITAL] * 2, "n": 3, "max_tokens": 4, "logprobs": 0, "ignore_eos": True}
    asked |= {"temperature": 0, "use_beam_search": True}
    reply = server.json(COMPLETIONS, asked)
    texts = [each["text"] for each in reply["choices"]]
    assert texts[:3] == texts[3:] and len(set(texts)) == 3
    totals = [sum(each["logprobs"]["token_logprobs"]) for each in reply["choices"][:3]]
    assert totals == sorted(totals, reverse=True)
    assert reply["usage"]["completion_tokens"] == 24
    streamed = [""] * 6
    for chunk in server.stream(COMPLETIONS, asked):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert streamed == texts


def test_a_batch_has_the_choices_of_each_conversation(parrot):
    conversations = [[{"role": "user", "content": word}] for word in ("one", "two")]
    asked = {"messages": conversations, "n": 2, "max_tokens": 9}
    reply = parrot.json(f"{CHAT}/batch", asked)
    said = [each["message"]["content"] for each in reply["choices"]]
    assert said == ["user: one"] * 2 + ["user: two"] * 2
    assert parrot.request(f"{CHAT}/batch", asked | {"stream": True})[0] == 400


@pytest.mark.parametrize("field", ["response_format", "tools", "chat_template_kwargs"])
def test_a_batch_is_refused_before_it_copies_too_much(parrot, field):
    long = {"name": "a", "description": "x" * 2**17, "schema": {}}
    value = {
        "response_format": {"type": "json_schema", "json_schema": long},
        "tools": [{"type": "function", "function": long}],
        "chat_template_kwargs": long,
    }[field]
    status, data = parrot.request(f"{CHAT}/batch", {"messages": [HELLO] * 4000, field: value})
    assert (status, b"MiB of memory; split it" in data) == (400, True)


def test_continuous_usage_needs_include_usage(parrot):
    options = {"stream_options": {"continuous_usage_stats": True}}
    chunks = parrot.stream(CHAT, {"messages": HELLO, "max_tokens": 3} | options)
    assert not any("usage" in each for each in chunks)


def test_the_usage_says_what_came_from_the_cache_and_what_went_there(server):
    asked = {"prompt": [7] * 40, "max_tokens": 1, "cache_salt": "details"}
    details = [server.json(COMPLETIONS, asked)["usage"]["prompt_tokens_details"] for _ in range(2)]
    assert details == [
        {"cached_tokens": 0, "created_cache_tokens": 32},
        {"cached_tokens": 32, "created_cache_tokens": 0},
    ]


@slow
def test_flags_put_usage_and_timings_in_replies(parrot_folder):
    flags = "--enable-force-include-usage", "--enable-per-request-metrics"
    with launch(PARROT, parrot_folder, *flags) as server:
        asked = {"prompt": "ab", "max_tokens": 3}
        chunks = server.wait_until_ready().stream(COMPLETIONS, asked)
        assert [each["usage"]["completion_tokens"] for each in chunks] == [1, 2, 3, 3]
        assert ["metrics" in each for each in chunks] == [False, False, False, True]
        metrics = server.json(COMPLETIONS, asked)["metrics"]
        assert metrics["mean_itl_ms"] == pytest.approx(metrics["generation_time_ms"] / 2)
        seconds = (metrics["time_to_first_token_ms"] + metrics["generation_time_ms"]) / 1000
        assert metrics["tokens_per_second"] == pytest.approx(3 / seconds)
        assert "metrics" not in server.json(COMPLETIONS, asked | {"n": 2})


@slow
def test_a_suffix_is_put_between_the_vocabulary_s_markers(tmp_path):
    write_tokenizer(tmp_path)
    path = str(tmp_path / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_special_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|endoftext|>"])
    tokenizer.save(path)
    with launch(PARROT, tmp_path, "--hf-overrides", '{"vocab_size": 262}') as server:
        asked = {"prompt": "a", "suffix": "b<|endoftext|>", "return_token_ids": True}
        [choice] = server.wait_until_ready().json(COMPLETIONS, asked)["choices"]
        assert choice["prompt_token_ids"] == [BOS, 258, ord("a"), 259, ord("b"), 261, 260]
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", 261)
        assert server.request(COMPLETIONS, asked | {"echo": True})[0] == 400
        ollama = server.json(
            "/api/generate", {"prompt": "a", "suffix": asked["suffix"], "stream": False}
        )
        assert (ollama["response"], ollama["done_reason"]) == (choice["text"], "stop")


@pytest.mark.parametrize(
    ("side", "kept"),
    [(None, [BOS, *b"cd"]), (None, [BOS]), ("left", [BOS, *b"cd"]), ("right", [BOS, *b"ab"])],
)
def test_a_truncated_prompt_keeps_its_start_token_and_is_echoed_without_it(parrot, side, kept):
    asked = {"prompt": "abcd", "echo": True, "max_tokens": 0, "logprobs": 0}
    asked |= {"truncate_prompt_tokens": len(kept), "truncation_side": side}
    [choice] = parrot.json(COMPLETIONS, asked | {"return_token_ids": True})["choices"]
    letters = [chr(each) for each in kept if each != BOS]
    assert choice["prompt_token_ids"] == kept
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("".join(letters), letters)


def test_the_top_logprobs_of_a_completion_begin_with_its_own_token(server):
    best = list(top_logprobs(server, logprobs=3))
    forced = top_logprobs(server, logprobs=2, allowed_token_ids=[best[2]])
    assert list(forced) == [best[2], *best[:2]]


def test_a_chat_shows_its_prompt_if_asked(server):
    asked = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}
    assert "prompt_text" not in server.json(CHAT, asked)
    reply = server.json(CHAT, asked | {"return_prompt_text": True})
    spelled = server.json("/detokenize", {"tokens": reply["prompt_token_ids"]})
    assert reply["prompt_text"] == spelled["prompt"]
    first, *_ = server.stream(CHAT, asked | {"return_prompt_text": True})
    assert first["prompt_text"] == spelled["prompt"]
