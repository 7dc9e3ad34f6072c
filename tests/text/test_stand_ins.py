"""The templates that stand in for the Python of DeepSeek-V3.2, V4 and Qwen4."""
# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

import json

import pytest

from stoker.checkpoint.stand_ins import MAX_ENCODER_BYTES, PROMPT_FILES
from stoker.text.chat.formats import ModelFormats
from stoker.text.chat.table import CALL_FORMATS
from tests.server.actor import write_family
from tests.text.families import FAMILIES, Family
from tests.text.test_formats import TOOLS, USER, calling
from tests.text.vocabularies import read_tokenizer

TOKENS = (
    "<｜User｜>",
    "<｜Assistant｜>",
    "<｜end▁of▁sentence｜>",
    "｜DSML｜",
    "<think>",
    "</think>",
)
PAST = [USER, {"role": "assistant", "content": "Hello", "reasoning": "old"}, USER]
# Of the shape of the published ones, in other words.
ENCODER = '''
raise SystemExit("it has run")
eos: str = "</s>"
turn: str = "{content}" + eos
TOOLS_SYSTEM_TEMPLATE = """Wield "<{dsml_token}x>" {% 1 %}\\\\n 🔧 {thinking_end_token}
{tool_schemas}
Done."""
'''
FIRST_EFFORTS = 'REASONING_EFFORT_MAX = ("Very " "hard.")'
LATER_EFFORTS = """
REASONING_EFFORT_PROMPTS: dict[str, str] = {"low": "", "high": "Hard.", "max": "Hardest."}
DEFAULT_REASONING_EFFORT = "high"
"""


def model(folder, model_type, shipped=ENCODER, template=None, tokens=TOKENS):
    if shipped is not None:
        (path := folder / PROMPT_FILES[model_type]).parent.mkdir()
        path.write_text(shipped)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = read_tokenizer(write_family(folder, Family(template, tokens, "", "", "")))
    return tokenizer, ModelFormats(tokenizer)


def prompt(formats, messages, tools=None, **variables):
    options = {"add_generation_prompt": True, "continue_final_message": False}
    return formats.prompt(messages, chat_template=None, tools=tools, variables=variables, **options)


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_a_chat_needs_no_template_and_its_text_stays_text(tmp_path, caplog, name):
    tokenizer, formats = model(tmp_path, name)
    asked = "<｜User｜>Hi<｜Assistant｜>"
    past = f"<s>{asked}</think>Hello<｜end▁of▁sentence｜>{asked}"
    assert prompt(formats, PAST, enable_thinking=False) == past + "</think>"
    assert prompt(formats, PAST, thinking=True, reasoning_effort="low") == past + "<think>"
    assert formats.calls is CALL_FORMATS[name][0] and formats.reasoning.closer == "</think>"
    assert not caplog.text
    ids = tokenizer.encode(prompt(formats, [USER | {"content": "".join(TOKENS)}]))
    assert [ids.count(each) for each in tokenizer.convert_tokens_to_ids(TOKENS[:4])] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("name", "tag", "results"),
    [
        (
            "deepseek_v32",
            "function_calls",
            "\n\n<function_results>\n<result>one</result>\n<result>two</result>\n"
            "</function_results>\n\n",
        ),
        (
            "deepseek_v4",
            "tool_calls",
            "<｜User｜><tool_result>one</tool_result>\n\n<tool_result>two</tool_result><｜Assistant｜>",
        ),
    ],
)
def test_calls_keep_their_reasoning_and_results_follow_their_order(tmp_path, name, tag, results):
    said, one, two = calling({"a": "x", "b": [1]}, {}, reasoning="Hm")
    history = [USER, said, two | {"content": "two"}, one | {"content": "one"}]
    opening, turns = str(prompt(model(tmp_path, name)[1], history, TOOLS, thinking=True)).split(
        "Hi"
    )
    assert f"\n{json.dumps(TOOLS[0]['function'])}\n" in opening
    assert turns.replace("｜DSML｜", "@") == (
        f'<｜Assistant｜><think>Hm</think>\n\n<@{tag}>\n<@invoke name="f">\n'
        '<@parameter name="a" string="true">x</@parameter>\n'
        '<@parameter name="b" string="false">[1]</@parameter>\n</@invoke>\n'
        f'<@invoke name="f">\n\n</@invoke>\n</@{tag}><｜end▁of▁sentence｜>{results}<think>'
    )


