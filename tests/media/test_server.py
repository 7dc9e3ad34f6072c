"""Pictures and video in every dialect, through the official SDKs."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest

from stoker.multimodal.utils import encode_video_url
from tests.media.drawing import asking, data_url, encoded, film, noise
from tests.media.site import PICTURE, serving
from tests.media.tiny import IMAGE
from tests.server.harness import CHAT, STOKER, launch

URL, OTHER = data_url(PICTURE), data_url(encoded(noise(48, 32, seed=1)))
GREEDY = {"model": "tiny", "temperature": 0}


@pytest.fixture(scope="module")
def server(tiny):
    folder = tiny("gemma4").folder
    (folder / "picture.png").write_bytes(PICTURE)
    flags = ["--threads", "1", "--served-model-name", "tiny", "--dtype", "float32"]
    flags += ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", str(folder)]
    with launch(STOKER, folder, *flags) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def chat(client, messages, **fields):
    return client.chat.completions.create(
        messages=messages, max_tokens=4, logprobs=True, extra_body=fields, **GREEDY
    )


def showing(url):
    return [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}]


def test_a_picture_from_any_source(server, client, tiny):
    assert server.banner["vision"].startswith("images and videos")
    with serving() as site:
        urls = [URL, f"http://127.0.0.1:{site.server_port}/picture"]
        urls += [(tiny("gemma4").folder / "picture.png").as_uri(), OTHER]
        *same, other = (chat(client, asking("What?", url)).choices for url in urls)
    assert same[0] == same[1] == same[2] != other


@pytest.mark.slow
def test_a_uuid_is_its_keys_and_its_salts_own(tiny):
    flags = ["--threads", "1", "--served-model-name", "tiny", "--api-key", "one", "two"]
    flags += ["--enable-control-routes", "--engine-process"]

    def named(url):
        part = {"type": "image_url", "image_url": {"url": url}, "uuid": "cat"}
        return [{"role": "user", "content": [part]}]

    def misses(client, **fields):
        with pytest.raises(openai.BadRequestError, match="Nothing is kept under the uuid of"):
            chat(client, named(None), **fields)

    with launch(STOKER, tiny("gemma4").folder, *flags) as server:
        url = f"{server.wait_until_ready().url}/v1"
        one, two = (openai.OpenAI(base_url=url, api_key=key) for key in ("one", "two"))
        expected = chat(one, named(URL)).choices
        misses(two)
        misses(one, cache_salt="x")
        other = chat(two, named(OTHER)).choices
        assert chat(one, named(None)).choices == expected != other

        part = {"type": "input_image", "image_url": OTHER, "uuid": "cat"}
        turn = {"role": "user", "content": [part]}
        one.responses.create(input=[turn], max_output_tokens=1, **GREEDY)
        misses(one)  # it has had two pictures now
        key = {"Authorization": "Bearer one"}
        server.json("/reset_mm_cache", {}, headers=key)
        one.responses.create(input=[turn], max_output_tokens=1, truncation="auto", **GREEDY)
        assert chat(one, named("")).choices == other

        assert server.json("/reset_encoder_cache", {}, headers=key) == {"success": True}
        hits = server.metrics()["mm_cache_hits_total"]
        assert chat(one, named(None)).choices == other
        assert server.metrics()["mm_cache_hits_total"] == hits > 0
        server.json("/reset_mm_cache", {}, headers=key)
        misses(one)


def test_every_dialect_reads_the_same_prompt(server, client):
    expected = chat(client, asking("What?", URL))
    length, text = expected.usage.prompt_tokens, expected.choices[0].message.content
    assert length > 60

    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}]
    response = client.responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=4, **GREEDY
    )
    assert (response.usage.input_tokens, response.output_text) == (length, text)

    data = base64.b64encode(PICTURE).decode()
    source = {"type": "base64", "media_type": "image/png", "data": data}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    asked = {"model": "tiny", "messages": [{"role": "user", "content": blocks}]}
    claude = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    message = claude.messages.create(max_tokens=4, extra_body={"temperature": 0}, **asked)
    assert message.content[0].text == text
    assert claude.messages.count_tokens(**asked).input_tokens == length

    ids = server.json("/tokenize", {"messages": asking("What?", URL)})["tokens"]
    sampling = {"temperature": 0, "max_new_tokens": 4}
    body = {"input_ids": [ids, [5]], "image_data": [data, None], "sampling_params": sampling}
    assert (len(ids), server.json("/generate", body)[0]["text"]) == (length, text)
    body = {"text": IMAGE * 2, "image_data": [URL, OTHER], "sampling_params": sampling}
    assert server.json("/generate", body)["meta_info"]["prompt_tokens"] > 120


def test_a_rendered_picture_travels_as_its_url(server):
    request = {"messages": asking("What?", URL), "max_tokens": 4, **GREEDY}
    rendered = server.json(f"{CHAT}/render", request)
    assert rendered["features"]["kwargs_data"] == {"image": [URL]}
    response = server.json("/inference/v1/generate", rendered)
    body = {"generate_response": response, "chat_request": request}
    assert server.json(f"{CHAT}/derender", body)["choices"] == server.json(CHAT, request)["choices"]
    hashed = server.json(f"{CHAT}/render", request | {"mm_payload": "none"})["features"]
    assert hashed == rendered["features"] | {"kwargs_data": None}


def test_a_hash_finds_its_picture_for_the_same_key_and_salt(tiny):
    def ask(body, key="one", path="/inference/v1/generate"):
        status, data = server.request(path, body, headers={"x-api-key": key})
        return json.loads(data) if status == 200 else json.loads(data)["error"]["message"]

    with launch(
        STOKER, tiny("gemma4").folder, "--threads", "1", "--api-key", "one", "two"
    ) as server:
        server.wait_until_ready()
        chat = {"messages": asking("What?", URL), "max_tokens": 2, "logprobs": True}
        whole = ask(chat | {"temperature": 0, "cache_salt": "x"}, path=f"{CHAT}/render")
        hashed = whole | {"features": whole["features"] | {"kwargs_data": None}}
        expected = ask(hashed)["choices"]
        for refused in (ask(hashed, "two"), ask(hashed | {"cache_salt": None})):
            assert "Nothing is kept" in refused

        first = ask(whole | {"return_prompt_features": True}, "two")
        assert first["choices"] == expected
        again = whole | {"token_ids": first["prompt_token_ids"], "features": first["features"]}
        assert ask(again, "two")["choices"] == expected
        assert "Nothing is kept" in ask(again)

        part = {"type": "image_url", "image_url": {"url": OTHER}}
        part["uuid"] = whole["features"]["mm_hashes"]["image"][0]
        other = chat | {"messages": [{"role": "user", "content": [part]}], "cache_salt": "x"}
        assert ask(other, path=CHAT)["choices"]
        assert ask(hashed)["choices"] == expected


def test_a_video(client):
    def reply(seeds):
        return chat(client, showing(data_url(film([noise(64, 48, seed) for seed in seeds]))))

    forwards, backwards = reply([0, 1, 2]), reply([2, 1, 0])
    assert forwards.usage.prompt_tokens > 3 * 60
    assert forwards.choices != backwards.choices


def test_a_list_of_frames_is_a_video_of_one_a_second(client):
    frames = [noise(64, 48, seed) for seed in range(3)]
    url = encode_video_url(map(np.asarray, frames), format="PNG")
    expected = chat(client, showing(data_url(film(frames, fps=1))))
    assert chat(client, showing(url)).choices == expected.choices
    with pytest.raises(openai.BadRequestError, match="The video is in none of the formats"):
        chat(client, showing("data:video/jpeg;base64,AAAA"))


def test_media_io_kwargs_choose_the_frames(client):
    messages = showing(data_url(film([noise(64, 48, seed) for seed in range(3)])))
    fewer = chat(client, messages, media_io_kwargs={"video": {"num_frames": 1}})
    assert fewer.choices == chat(client, messages, mm_processor_kwargs={"num_frames": 1}).choices
    assert fewer.usage.prompt_tokens < 2 * 60
    with pytest.raises(openai.BadRequestError, match=r"has 'image\.image_backend'"):
        chat(client, messages, media_io_kwargs={"image": {"image_backend": "pil"}})


def test_truncation_fetches_each_picture_once_even_if_they_alone_overflow(server, client):
    def turns(urls):
        asked = ([{"type": "input_image", "image_url": url}] for url in urls)
        answer = {"role": "assistant", "content": "Yes."}
        return [x for parts in asked for x in (answer, {"role": "user", "content": parts})][1:]

    def count(urls, **fields):
        return client.responses.input_tokens.count(model="tiny", input=turns(urls), **fields)

    context = server.json("/v1/models")["data"][0]["max_model_len"]
    one, two = (count([URL] * number).input_tokens for number in (1, 2))
    with serving() as site:
        url = f"http://127.0.0.1:{site.server_port}/picture"
        urls = [f"{url}?n{number}" for number in range(context // 56)]
        with pytest.raises(openai.BadRequestError, match="images alone"):
            count(urls)
        site.asked.clear()
        kept = count(urls, truncation="auto").input_tokens
        assert len(site.asked) == len(set(site.asked))
    assert kept <= context * 3 // 4 < kept + two - one


def test_edits_of_the_context_fetch_a_picture_once(server):
    edits = [{"type": "clear_tool_uses_20250919"}, {"type": "compact_20260112"}]
    with serving() as site:
        source = {"type": "url", "url": f"http://127.0.0.1:{site.server_port}/picture"}
        messages = [{"role": "user", "content": [{"type": "image", "source": source}]}]
        body = {"model": "tiny", "messages": messages, "max_tokens": 1}
        reply = server.json("/v1/messages", body | {"context_management": {"edits": edits}})
        assert len(site.asked) == 1
    assert reply["usage"]["input_tokens"] > 60


def test_a_picture_in_a_tools_result(client):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}

    def reply(url):
        result = {"role": "tool", "tool_call_id": "1", "content": asking("", url)[0]["content"]}
        return chat(client, [*asking("Look."), {"role": "assistant", "tool_calls": [call]}, result])

    assert reply(URL).choices != reply(OTHER).choices


@pytest.mark.parametrize(
    ("part", "sentence"),
    [
        ({"type": "image_url", "image_url": {"url": data_url(PICTURE[:99])}}, "is damaged"),
        ({"type": "image_url", "image_url": {"url": "file:///a.png"}}, "outside the folder"),
        ({"type": "image_url", "image_url": {"url": "http://localhost/"}}, "does not list"),
        ({"type": "image_url", "image_url": {"url": [1]}}, "must be"),
        ({"type": "image_url", "image_url": {}}, "with no URL"),
        ({"type": "video_url", "video_url": {"url": URL}}, "none of MP4"),
        ({"type": "input_audio", "input_audio": {}}, "does not take"),
    ],
)
def test_a_bad_part_is_a_400(part, sentence, client):
    with pytest.raises(openai.BadRequestError, match=sentence) as refusal:
        chat(client, [{"role": "user", "content": [part]}])
    assert refusal.value.param == "messages"


def test_a_decision_fetches_its_picture_once_for_all_questions(server, client):
    questions = {x: {"type": "score", "instructions": x, "criteria": ["a", "b"]} for x in "xy"}

    def scores(url):
        reply = server.json("/v1/systemone", {"state": "", "images": [url], "questions": questions})
        return [each["score"] for each in reply["answers"].values()]

    with serving() as site:
        fetched = scores(f"http://127.0.0.1:{site.server_port}/picture")
        assert len(site.asked) == 1
    assert fetched == scores(URL) != scores(OTHER)
    second = {"type": "score", "instructions": "y", "levels": [{"label": "a"}, {"label": "b"}]}
    shown = [{"role": "user", "content": [{"type": "input_image", "image_url": URL}]}]
    [alone] = client.decisions.create(model="tiny", input=shown, questions=[second]).answers
    assert alone.score == fetched[1]


def test_a_slow_url_holds_up_nobody(server, client):
    with ThreadPoolExecutor() as pool, serving() as site:
        messages = asking("What?", f"http://127.0.0.1:{site.server_port}/held")
        slow = pool.submit(server.json, CHAT, {"messages": messages, "max_tokens": 1})
        site.is_holding.wait()
        assert chat(client, asking("What?", URL)).choices
        assert not slow.done()
        site.may_go_on.set()
        assert slow.result()["choices"]
