"""Pictures and video in embeddings, classes and scores, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from stoker import PoolingParams, RequestError
from tests.media.drawing import asking, data_url, encoded, film, noise
from tests.media.qwen import FILM, IDS, PICTURE
from tests.media.test_qwen import FRAMES
from tests.pooling.tiny import assert_close, embed, score, start, write_modules
from tests.server.harness import STOKER, launch
from tests.support.checkpoints import SIZES, edit_config
from tests.support.tiers import full, slow

A, B = noise(50, 40, 1), noise(50, 40, 2)
URL_A, URL_B = (data_url(encoded(each)) for each in (A, B))
RERANKER = {"convert": "classify", "hf_overrides": {"classifier_from_token": ["n", "y"]}}
FLAT = "Q:{{ messages[0].content }} D:{{ messages[1].content }}="
REVERSED = "D:{{ messages[1].content }} Q:{{ messages[0].content }}="


def content(*parts):
    """Each is a URL or a text."""
    listed = [
        {"type": "image_url", "image_url": {"url": x}}
        if x.startswith("data:")
        else {"type": "text", "text": x}
        for x in parts
    ]
    return {"content": listed}


def prompt(text, **data):
    return {"prompt": text, "multi_modal_data": data}


@torch.no_grad()
def states(model, text, *media, is_framed=True, **options):
    """transformers' last hidden states. What comes from a template has no BOS."""
    inputs = model.inputs(text, *media, **options)
    ids = inputs["input_ids"][:, 0 if is_framed else 1 :]
    kinds = (ids == IDS["image"]) + 2 * (ids == IDS["video"])
    pixels = {name: x for name, x in inputs.items() if "pixel" in name or "grid" in name}
    return model.model.model(ids, mm_token_type_ids=kinds, **pixels).last_hidden_state[0]


def unit(row):
    return torch.nn.functional.normalize(row, dim=-1)


@torch.no_grad()
def relevance(model, text, *pictures):
    logits = model.model.lm_head(states(model, text, pictures, is_framed=False)[-1])
    no, yes = logits[model.tokenizer.convert_tokens_to_ids(["n", "y"])]
    return float((yes - no).sigmoid())


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen3_vl")


@pytest.fixture(scope="module")
def embedder(model):
    return start(model.folder, runner="pooling", max_num_batched_tokens=37)


@pytest.fixture(scope="module")
def reranker(model):
    return start(model.folder, **RERANKER)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", pytest.param("qwen3_5", marks=full)])
@pytest.mark.parametrize("pooling", ["LAST", "MEAN", "ALL"])
def test_a_video_beside_a_picture_is_embedded_as_in_transformers(family, pooling, tiny):
    model, text = tiny(family), f"Does {FILM} show {PICTURE}?"
    llm = start(model.folder, runner="pooling", pooler_config={"pooling_type": pooling})
    given = prompt(text, video=film(FRAMES, fps=5), image=A)
    found, plain = llm.encode([given, "coal"], PoolingParams(normalize=False), use_tqdm=False)
    pool = {"LAST": lambda x: x[-1], "MEAN": lambda x: x.mean(0), "ALL": lambda x: x}[pooling]
    assert_close(found.outputs.data, pool(states(model, text, [A], FRAMES, fps=5)))
    assert_close(plain.outputs.data, pool(states(model, "coal")))


@full
@pytest.mark.parametrize("kernels", ["torch"], indirect=True)
@pytest.mark.parametrize("pooling", ["LAST", "MEAN"])
def test_the_torch_backend_embeds_a_picture(pooling, kernels, model):
    settings = {"runner": "pooling", "pooler_config": {"pooling_type": pooling}, **kernels}
    rows = states(model, f"{PICTURE}coal", [A])
    found = embed(start(model.folder, **settings), content(URL_A, "coal"))
    assert_close(found[0], unit(rows[-1] if pooling == "LAST" else rows.mean(0)))