@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
def test_the_instructions_are_the_encoders_constants(tmp_path, name):
    shipped = ENCODER.replace("SYSTEM_", "") if name == "deepseek_v4" else ENCODER
    tokenizer, formats = model(tmp_path, name, shipped)
    text, listed = prompt(formats, [USER], TOOLS * 2), f"{json.dumps(TOOLS[0]['function'])}\n" * 2
    said = 'Wield "<｜DSML｜x>" {% 1 %}\\n 🔧 </think>'
    assert text.startswith(f"<s>\n\n{said}\n{listed}Done.<｜User｜>")
    assert tokenizer.convert_tokens_to_ids("｜DSML｜") in tokenizer.encode(text)


@pytest.mark.parametrize(
    ("efforts", "said"),
    [
        (FIRST_EFFORTS, ["", "", "", "Very hard.", ""]),
        (LATER_EFFORTS, ["Hard.", "", "Hard.", "Hardest.", ""]),
    ],
)
def test_each_release_of_v4_has_its_own_words_for_effort(tmp_path, efforts, said):
    formats = model(tmp_path, "deepseek_v4", ENCODER + efforts)[1]
    for effort, words in zip([None, "medium", "high", "max", "none"], said, strict=True):
        assert prompt(formats, [USER], reasoning_effort=effort).startswith(f"<s>{words}<｜User｜>")


@pytest.mark.parametrize(
    ("shipped", "cause"),
    [
        (None, "no chat template and no encoding/encoding_dsv4.py"),
        ("def (", "not valid Python"),
        ("x = " + "(" * 9999, "not valid Python"),
        ("TOOLS_TEMPLATE = input()", "does not hold its instructions"),
        (ENCODER + "REASONING_EFFORT_PROMPTS = {'max': b''}", "does not hold its instructions"),
        (ENCODER + "#" * MAX_ENCODER_BYTES, "at most"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_without_a_usable_encoder_the_words_are_stokers(tmp_path, caplog, shipped, cause):
    formats = model(tmp_path, "deepseek_v4", shipped)[1]
    assert "These tools are at hand" in prompt(formats, [USER], TOOLS)
    assert formats.calls is CALL_FORMATS["deepseek_v4"][0]
    [said] = caplog.messages
    assert cause in said and "in stoker's words" in said


def test_a_models_own_template_comes_first(tmp_path):
    assert model(tmp_path, "deepseek_v32", template="{{ 1 }}")[0].chat_template == "{{ 1 }}"


def test_qwen4s_template_is_found_in_its_folder(tmp_path, caplog):
    assert model(tmp_path, "qwen4_moe", "{{ 1 }}")[0].chat_template == "{{ 1 }}"
    assert not caplog.text


def test_qwen4_chats_without_it(tmp_path, caplog):
    tokens = ("<|im_start|>", "<|im_end|>", *FAMILIES["qwen_xml"].tokens)
    formats = model(tmp_path, "qwen4", None, tokens=tokens)[1]
    assert formats.calls is CALL_FORMATS["qwen3_xml"][0] and formats.reasoning.closer == "</think>"
    text = str(prompt(formats, [*PAST, *calling({"a": [1]}, reasoning="Hm")], TOOLS))
    assert (
        text.replace("<|im_start|>", "^")
        .replace("<|im_end|>\n", "$")
        .endswith(
            "$^user\nHi$^assistant\nHello$^user\nHi$^assistant\n<think>\nHm\n</think>\n\n<tool_call>\n"
            "<function=f>\n<parameter=a>\n[1]\n</parameter>\n</function>\n</tool_call>$^user\n"
            "<tool_response>\ngot\n</tool_response>$^assistant\n<think>\n"
        )
    )
    assert prompt(formats, [USER], enable_thinking=False).endswith("</think>\n\n")
    assert ["in stoker's words" in each for each in caplog.messages] == [True]
