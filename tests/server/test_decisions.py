"""/v1/decisions and /v1/systemone: against transformers on a tiny model, and through the SDK."""

import asyncio
import json
from contextlib import contextmanager

import pytest
import torch
import transformers
from openai.types import Decision
from tokenizers import Tokenizer

from tests.server.inside import application, post
from tests.server.parrot import BOS, write_tokenizer
from tests.support.checkpoints import random_model
from tests.support.tiers import slow

DECISIONS, SYSTEM_ONE = "/v1/decisions", "/v1/systemone"
WORDS = ["Yes", " Yes", "yes", "No", " no", " A", "<think>", "</think>"]  # beside single bytes
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "<s>assistant\n{% if enable_thinking %}hm{% endif %}"
)
FAMILIES = ["llama", pytest.param("qwen3_next", marks=slow)]  # and one with a recurrent state
TICKET = "My card was charged twice, for one order of two chairs. " * 3
LETTER = "\n\nReply with just the letter of the best option."
URGENT = {"type": "noul", "instructions": "Urgent?"}
PREDICATE = {"type": "predicate", "instructions": "Urgent?"}
QUESTIONS = {
    "urgent": URGENT | {"criteria": {"true": "at once", "false": None}},
    "team": {"type": "choice", "criteria": {"billing": "money", "post": None, "legal": [1]}},
    "tone": {"type": "score", "instructions": {"rate": None}, "criteria": ["calm", "cross"]},
}
# How the model is to read each, and the spellings of each option's label.
READINGS = {
    "urgent": (
        "Question:\n\nUrgent?\n\nYes means: at once\n\nReply with just Yes or No.",
        [["Yes", " Yes", "yes"], ["No", " no"]],
    ),
    "team": (
        f"Options:\nA. billing - money\nB. post\nC. legal - [1]{LETTER}",
        [["A", " A"], ["B"], ["C"]],
    ),
    "tone": (
        f'Question:\n\n{{"rate": null}}\n\nOptions:\nA. calm\nB. cross{LETTER}',
        [["A", " A"], ["B"]],
    ),
}


def write_model(folder, family="llama", words=WORDS):
    model = random_model(family, vocab_size=288)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(words)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


@contextmanager
def serving(folder, template=TEMPLATE, **settings):
    """A function that posts a body, and returns the reply or its error. It has the `app`."""
    settings |= {"dtype": "float32", "threads": 1, "max_model_len": 512}
    app, loop = application(folder, chat_template=template, **settings), asyncio.new_event_loop()

    def ask(path, **body):
        status, data = loop.run_until_complete(post(app, path, json.dumps(body).encode()))
        assert status in (200, 400), data
        return json.loads(data) if status == 200 else json.loads(data)["error"]

    ask.app = app
    try:
        yield ask
    finally:
        app.state.service.find(None).model.close()
        loop.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("decisions"))
    return folder


@pytest.fixture(scope="module")
def ask(folder):
    with serving(folder) as ask:
        yield ask


