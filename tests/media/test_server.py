"""Pictures and video in every dialect, through the official SDKs."""

import base64
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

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


def chat(client, messages):
    return client.chat.completions.create(messages=messages, max_tokens=4, logprobs=True, **GREEDY)


def test_a_picture_from_any_source(server, client, tiny):
    assert server.banner["vision"].startswith("images and videos")
    with serving() as site:
        urls = [URL, f"http://127.0.0.1:{site.server_port}/picture"]
        urls += [(tiny("gemma4").folder / "picture.png").as_uri(), OTHER]
        *same, other = (chat(client, asking("What?", url)).choices for url in urls)
    assert same[0] == same[1] == same[2] != other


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


def test_a_video(client):
    def reply(seeds):
        url = data_url(film([noise(64, 48, seed) for seed in seeds]))
        part = {"type": "video_url", "video_url": {"url": url}}
        return chat(client, [{"role": "user", "content": [part]}])

    forwards, backwards = reply([0, 1, 2]), reply([2, 1, 0])
    assert forwards.usage.prompt_tokens > 3 * 60
    assert forwards.choices != backwards.choices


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