@slow
@pytest.mark.parametrize("variant", ["gemma3", "idefics3"])
def test_other_families_embed_pictures(variant, tiny):
    model = tiny(variant)
    inputs = model.inputs(f"{model.mark}coal", [A])
    with torch.no_grad():
        expected = unit(model.model.model(**inputs).last_hidden_state[0, -1])
    assert_close(embed(start(model.folder, runner="pooling"), content(URL_A, "coal"))[0], expected)
    if variant == "gemma3":
        llm = start(model.folder, runner="pooling", pooler_config={"pooling_type": "MEAN"})
        with pytest.raises(RequestError, match="does not take"):
            embed(llm, content(URL_A))


def test_the_prefix_cache_tells_pictures_apart(model, embedder):
    text = f"{PICTURE} is a picture of something"
    first, other, again, salted = (
        embedder.encode(prompt(text, image=picture), cache_salt=salt, use_tqdm=False)[0]
        for picture, salt in ((A, None), (B, None), (A, None), (A, "salt"))
    )
    assert first.prompt_token_ids == other.prompt_token_ids
    assert other.num_cached_tokens == salted.num_cached_tokens == 0 < again.num_cached_tokens
    assert np.array_equal(first.outputs.data, again.outputs.data)
    assert_close(other.outputs.data, unit(states(model, text, [B])[-1]))


def test_an_embedder_compares_parts_and_takes_the_processors_options(model, embedder):
    options = {"size": {"longest_edge": 400, "shortest_edge": 200}}
    query, document = states(model, "coal"), states(model, f"{PICTURE}a\nb", [A], **options)
    found = score(embedder, "coal", content("a", URL_A, "b"), mm_processor_kwargs=options)
    assert_close(found, [unit(query[-1]) @ unit(document[-1])])


def test_a_picture_is_found_by_its_uuid_and_its_options(embedder):
    options = {"mm_processor_kwargs": {"max_pixels": 400}, "multi_modal_uuids": {"image": ["a"]}}
    sent, named = embed(embedder, [prompt(PICTURE, image=x) | options for x in (A, None)])
    assert np.array_equal(sent, named)


def test_what_is_transparent_takes_the_background_that_is_asked_for(embedder):
    clear, flat = A.convert("RGBA"), A.copy()
    clear.paste((9, 9, 9, 0), (0, 0, 20, 20))
    flat.paste((0, 80, 0), (0, 0, 20, 20))
    green = {"image": {"rgba_background_color": [0, 80, 0]}}
    found = embed(embedder, prompt(PICTURE, image=clear), media_io_kwargs=green)
    assert np.array_equal(found, embed(embedder, prompt(PICTURE, image=flat)))
    green["image"]["rgba_background_color"] = [0, 800, 0]
    with pytest.raises(RequestError, match="three integers"):
        embed(embedder, prompt(PICTURE, image=clear), media_io_kwargs=green)


def test_truncation_cuts_text_and_never_a_picture(model, embedder):
    expected = states(model, f"{PICTURE}ccc", [A])
    keep, long = len(expected), "c" * 30
    assert_close(
        embed(embedder, content(URL_A, long), truncate_prompt_tokens=keep)[0], unit(expected[-1])
    )
    left = PoolingParams(truncate_prompt_tokens=keep, truncation_side="left")
    found = embed(embedder, prompt(long + PICTURE, image=A), pooling_params=left)
    assert_close(found[0], unit(states(model, f"ccc{PICTURE}", [A])[-1]))
    for text in (long + PICTURE, long * 9 + PICTURE):  # a part of it, and the whole
        with pytest.raises(RequestError, match="would cut into an input's images"):
            embed(embedder, prompt(text, image=A), truncate_prompt_tokens=keep)


@pytest.mark.parametrize(
    ("template", "text", "pictures"),
    [
        (FLAT, f"Q:{PICTURE}q D:{PICTURE}d=", (A, B)),
        (REVERSED, f"D:{PICTURE}d Q:{PICTURE}q=", (B, A)),
        ("default", f"[query]{PICTURE}q[document]d{PICTURE}[assistant]", (A, B)),  # it reads parts
    ],
)
def test_a_reranker_puts_each_picture_in_its_place(template, text, pictures, model, reranker):
    pair = content(URL_A, "q"), content("d", URL_B)
    assert_close(
        score(reranker, *pair, chat_template=template), [relevance(model, text, *pictures)]
    )