@pytest.mark.parametrize("family", FAMILIES)
def test_the_probabilities_are_those_of_transformers(tmp_path, family):
    model = write_model(tmp_path, family)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), chat_template=TEMPLATE
    )
    with serving(tmp_path) as ask:
        reply = ask(SYSTEM_ONE, state=TICKET, questions=QUESTIONS, instructions="Be fair.")
    num_tokens = 0
    for name, (text, labels) in READINGS.items():
        chat = [("system", "Be fair."), ("user", f"Input:\n\n{TICKET}\n\n{text}")]
        messages = [{"role": role, "content": content} for role, content in chat]
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        num_tokens += ids.shape[1]
        with torch.no_grad():
            whole = model(ids).logits[0, -1].softmax(-1)
        tokens = [tokenizer.convert_tokens_to_ids(each) for each in labels]
        masses = [whole[each].sum().item() for each in tokens]
        answer = reply["answers"][name]
        shares = [each / sum(masses) for each in masses]
        assert list(answer["probabilities"].values()) == pytest.approx(shares, rel=1e-3)
        assert answer["confidence"] == pytest.approx(max(masses), rel=1e-3)
        assert reply["diagnostics"][name] == {
            "label_mass": pytest.approx(sum(masses), rel=1e-3),
            "argmax_is_label": any(whole.argmax().item() in each for each in tokens),
        }
    assert reply["usage"] == {"input_tokens": num_tokens, "output_tokens": 3}
    urgent, team, tone = reply["answers"].values()
    assert urgent["noul"] == urgent["probabilities"]["yes"]
    assert team["choice"] == max(["billing", "post", "legal"], key=team["probabilities"].get)
    assert tone["score"] == tone["probabilities"]["1"]
    assert tone["legend"] == {"0": "calm", "1": "cross"}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_input_is_computed_once(tmp_path, family):
    write_model(tmp_path, family)
    questions = [PREDICATE | {"instructions": f"{number}?"} for number in range(8)]
    with serving(tmp_path) as ask:
        usage = ask(DECISIONS, input=TICKET, questions=questions)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= 7 * (len(TICKET) // 16 * 16)


def test_both_routes_and_sagemaker_give_the_same_answers(ask):
    choices = [{"value": "billing", "description": "money"}, {"value": "post"}]
    choices += [{"value": "legal", "description": "[1]"}]
    rate = [{"type": "input_json", "data": {"rate": None}}]
    questions = [
        {"type": "choice", "instructions": "", "choices": choices},
        {"type": "score", "instructions": rate, "levels": [{"label": "calm"}, {"label": "cross"}]},
    ]
    team, tone = ask(DECISIONS, input=TICKET, questions=questions)["answers"]
    named = ask(SYSTEM_ONE, state=TICKET, questions=QUESTIONS)["answers"]
    assert {x["value"]: x["probability"] for x in team["probabilities"]} == (
        named["team"]["probabilities"]
    )
    assert (team["choice"], tone["score"]) == (named["team"]["choice"], named["tone"]["score"])
    assert ask("/invocations", state=TICKET, questions=QUESTIONS)["answers"] == named
    assert ask("/invocations", input=TICKET, questions=questions)["answers"] == [team, tone]


def test_a_conversation_is_evidence_under_its_speakers(ask):
    items = [
        {"role": "user", "content": "Hi"},
        {"type": "function_call", "call_id": "c1", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "none", "id": None},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Sorry"}]},
    ]
    texts = ["[user]", "Hi", "[function_call c1 find]", "{}", "[function_call_output c1]", "none"]

    def answers(given):
        return ask(DECISIONS, input=given, questions=[PREDICATE])["answers"]

    assert answers(items) == answers("\n\n".join([*texts, "[assistant]", "Sorry"]))
    assert answers(items[:1] * 2) == answers("Hi\n\nHi") != answers("Hi")


def test_typed_special_tokens_stay_text(ask, monkeypatch):
    model, prompts = ask.app.state.service.find(None).model, []
    stream = model.stream

    def watched(prepared, *args, **options):
        prompts.append(prepared.prompt_token_ids)
        return stream(prepared, *args, **options)

    monkeypatch.setattr(model, "stream", watched)
    question = {"type": "choice", "instructions": "<s>", "criteria": {"<s>": "<s>"}}
    ask(SYSTEM_ONE, state={"<s>": "<s>"}, instructions="<s>", questions={"q": question})
    assert [each.count(BOS) for each in prompts] == [3]  # the template's own


def test_each_question_takes_its_share_of_the_queue(ask, monkeypatch):
    admission, counts = ask.app.state.service.admission, []
    grow = admission.grow

    def watched(*args, **options):
        grow(*args, **options)
        counts.append(admission.num_sequences)

    monkeypatch.setattr(admission, "grow", watched)
    assert len(ask(DECISIONS, input="x", questions=[PREDICATE] * 64)["answers"]) == 64
    assert (max(counts), admission.num_sequences) == (64, 0)


def test_a_null_is_absent_unless_it_is_data(ask):
    parts = [{"type": "input_json", "data": None}, {"type": "input_json", "data": {"a": None}}]
    item = {"type": None, "role": None, "name": None, "content": parts}
    given = ask(DECISIONS, input=[item], questions=[PREDICATE | {"levels": None}])
    plain = ask(DECISIONS, input='null\n\n{"a": null}', questions=[PREDICATE])
    assert given["answers"] == plain["answers"]


def choice(*values):
    return {"type": "choice", "instructions": "", "choices": [{"value": x} for x in values]}


def criteria(kind, given):
    return {"questions": {"q": {"type": kind, "criteria": given}}}


PICTURE = [{"content": [{"type": "input_image", "image_url": "data:,"}]}]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (DECISIONS, {"questions": []}, "length >= 1"),
        (DECISIONS, {"questions": [PREDICATE] * 65}, "length <= 64"),
        (DECISIONS, {"questions": [choice(*map(str, range(27)))]}, "length <= 26"),
        (DECISIONS, {"questions": [choice("a", "a")]}, "the same value"),
        (DECISIONS, {"input": [{"role": "user"}]}, "needs one of content"),
        (DECISIONS, {"input": PICTURE}, "only text"),
        (DECISIONS, {"input": "x" * 512}, "no room for an answer; shorten it."),
        (DECISIONS, {"input": [{"content": [{"type": None}]}]}, "content[0].type is required"),
        ("/invocations", {"input": "x" * 512}, "no room for an answer; shorten it."),
        (DECISIONS, {"joint": True}, "joint is not supported"),
        (SYSTEM_ONE, {"questions": dict.fromkeys(map(str, range(65)), URGENT)}, "length <= 64"),
        (SYSTEM_ONE, {"questions": {"q": URGENT | {"depends_on": "p"}}}, "depends_on"),
        (SYSTEM_ONE, criteria("noul", {"maybe": ""}), '"true" and "false"'),
        (SYSTEM_ONE, criteria("choice", None), "1 to 26 options"),
        (SYSTEM_ONE, criteria("choice", dict.fromkeys(map(str, range(27)))), "1 to 26 options"),
        (SYSTEM_ONE, criteria("score", ["calm"]), "2 to 26 levels"),
        (SYSTEM_ONE, {"chat_template_kwargs": {"enable_thinking": True}}, "thinking"),
        (SYSTEM_ONE, {"chat_template_kwargs": {"chat_template": 1}}, "must be a string"),
    ],
)
def test_a_bad_request_is_told_its_cause(ask, path, fields, cause):
    good = {"input": "x", "questions": [PREDICATE]}
    if path == SYSTEM_ONE:
        good = {"state": "x", "questions": {"q": URGENT}}
    error = ask(path, **good | fields)
    assert cause in error["message"] and error["param"].startswith(*fields)


