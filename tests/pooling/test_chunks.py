"""Long inputs in averaged chunks, late chunking and MaxSim, against the Hugging Face libraries."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from stoker import AsyncLLM, EngineArgs, PoolingParams, RequestError
from stoker.pooling_params import LateChunkingParams
from tests.pooling.tiny import TEXTS, assert_close, embed, score, start, text, write, write_modules
from tests.server.harness import STOKER, launch
from tests.support.checkpoints import edit_config, rewrite_tensors

PROMPT = "DE."
CHUNKED = {
    "max_model_len": 40,
    "pooler_config": {"enable_chunked_processing": True, "max_embed_len": 500},
}
PER_TOKEN = {"pooler_config": {"task": "token_embed"}}


def add_prompts(folder):
    prompts = {"prompts": {"short": PROMPT, "long": text(19)}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))


def late(size, **others):
    return PoolingParams(late_chunking_params=LateChunkingParams(size), **others)


@pytest.fixture(scope="module")
def folder(bert_folder, tmp_path_factory):
    add_prompts(own := shutil.copytree(bert_folder, tmp_path_factory.mktemp("chunks") / "bert"))
    return own


@pytest.fixture(scope="module")
def chunked(folder):
    return start(folder, **CHUNKED)


@pytest.fixture(scope="module")
def per_token(folder):
    return start(folder, **PER_TOKEN)


@pytest.fixture(scope="module")
def hidden_states(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    return lambda x: model(**tokenizer(x, return_tensors="pt")).last_hidden_state[0].detach()


@pytest.mark.parametrize(
    ("family", "pooling", "num_special", "prompt"),
    [
        ("bert", "cls_token", 2, ""),
        ("bert", "mean_tokens", 2, PROMPT),
        ("llama", "lasttoken", 1, PROMPT),
    ],
)
def test_a_long_input_is_the_mean_of_its_chunks(tmp_path, family, pooling, num_special, prompt):
    write(tmp_path, family)
    write_modules(tmp_path, pooling)
    add_prompts(tmp_path)
    reference, wrapping = (
        SentenceTransformer(str(tmp_path), device="cpu"),
        num_special + len(prompt),
    )
    room, expected = 40 - wrapping, []
    texts = [text(length, length) for length in (100, 3, room, room + 1, 2 * room, 450)]
    for whole in texts:
        parts = [whole[at : at + room] for at in range(0, len(whole), room)]
        vectors = reference.encode(parts, prompt=prompt)
        expected.append(np.average(vectors, 0, [len(part) + wrapping for part in parts]))
    params = PoolingParams(prompt_name="short" if prompt else "")
    assert_close(embed(start(tmp_path, **CHUNKED), texts, pooling_params=params), expected)


def test_chunks_give_the_same_bits_by_every_way_in(chunked, folder):
    [whole], [cut] = chunked.embed(text(100)), chunked.embed(text(900), truncate_prompt_tokens=102)
    [from_ids] = chunked.embed([whole.prompt_token_ids], lora_request=[None])
    assert len(whole.prompt_token_ids) == 102 and whole.outputs == cut.outputs == from_ids.outputs
    vectors = embed(chunked, TEXTS)
    assert_close(np.linalg.norm(vectors, axis=1), 1)
    assert_close(score(chunked, TEXTS[3], TEXTS), vectors @ vectors[3])

    async def encode():
        engine = AsyncLLM.from_engine_args(
            EngineArgs(model=str(folder), dtype="float32", threads=1, **CHUNKED)
        )
        try:
            return [x.outputs.data async for x in engine.encode(text(100), PoolingParams(), "a")]
        finally:
            engine.shutdown()

    assert [each.tolist() for each in asyncio.run(encode())] == [whole.outputs.embedding]


def test_chunks_are_bounded(chunked, folder):
    with pytest.raises(RequestError, match="max_embed_len is 500 tokens, and an input has 501"):
        chunked.embed(text(499))
    with pytest.raises(RequestError, match="more than half of each chunk"):
        chunked.embed(text(50), pooling_params=PoolingParams(prompt_name="long"))
    usual = start(folder, max_model_len=10, pooler_config={"enable_chunked_processing": True})
    assert len(usual.embed(text(999), truncate_prompt_tokens=-1)[0].prompt_token_ids) == 320


@pytest.mark.parametrize("size", [1, 4, 2**63 - 1])
@pytest.mark.parametrize("prompt", ["", PROMPT])
def test_late_chunks_are_means_of_hidden_states(per_token, hidden_states, size, prompt):
    given = "CD蒸气" + text(9)  # two characters of three tokens each
    [result] = per_token.encode(given, late(size, prompt_name="short" if prompt else ""))
    states = hidden_states(prompt + given)
    means = torch.stack([each.mean(0) for each in states.split(min(size, len(states)))])
    assert_close(result.outputs.data, normalize(means))
    places = [None] * (1 + len(prompt)) + [0, 1, 2, 2, 2, 3, 3, 3, *range(4, 13), None]
    assert result.late_chunking.input_tokens == len(places)
    for first, chunk in zip(range(0, len(places), size), result.late_chunking.chunks, strict=True):
        own = [place for place in places[first : first + size] if place is not None]
        assert chunk.token_range == (first, min(first + size, len(places)))
        assert chunk.char_range == ((own[0], own[-1] + 1) if own else None)


def test_refused_late_chunking(per_token, chunked):
    for call, sentence in [
        (lambda: late(0), "chunk_size must be a positive integer"),
        (lambda: PoolingParams(late_chunking_params={"chunk_size": 1}), "a LateChunkingParams"),
        (lambda: chunked.encode("a", late(2)), "--pooler-config.task token_embed"),
        (lambda: per_token.encode([[1, 2]], late(2)), "needs text"),
        (lambda: per_token.encode("", late(2)), "may not be empty"),
        (lambda: per_token.encode("a", late(2), truncate_prompt_tokens=9), "the whole text"),
        (lambda: per_token.score("a", "b", pooling_params=late(2)), "not for scoring"),
    ]:
        with pytest.raises(RequestError, match=sentence):
            call()


def test_rows_are_scored_by_maxsim(per_token, hidden_states):
    rows = [normalize(hidden_states(each)) for each in TEXTS]
    expected = [(rows[2] @ each.T).amax(1).sum() for each in rows]
    assert_close(score(per_token, TEXTS[2], TEXTS), expected)


def test_colbert_scores_projected_rows_and_says_what_it_omits(tmp_path, caplog):
    write(tmp_path, "bert")
    model, tokenizer = AutoModel.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    matrix = torch.randn(24, model.config.hidden_size, generator=torch.manual_seed(0))
    rewrite_tensors(
        tmp_path, lambda old: {f"bert.{x}": old[x] for x in old} | {"linear.weight": matrix}
    )
    edit_config(tmp_path, architectures=["HF_ColBERT"])
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer.encode(x)])).last_hidden_state[0] for x in TEXTS]
    rows, llm = [normalize(each @ matrix.T) for each in states], start(tmp_path)
    assert_close(llm.encode(TEXTS[2])[0].outputs.data, rows[2])
    assert_close(score(llm, TEXTS[2], TEXTS), [(rows[2] @ x.T).amax(1).sum() for x in rows])
    assert caplog.text.count("without its markers") == 1


@pytest.mark.slow
def test_a_server_of_rows(folder, per_token):
    flags = ("--dtype", "float32", "--threads", "1", "--pooler-config.task", "token_embed")
    with launch(STOKER, str(folder), *flags) as server:
        body = {"input": "CDEFG", "late_chunking_params": {"chunk_size": 6}}
        [entry] = server.wait_until_ready().json("/v1/embeddings", body)["data"]
        assert entry["embedding"] == per_token.encode("CDEFG", late(6))[0].outputs.data.tolist()
        assert entry["late_chunking"]["chunks"] == [
            {"token_range": [0, 6], "char_range": [0, 5]},
            {"token_range": [6, 7], "char_range": None},
        ]
        assert server.request("/pooling", body | {"encoding_format": "bytes"})[0] == 400
        [best] = server.json("/rerank", {"query": TEXTS[2], "documents": TEXTS, "top_n": 1})[
            "results"
        ]
        assert (best["index"], best["relevance_score"]) == (2, pytest.approx(9))


@pytest.mark.slow
def test_a_server_of_long_inputs(folder, chunked):
    flags = ("--dtype", "float32", "--threads", "1", "--max-model-len", "40", "--pooler-config")
    with launch(STOKER, str(folder), *flags, json.dumps(CHUNKED["pooler_config"])) as server:
        reply = server.wait_until_ready().json("/v1/embeddings", {"input": TEXTS})
        expected = embed(chunked, TEXTS).tolist()
        assert [each["embedding"] for each in reply["data"]] == expected
        assert reply["usage"]["prompt_tokens"] == sum(len(each) + 2 for each in TEXTS)
        assert server.json("/v2/embed", {"texts": TEXTS})["embeddings"]["float"] == expected
        status, data = server.request("/v1/embeddings", {"input": [text(490)] * 316})
        assert status == 400 and "more than 4096 chunks" in str(data)
