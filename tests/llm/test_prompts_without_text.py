"""Token ids for a model with no tokenizer, and embeddings in place of tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stoker import LLM, RequestError, SamplingParams, StartError
from stoker.sampling_params import StructuredOutputsParams
from tests.server.harness import CHAT, COMPLETIONS, STOKER, launch
from tests.support.checkpoints import random_model, save
from tests.support.tiers import slow

IDS = [5, 9, 200, 31]
SMALL = {"dtype": "float32", "max_model_len": 128, "threads": 1}
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)


def greedy(model, rows):
    """The tokens that transformers writes after these embeddings, and the sum of their logprobs."""
    ids, total = [], 0.0
    with torch.no_grad():
        for _ in range(GREEDY.max_tokens):
            logprob, best = model(inputs_embeds=rows[None]).logits[0, -1].log_softmax(-1).max(-1)
            rows = torch.cat([rows, model.get_input_embeddings()(best[None])])
            ids, total = [*ids, int(best)], total + float(logprob)
    return ids, pytest.approx(total, abs=1e-3)


def written(result):
    return result.outputs[0].token_ids, result.outputs[0].cumulative_logprob


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A model, and its folder, which has no tokenizer."""
    model, folder = random_model("llama"), tmp_path_factory.mktemp("bare")
    model.save_pretrained(folder)
    return model, folder


def test_token_ids_need_no_tokenizer_and_text_is_refused(bare):
    model, folder = bare
    with pytest.raises(StartError, match="tokenizer"):
        LLM(folder, **SMALL)
    llm = LLM(folder, skip_tokenizer_init=True, **SMALL)
    [result] = llm.generate(IDS, GREEDY, use_tqdm=False)
    assert written(result) == greedy(model, model.get_input_embeddings()(torch.tensor(IDS)))
    assert result.outputs[0].text == ""
    structure = StructuredOutputsParams(regex="a")
    for call in (
        lambda: llm.generate("text"),
        lambda: llm.chat([{"role": "user", "content": "hi"}]),
        lambda: llm.generate(IDS, SamplingParams(stop="a")),
        lambda: llm.generate(IDS, SamplingParams(bad_words=["a"])),
        lambda: llm.generate(IDS, SamplingParams(thinking_token_budget=0)),
        lambda: llm.generate(IDS, SamplingParams(structured_outputs=structure)),
        llm.get_tokenizer,
    ):
        with pytest.raises(RequestError, match="--skip-tokenizer-init"):
            call()


def test_token_ids_are_embedded_with_no_tokenizer(bare):
    model, folder = bare
    llm = LLM(folder, skip_tokenizer_init=True, convert="embed", **SMALL)
    [result] = llm.embed(IDS, use_tqdm=False)
    last = model.model(torch.tensor([IDS])).last_hidden_state[0, -1]
    assert result.outputs.embedding == pytest.approx((last / last.norm()).tolist(), abs=1e-4)


