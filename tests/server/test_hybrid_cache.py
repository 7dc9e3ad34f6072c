"""An agent's conversation with a tiny Qwen3.5, whose template strips old reasoning."""

import random

import pytest
from tokenizers import Tokenizer

from tests.engine.rig import num_common
from tests.server.harness import CHAT, COMPLETIONS, STOKER, launch
from tests.support.checkpoints import random_model, save
from tests.text.families import HERMES_CALL
from tests.text.vocabularies import byte_level

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% set last = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}"
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > last.user %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{HERMES_CALL}{{% endfor %}}</s>\n"
    "{% endfor %}{{ '<s>assistant\n<think>\n' if add_generation_prompt }}"
)
LETTERS = "cdfgijkl"  # no two of which make one token
CALL = {"id": "call", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save(
        random_model("qwen3_5", max_position_embeddings=16_384), tmp_path_factory.mktemp("q")
    )
    path = str(byte_level(folder, chat_template=TEMPLATE) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(path)
    return folder


@pytest.fixture(scope="module")
def hybrid(folder):
    """With so few slots that most snapshots must give way."""
    flags = "--enable-prompt-tokens-details --max-mamba-cache-size 8 --threads 1"
    with launch(STOKER, folder, *flags.split()) as started:
        yield started.wait_until_ready()
        assert "Traceback" not in started.log()


def test_twenty_turns_compute_what_changed_and_give_the_bits_of_an_empty_cache(hybrid, folder):
    rng, tokenizer = random.Random(0), Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings = {"max_tokens": 90, "temperature": 0, "return_token_ids": True}
    settings["allowed_token_ids"] = [*map(tokenizer.token_to_id, LETTERS)]

    def words(count):
        return "".join(rng.choices(LETTERS, k=count))

    def ask(messages):
        reply = hybrid.json(CHAT, {"messages": messages, "logprobs": True, **settings})
        return reply, reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    system = {"role": "system", "content": words(300)}
    messages, seen = [system], []
    for turn in range(20):
        for calls_left in range(turn % 4, -1, -1):
            role = (
                {"role": "user"}
                if calls_left == turn % 4
                else {"role": "tool", "tool_call_id": "call"}
            )
            messages.append(role | {"content": words(rng.randint(20, 100))})
            reply, choice, cached = ask(messages)
            known = num_common(seen, reply["prompt_token_ids"])
            assert known - 64 <= cached <= known
            assert known > 300 or not turn
            seen = reply["prompt_token_ids"] + choice["token_ids"]
            said = {"role": "assistant", "reasoning": choice["message"]["reasoning"]}
            messages.append(said | {"content": words(30), "tool_calls": [CALL] * bool(calls_left)})

    raw = hybrid.json(COMPLETIONS, {"prompt": [*seen, 5, 6], "max_tokens": 1})
    assert raw["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(seen) - 64
    assert 256 <= ask([system, {"role": "user", "content": words(200)}])[2] <= 320
    assert 0 < hybrid.metrics()["num_state_snapshots"] <= 8

    assert hybrid.request("/flush_cache", {})[0] == 200
    _, afresh, cached = ask(messages[:-1])
    assert cached == 0 and afresh["logprobs"] == choice["logprobs"]


def test_the_start_tells_of_the_state(hybrid):
    assert "of recurrent state, in 8 slots of" in hybrid.banner["state"]
    assert "up to 2 requests at once" in hybrid.banner["context"]
    assert "running up to 2 sequences at once, not the 256 of --max-num-seqs" in hybrid.log()
    assert hybrid.json("/server_info")["max_mamba_cache_size"] == 8
