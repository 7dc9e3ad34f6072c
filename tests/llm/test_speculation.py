"""With drafts or without, the output is the same to the bit."""

import pytest

from stoker import LLM, SamplingParams
from stoker.engine.spec_decode import speculator
from stoker.sampling_params import StructuredOutputsParams
from tests.server.harness import MODEL
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.internals import stats_of
from tests.support.running import generate, start

FEW = list(range(70, 74))  # with so few tokens to choose from, lookup is often right
WORDS = StructuredOutputsParams(regex="([a-c]{2} the ){8,}")
REQUESTS = [
    {"temperature": 0},
    {"temperature": 0, "prompt_logprobs": 1, "frequency_penalty": 0.3, "allowed_token_ids": FEW},
    {"n": 2, "top_k": 3, "repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"allowed_token_ids": FEW, "stop_token_ids": FEW[:1], "min_tokens": 31},
    {"allowed_token_ids": FEW, "stop": ["dde", "fgf"], "min_tokens": 20},
    {"allowed_token_ids": FEW, "bad_words": ["dd", "efg"]},
    {"structured_outputs": WORDS, "top_p": 0.9},
    {"structured_outputs": StructuredOutputsParams(json_object=True), "temperature": 0.5},
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    windows = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    models = {"same": random_model("qwen3", **windows), "other": random_model("llama")}
    return {name: save(model, tmp_path_factory.mktemp(name)) for name, model in models.items()}


def answers(llm):
    prompts = [random_tokens(5 + 3 * number, number) for number in range(len(REQUESTS))]
    params = [SamplingParams(max_tokens=70, seed=3, logprobs=5, **each) for each in REQUESTS]
    return [(each.prompt_logprobs, each.outputs) for each in generate(llm, prompts, params)]


def test_a_draft_model_may_have_fewer_positions(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(speculator, "_MARGIN", 0.01)
    draft = save(random_model("gpt2", max_position_embeddings=40), tmp_path)
    llm = start(folders["same"], speculative_config={"model": str(draft)})
    assert answers(llm) == answers(start(folders["same"]))
    assert stats_of(llm).num_draft_tokens > 0


def test_drafts_go_on_after_a_grammar_whose_end_is_ignored(folders, monkeypatch):
    monkeypatch.setattr(speculator, "_MARGIN", 0.01)
    llm = start(folders["same"], speculative_config={"method": "ngram"})
    params = SamplingParams(ignore_eos=True, structured_outputs=StructuredOutputsParams(regex="a"))
    [result] = generate(llm, [random_tokens(5)], [params])
    assert result.outputs[0].token_ids[1:] == [llm.get_tokenizer().eos_token_id] * 15
    assert stats_of(llm).num_accepted_tokens > 5


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("source", ["ngram", "same", "other"])
def test_drafts_change_no_token_and_no_logprob(folders, monkeypatch, source, mode):
    monkeypatch.setattr(speculator, "_MARGIN", 0.01)  # draft whether or not it pays
    config = {"model": str(folders.get(source, source)), "num_speculative_tokens": 6}
    settings = {"dtype": "bfloat16", "logprobs_mode": mode}
    llm = start(folders["same"], speculative_config=config, **settings)
    expected = answers(start(folders["same"], **settings))
    assert answers(llm) == expected
    stats = stats_of(llm)
    assert 20 < stats.num_accepted_tokens < stats.num_draft_tokens
    if source == "same":  # it shares the noise, so it is right when sampling too
        assert stats.num_accepted_tokens > 3 * stats.num_drafts
    assert answers(llm) == expected  # now from the prefix cache


def test_a_copy_takes_few_steps_on_the_real_model():
    passage = "The stoker came up from the boiler room at dawn, black with coal, and asked for tea."
    llm = LLM(MODEL, speculative_config={"method": "ngram"})
    prompt = f"{passage}\n{passage}\nThe stoker"
    [result] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=18), use_tqdm=False)
    assert passage.removeprefix("The stoker").startswith(result.outputs[0].text.partition("\n")[0])
    assert stats_of(llm).num_accepted_tokens >= 6


@pytest.mark.parametrize(
    ("source", "key", "value"),
    [
        ("ngram", "quantization", "int4"),
        ("ngram", "revision", "a"),
        ("other", "prompt_lookup_max", 4),
    ],
)
def test_a_key_of_the_other_method_says_that_it_has_no_effect(folders, caplog, source, key, value):
    config = {"model": str(folders.get(source, source))}
    start(folders["same"], speculative_config=config)
    assert "no effect" not in caplog.text
    start(folders["same"], speculative_config=config | {key: value})
    assert f"{key} has no effect" in caplog.text
