"""The templates that stand in for the Python of DeepSeek-V3.2 and V4."""
# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

import json

import pytest

from stoker.text.chat.formats import ModelFormats
from stoker.text.chat.table import CALL_FORMATS
from tests.server.actor import write_family
from tests.text.families import Family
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


def model(folder, model_type, template=None):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer = read_tokenizer(write_family(folder, Family(template, TOKENS, "", "", "")))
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


def test_a_models_own_template_comes_first(tmp_path):
    assert model(tmp_path, "deepseek_v32", "{{ 1 }}")[0].chat_template == "{{ 1 }}"