def refusal(folder, **settings):
    with serving(folder, **settings) as ask:
        return ask(DECISIONS, input="x", questions=[PREDICATE])["message"]


def test_a_decision_model_of_its_own_kind_is_refused(tmp_path):
    write_model(tmp_path)
    assert "knowline_config" in refusal(tmp_path, hf_overrides={"knowline_config": {}})
    (tmp_path / "joint_head_config.json").write_text("{}")
    assert "joint_head_config.json" in refusal(tmp_path)


def test_a_model_whose_first_token_is_no_answer_is_refused(folder, tmp_path):
    thinks = {"reasoning_parser": "qwen3"}
    assert "reasoning" in refusal(folder, template=f"{TEMPLATE}<think>", **thinks)
    assert "reasoning" in refusal(folder, reasoning_parser="hunyuan_a13b")
    assert "logprobs_mode" in refusal(folder, logprobs_mode="raw_logits")
    with serving(folder, f"{TEMPLATE}<think></think>", **thinks) as ask:
        assert ask(DECISIONS, input="x", questions=[PREDICATE])["answers"]

    # This one is left to open its reasoning itself, and only that token has a logit.
    model = write_model(tmp_path)
    opener = BOS + 2 + WORDS.index("<think>")
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1000
        model.lm_head.weight.zero_()[opener, 0] = 1
    model.save_pretrained(tmp_path)
    assert "reasoning" in refusal(tmp_path, **thinks)

    write_model(tmp_path, words=[])
    assert "no token for the label 'Yes'" in refusal(tmp_path)


def test_the_sdk_reads_a_real_model_s_decision(client, server):
    questions = [
        {"type": "predicate", "instructions": "Is this about a card?"},
        choice(True, "true") | {"name": "typed"},
        {"type": "score", "instructions": "Rate it.", "levels": [{"label": "1"}, {"label": "2"}]},
    ]
    raw = client.decisions.with_raw_response.create(model="smol", input=TICKET, questions=questions)
    predicate, typed, score = Decision.model_validate_json(raw.content, strict=True).answers
    assert (predicate.name, typed.name) == (None, "typed")
    assert [each.value for each in typed.probabilities] == [True, "true"]
    assert [(each.value, each.label) for each in score.probabilities] == [(0, "1"), (1, "2")]

    body = {"state": "", "questions": QUESTIONS, "chat_template_kwargs": {"chat_template": "x"}}
    assert b"--trust-request-chat-template" in server.request(SYSTEM_ONE, body)[1]
