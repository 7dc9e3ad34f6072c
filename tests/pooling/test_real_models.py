"""Published models through `stoker serve` and `run-batch`, against sentence-transformers."""

import base64
import json
import subprocess
from contextlib import closing

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from stoker.server.api.pooling.encodings import as_bytes
from tests.pooling.tiny import score, start
from tests.server.harness import CHAT, COMPLETIONS, STOKER, launch

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEMPLATE = "{{ cls_token }}{{ messages[0].content }}{{ sep_token }}"
QUERY = "What does a stoker do on a steamship?"
TEXTS = [
    "The café serves crêpes until four.",
    "A stoker shovels coal into the furnaces of a ship's boilers.",
    "Steamships crossed the Atlantic in under a week by 1900. " * 15,
    "蒸気船 🚢",
    "",
]
SHIPS = "Steamships crossed"
DTYPES = {
    **{name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")},
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def serve(model):
    torch.set_num_threads(1)
    with launch(STOKER, model, "--threads", "1", "--chat-template", TEMPLATE) as server:
        yield server.wait_until_ready()
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def embedder():
    yield from serve(EMBEDDER)


@pytest.fixture(scope="module")
def reranker():
    yield from serve(RERANKER)


@pytest.fixture(scope="module")
def embed(embedder):
    plain = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="x", http_client=plain) as client:

        def call(given, **options):
            reply = client.embeddings.create(model=EMBEDDER, input=given, **options)
            assert [each.index for each in reply.data] == list(range(len(reply.data)))
            return np.float32([each.embedding for each in reply.data]), reply.usage

        yield call


@pytest.mark.slow
def test_embeddings_match_the_reference(embed):
    texts = [*TEXTS, TEXTS[2] * 3]
    found, _ = embed(texts, extra_body={"truncate_prompt_tokens": -1})
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(texts)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-6)
    assert (found * expected).sum(1).min() > 0.9999


def test_every_form_of_input_and_output_gives_the_same_bits(embed, embedder):
    in_base64, usage = embed(TEXTS[:2])  # which the SDK asks for by default
    tokens = [embedder.json("/tokenize", {"prompt": text})["tokens"] for text in TEXTS[:2]]
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, tokens))
    assert (embed(TEXTS[:2], encoding_format="float")[0] == in_base64).all()
    assert (embed(tokens)[0] == in_base64).all()
    assert (embed(TEXTS[1])[0] == in_base64[1]).all() and (
        embed(tokens[1])[0] == in_base64[1]
    ).all()
    reply = embedder.json("/v1/embeddings", {"messages": [{"role": "user", "content": TEXTS[1]}]})
    assert reply["data"][0]["embedding"] == in_base64[1].tolist()
    first = in_base64[:, :32]
    short, _ = embed(TEXTS[:2], dimensions=32)
    np.testing.assert_allclose(short, first / np.linalg.norm(first, axis=1)[:, None], atol=1e-6)


@pytest.mark.slow
def test_scores_match_the_reference(reranker):
    pairs = [(QUERY, text) for text in TEXTS[:4]]
    expected = CrossEncoder(RERANKER, device="cpu").predict(pairs)
    exact = score(start(RERANKER), QUERY, TEXTS[:4])
    np.testing.assert_allclose(exact, expected, atol=1e-4)
    reply = reranker.json("/score", {"text_1": QUERY, "text_2": TEXTS[:4]})
    found = [each["score"] for each in reply["data"]]
    np.testing.assert_allclose(found, expected, atol=2**-5)  # half a step of bfloat16 at 10

    for first, second in [("queries", "documents"), ("queries", "items"), ("data_1", "data_2")]:
        again = reranker.json("/v1/score", {first: [QUERY] * 4, second: TEXTS[:4]})
        assert (again["data"], again["usage"]) == (reply["data"], reply["usage"])
    documents = [{"text": TEXTS[0]}, *TEXTS[1:4]]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        ranked = reranker.json(path, {"query": QUERY, "documents": documents, "top_n": 2})
        assert ranked["results"] == [
            {"index": i, "document": {"text": TEXTS[i]}, "relevance_score": found[i]}
            for i in (1, 2)
        ]
    [entry] = reranker.json("/classify", {"input": QUERY})["data"]
    assert (entry["label"], entry["num_classes"], len(entry["probs"])) == ("LABEL_0", 1, 1)