def test_a_rerankers_limits_spare_the_pictures(model, reranker):
    params = PoolingParams(extra_kwargs={"max_tokens_per_doc": 2})
    documents = [content("cdfg", URL_B), prompt(f"{PICTURE}cd", image=B)]
    found = [
        *score(reranker, "q", documents[0], chat_template=FLAT, pooling_params=params),
        *score(reranker, "q", documents[1], chat_template=FLAT),
    ]
    assert_close(found, [relevance(model, f"Q:q D:{PICTURE}cd=", B)] * 2)
    [spelled] = reranker.score("q", content(URL_B, PICTURE), chat_template=FLAT, use_tqdm=False)
    assert spelled.prompt_token_ids.count(IDS["vision_start"]) == 1  # the text's own stays text


def test_a_model_of_messages_writes_parts_in_its_template(model, tmp_path):
    """It is saved with no head, as sentence-transformers does it."""
    folder = shutil.copytree(model.folder, tmp_path / "model")
    model.model.model.save_pretrained(folder)
    write_modules(folder, "lasttoken", "Normalize")
    output = {"method": "forward", "method_output_name": "last_hidden_state"}
    config = {"modality_config": {"message": output}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(config))
    found = embed(start(folder), [content("a", URL_A), prompt(f"a{PICTURE}", image=A)])
    in_template = states(model, f"[user]a{PICTURE}[assistant]", [A], is_framed=False)
    assert_close(found[0], unit(in_template[-1]))
    assert_close(found[1], unit(states(model, f"a{PICTURE}", [A])[-1]))


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"language_model_only": True}, content(URL_A), "prompt.content has .* does not take"),
        ({"language_model_only": True}, prompt(PICTURE, image=A), "takes only text"),
        ({"limit_mm_per_prompt": {"image": 1}}, content(URL_A, URL_B), "at most 1 image"),
        (
            {"max_model_len": 80, "pooler_config": {"enable_chunked_processing": True}},
            content(URL_A, "c" * 80),
            "must fit the context",
        ),
    ],
)
def test_what_is_refused(settings, given, message, model):
    with pytest.raises(RequestError, match=message):
        embed(start(model.folder, runner="pooling", **settings), given)


@slow
def test_the_routes_take_pictures(model, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    head = torch.randn(1, SIZES["hidden_size"], generator=torch.manual_seed(0)) / 8
    weights = model.model.state_dict() | {"score.weight": head}
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, architectures=["Qwen3VLForSequenceClassification"], num_labels=1)

    def expected(text, *pictures):
        rows = states(model, text, pictures, is_framed=False)
        return pytest.approx(float((head @ rows[-1]).sigmoid()), abs=2e-4)

    with launch(STOKER, folder, "--dtype", "float32", "--threads", "1") as server:
        server.wait_until_ready()
        chat = {"messages": asking("Coal?", URL_A)}
        probability = expected(f"[user]{PICTURE}Coal?[assistant]", A)
        assert server.json("/classify", chat)["data"][0]["probs"] == [probability]
        assert server.json("/pooling", chat)["data"][0]["data"] == [probability]

        query, documents = content(URL_A, "q"), ["d", content(URL_B)]
        scores = [
            expected(f"{PICTURE}qd", A),
            expected(f"{PICTURE}q{PICTURE}", A, B),
        ]
        rest = {"documents": documents, "add_special_tokens": False}
        reply = server.json("/score", {"queries": query, **rest})
        assert [each["score"] for each in reply["data"]] == scores
        reply = server.json("/rerank", {"query": query, **rest})
        results = sorted(reply["results"], key=lambda each: each["index"])
        assert [each["relevance_score"] for each in results] == scores
        assert results[1]["document"] == {"multi_modal": documents[1]["content"]}

        for body, message in (
            ({"documents": [prompt(PICTURE, image=URL_A)]}, b"must be a string"),
            ({"documents": [content("data:image/png;base64,AAAA")]}, b"none of the formats"),
            ({"documents": documents, "use_activation": True, "activation": False}, b"activation"),
        ):
            status, error = server.request("/rerank", {"query": "q", **body})
            assert status == 400 and message in error