@slow
def test_replicas_with_no_tokenizer_serve_token_ids_by_the_rank_header(bare):
    flags = "--skip-tokenizer-init -dp 2 --enable-prompt-tokens-details --max-model-len 128"
    asked = {"prompt": IDS * 9, "max_tokens": 1, "logprobs": 3, "return_token_ids": True}
    with launch(STOKER, bare[1], *flags.split()) as server:
        server.wait_until_ready()
        replies = [
            server.json(COMPLETIONS, asked, headers={"X-data-parallel-rank": x}) for x in "1100"
        ]
        hits = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies]
        assert hits == [0, 32, 0, 32]
        [choice] = replies[0]["choices"]
        assert choice["logprobs"]["tokens"] == [f"token_id:{choice['token_ids'][0]}"]
        for rank in ("2", "-1", "one"):
            status, data = server.request(
                COMPLETIONS, asked, headers={"X-data-parallel-rank": rank}
            )
            assert status == 400 and b"give 0 to 1" in data
        for path, body in (
            (CHAT, {"messages": [{"role": "user", "content": "hi"}]}),
            ("/tokenize", {"prompt": "hi"}),
            ("/detokenize", {"tokens": IDS}),
        ):
            status, data = server.request(path, body)
            assert status == 400 and b"--skip-tokenizer-init" in data


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"max_num_batched_tokens": 24}),
        ("granite", {}),  # which scales the embeddings that it is given
        ("gemma2", {}),  # which does not
        ("muse_glimmer", {}),  # whose table has a norm of its own
        pytest.param("qwen3_5", {}, marks=slow),
        pytest.param("llama", {"backend": "torch"}, marks=slow),
        pytest.param("llama", {"tensor_parallel_size": 2, "engine_process": True}, marks=slow),
    ],
)
def test_embeddings_are_read_as_transformers_reads_them(tmp_path, family, options):
    model = random_model(family)
    llm = LLM(save(model, tmp_path), enable_prompt_embeds=True, **SMALL, **options)
    rows = torch.randn(40, model.get_input_embeddings().embedding_dim)
    other = rows.clone()
    other[20] += 1
    results = [
        llm.generate({"prompt_embeds": each}, GREEDY, use_tqdm=False)[0]
        for each in (rows, rows[None].numpy(), other)
    ]
    assert [*map(written, results)] == [greedy(model, each) for each in (rows, rows, other)]
    if family == "llama":
        assert [each.num_cached_tokens for each in results] == [0, 32, 16]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=slow)])
@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
def test_a_penalty_spares_the_token_that_stands_for_embeddings(bare, backend):
    model, folder = bare
    options = {"enable_prompt_embeds": True, "skip_tokenizer_init": True, "backend": backend}
    llm, last = LLM(folder, **options, **SMALL), model.config.vocab_size - 1
    rows = torch.randn(5, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    expected = model.generate(
        inputs_embeds=rows[None],
        sequence_bias={(last,): 50.0},  # so it comes first, unless it is penalised already
        max_new_tokens=4,
        eos_token_id=None,
        do_sample=False,
        repetition_penalty=100.0,
    )[0].tolist()
    params = replace(GREEDY, logit_bias={last: 50}, repetition_penalty=100)
    [result] = llm.generate({"prompt_embeds": rows}, params, use_tqdm=False)
    assert result.outputs[0].token_ids == expected
    assert expected[0] == last != expected[1]


def test_bad_embeddings_are_refused(bare, tmp_path):
    with pytest.raises(StartError, match="read token ids too"):
        LLM(save(random_model("deepseek_v4"), tmp_path), enable_prompt_embeds=True)
    model, folder = bare
    with pytest.raises(RequestError, match="enable_prompt_embeds"):
        LLM(folder, skip_tokenizer_init=True, **SMALL).generate({"prompt_embeds": np.ones((2, 4))})
    llm = LLM(folder, enable_prompt_embeds=True, skip_tokenizer_init=True, **SMALL)
    good = np.ones((4, model.config.hidden_size))
    for prompt, params, cause in (
        ({"prompt_embeds": good[:, 1:]}, {}, "shape"),
        ({"prompt_embeds": good[:0]}, {}, "shape"),
        ({"prompt_embeds": good * np.inf}, {}, "finite"),
        ({"prompt_embeds": b"pickle"}, {}, "tensor or an array"),
        ({"prompt_embeds": good.repeat(32, 0)}, {}, "maximum context length"),
        ({"prompt_embeds": good, "prompt": "text"}, {}, "cannot go with 'prompt'"),
        ({"prompt_embeds": good}, {"prompt_logprobs": 0}, "no tokens to score"),
        ({"prompt_embeds": good}, {"truncate_prompt_tokens": 2}, "cannot be truncated"),
    ):
        with pytest.raises(RequestError, match=cause):
            llm.generate(prompt, SamplingParams(**params))