@pytest.mark.parametrize("endianness", ["native", "big"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_dtypes_round_as_torch_does(embedder, embed, dtype, endianness):
    def expected(values):
        bits = torch.from_numpy(values).to(DTYPES[dtype]).view(torch.uint8).numpy()
        bits = bits.reshape(-1, DTYPES[dtype].itemsize)
        return bits[:, :: -1 if endianness == "big" else 1].tobytes()

    sizes = np.float32(np.arange(4096) * 2.0 ** np.arange(-40, -3)[:, None]).clip(max=448)
    assert as_bytes(-sizes, dtype, endianness) == expected(-sizes)  # with ties and subnormals

    first, second = map(expected, embed(TEXTS[:2])[0])
    body = {"input": TEXTS[:2], "embed_dtype": dtype, "endianness": endianness}
    reply = embedder.json("/pooling", body | {"encoding_format": "base64"})
    assert [base64.b64decode(each["data"]) for each in reply["data"]] == [first, second]
    with closing(embedder.send("/v1/embeddings", body | {"encoding_format": "bytes"})) as link:
        response = link.getresponse()
        entry = json.loads(response.headers["metadata"])["data"][1]
        assert response.read()[entry["start"] : entry["end"]] == second and entry["shape"] == [384]
    bare = embedder.request("/v1/embeddings", body | {"encoding_format": "bytes_only"})
    assert bare == (200, first + second)


def test_cohere_embeds(embedder, embed):
    words = ["one two three four five", "one two", "four five"]
    vectors, _ = embed(words)
    body = {"texts": words[:1], "input_type": "search_query", "max_tokens": 4}
    for side, vector in zip(["END", "START"], vectors[1:], strict=True):
        types = {"embedding_types": ["float", "binary", "ubinary", "base64"], "truncate": side}
        reply = embedder.json("/v2/embed", body | types)
        signs = "".join("01"[int(value >= 0)] for value in vector)
        numbers = [int(signs[i : i + 8], 2) for i in range(0, 384, 8)]
        assert reply["meta"]["billed_units"]["input_tokens"] == 4
        assert reply["embeddings"] == {
            "float": [vector.tolist()],
            "base64": [base64.b64encode(vector.tobytes()).decode()],
            "ubinary": [numbers],
            "binary": [[number - 128 for number in numbers]],
        }
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    reply = embedder.json("/v2/embed", {"inputs": [{"content": parts}]})
    assert reply["embeddings"] == {"float": [vectors[1].tolist()]}


@pytest.mark.parametrize("server", ["embedder", pytest.param("reranker", marks=pytest.mark.slow)])
def test_limits_for_each_side_and_no_documents(server, request):
    server = request.getfixturevalue(server)
    long = {"query": QUERY, "documents": [TEXTS[2] * 900, "coal"]}
    cut = server.json("/rerank", long | {"max_tokens_per_query": 4, "max_tokens_per_doc": 3})
    short = server.json("/rerank", {"query": "What does a stoke", "documents": [SHIPS, "coal"]})
    assert cut["usage"] == short["usage"]
    for found, expected in zip(cut["results"], short["results"], strict=True):
        assert found["relevance_score"] == expected["relevance_score"]
        assert found["document"]["text"] == long["documents"][found["index"]]
    assert server.json("/rerank", {"query": "a", "documents": []})["results"] == []
    assert server.json("/score", {"queries": "a", "documents": []})["data"] == []


@pytest.mark.slow
def test_the_rerank_of_text_embeddings_inference(reranker):
    body = {"query": QUERY, "texts": TEXTS[:2]}
    logits = [
        each["score"]
        for each in reranker.json("/score", {"queries": QUERY, "items": TEXTS[:2]})["data"]
    ]
    raw = reranker.json("/rerank", body | {"raw_scores": True, "return_text": True})
    assert raw == [{"index": i, "score": logits[i], "text": TEXTS[i]} for i in (1, 0)]
    assert reranker.json("/rerank", body) == [
        {"index": i, "score": pytest.approx(1 / (1 + np.exp(-logits[i])), rel=1e-5)} for i in (1, 0)
    ]
    body["texts"] = [TEXTS[1] + " tea" * 600]
    assert reranker.request("/rerank", body)[0] == 400
    [start], [end] = (
        reranker.json("/rerank", body | {"truncate": True, "truncation_direction": side})
        for side in ("Right", "Left")
    )
    assert start["score"] > 100 * end["score"]


def test_a_long_list_keeps_its_order_and_a_sparse_text_its_words(embed):
    texts = [str(number) for number in range(90)]
    assert (embed(texts, encoding_format="float")[0][-2:] == embed(texts[-2:])[0]).all()
    cut, _ = embed(" " * 9000 + TEXTS[1], extra_body={"truncate_prompt_tokens": -1})
    assert (cut == embed(TEXTS[1])[0]).all()


def test_an_invocation_is_answered_by_the_route_of_its_fields(embedder):
    for path, body, key in (
        ("/v1/embeddings", {"input": TEXTS[:2]}, "data"),
        ("/score", {"text_1": QUERY, "text_2": TEXTS[:2]}, "data"),
        ("/rerank", {"query": QUERY, "documents": TEXTS[:2]}, "results"),
    ):
        assert embedder.json("/invocations", body)[key] == embedder.json(path, body)[key]


def test_an_embedder_reranks_and_reports(embedder):
    before = embedder.metrics()
    reply = embedder.json("/rerank", {"query": QUERY, "documents": TEXTS[:2]})
    assert [each["index"] for each in reply["results"]] == [1, 0]
    after = embedder.metrics()
    assert after["request_success_total:stop"] - before["request_success_total:stop"] == 3
    assert after["prompt_tokens_total"] > before["prompt_tokens_total"]
    assert embedder.banner["task"] == "embeddings of 384 values, by mean pooling"
    assert "chat" not in embedder.banner
    assert embedder.request("/health_generate")[0] == 200
    assert embedder.json("/get_model_info")["is_generation"] is False


@pytest.mark.parametrize(
    ("path", "body", "param", "sentence"),
    [
        (
            "/v1/embeddings",
            {"input": ["a", "a " * 255]},
            "input",
            "256 tokens, and an input has 257",
        ),
        ("/v1/embeddings", {}, "input", "Exactly one of input and messages"),
        ("/v1/embeddings", {"input": []}, "input", "from 1 to 4096 entries"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input", "must be an integer"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input", "must be a list of token ids"),
        ("/v1/embeddings", {"input": [30522]}, "input", "in the vocabulary"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions", "at most"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format", "invalid"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "int8"}, "embed_dtype", "invalid"),
        ("/v1/embeddings", {"input": "a", "instruction": "b"}, "instruction", "not supported"),
        ("/pooling", {"input": "a", "task": "token_embed"}, "model", "--pooler-config.task"),
        ("/v2/embed", {"texts": ["a"], "input_type": "serch"}, "input_type", "clustering"),
        ("/v2/embed", {"images": ["a"]}, "images", "not supported"),
        ("/v2/embed", {"texts": [], "embedding_types": ["int8"]}, "embedding_types", "ubinary"),
        ("/v2/embed", {"texts": ["a " * 255], "truncate": "NONE"}, "texts", "256 tokens"),
        ("/v2/embed", {"texts": ["a"], "truncate": "NONE", "max_tokens": 2}, "max_tokens", "has 3"),
        ("/score", {"queries": "a", "items": "b", "instruction": "c"}, "instruction", "template"),
        ("/v1/embeddings", {"input": "a", "padding": "longest"}, "padding", "invalid"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "sts"}, "prompt_name", "query, document"),
        (
            "/v1/embeddings",
            {"input": "a", "embed_overrides": [[[1]]]},
            "embed_overrides",
            "not sup",
        ),
        ("/rerank", {"query": "a", "documents": "b", "instruct": "c"}, "instruct", "not supported"),
        (
            "/rerank",
            {"query": "a", "documents": [{"text": "a", "image": "b"}]},
            "documents",
            "must",
        ),
        ("/score", {"text_1": "a"}, "documents", "Exactly one of documents"),
        ("/score", {"text_1": ["a", "b"], "text_2": "c"}, "text_1", "has 2 entries"),
        ("/rerank", {"query": "a", "documents": [], "texts": []}, "documents", "Exactly one"),
        ("/rerank", {"query": "a", "documents": [{"image": "a"}]}, "documents", "must be a string"),
        ("/rerank", {"query": "." * 2100, "documents": [""] * 4096}, "documents", "Repeated"),
        ("/v1/responses", {"input": "a"}, "model", "cannot generate text"),
        ("/classify", {"input": "a"}, "model", "cannot classify"),
        (COMPLETIONS, {"prompt": "a"}, "model", "cannot generate text"),
        (CHAT, {"messages": [{"role": "user", "content": "a"}]}, "model", "cannot generate text"),
    ],
)
def test_bad_requests(embedder, path, body, param, sentence):
    status, data = embedder.request(path, body)
    error = json.loads(data)["error"]
    assert (status, error["param"]) == (400, param) and sentence in error["message"]


@pytest.mark.slow
def test_run_batch(embedder, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": TEXTS[:2]},
        "/score": {"text_1": QUERY, "text_2": TEXTS[:2]},
        "/v1/rerank": {"query": QUERY, "documents": TEXTS[:2]},
    }
    lines = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    bare, binary = {"query": QUERY, "texts": []}, {"input": "a", "encoding_format": "bytes"}
    lines += [{"custom_id": "bare", "url": "/rerank", "body": bare}]
    lines += [{"custom_id": "binary", "url": "/pooling", "body": binary}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = ["-i", tmp_path / "in", "-o", tmp_path / "out", "--model", EMBEDDER, "--threads", "1"]
    subprocess.run([*STOKER, "run-batch", *flags], check=False, capture_output=True)
    results = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    results = {each["custom_id"]: each for each in results}
    assert results.pop("bare")["response"]["body"] == []
    assert results.pop("binary")["error"]["param"] == "encoding_format"
    assert set(results) == set(bodies)
    for url, each in results.items():
        key = "results" if "rerank" in url else "data"
        assert each["response"]["body"][key] == embedder.json(url, bodies[url])[key]
