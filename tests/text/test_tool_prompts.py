"""Choosing a model's formats, and showing it tools, calls and results."""

import json
from dataclasses import replace
from datetime import date

import pydantic
import pytest

from stoker import LLM, SamplingParams
from stoker.sampling_params import StructuredOutputsParams
from stoker.text.chat.formats import ModelFormats
from stoker.text.parsers.parser import Phase
from stoker.text.parsers.tools import ToolChoice
from tests.server import actor
from tests.support.fake_model import use_fake_model
from tests.text.families import FAMILIES, TOOLS
from tests.text.vocabularies import read_tokenizer

DECLARED = [
    {"type": "function", "function": {"name": name, "description": "Look", "parameters": schema}}
    for name, schema in TOOLS.items()
]
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello", "reasoning": "old"},
    {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
    {
        "role": "assistant",
        "reasoning": "new",
        "tool_calls": [
            {"id": "a", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}},
            {"id": "call_123456789", "function": {"name": "get", "arguments": ""}},
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": "wet"},
    {"role": "tool", "tool_call_id": "call_123456789", "content": "got"},
]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
REST = "¶{{ messages }}{{ tools }}"  # so that a template drops nothing; `prompt` cuts it off


def formats(folder, name, *flags, with_tokens=True, **changes):
    family = replace(FAMILIES[name], **changes)
    return ModelFormats(
        read_tokenizer(actor.write_family(folder, family, with_tokens=with_tokens)), *flags
    )


def gpt_oss(folder):
    return formats(folder, "harmony", "openai", template="")


def declared(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


def prompt(formats, history=HISTORY, tools=DECLARED):
    return formats.prompt(
        history,
        chat_template=None,
        tools=tools,
        variables={"reasoning_effort": "high"},
        add_generation_prompt=True,
        continue_final_message=False,
    ).partition("¶")[0]


def test_a_template_without_tools_gets_them_as_text(tmp_path, caplog):
    system, rest = prompt(formats(tmp_path, "hermes", template=PLAIN, tokens=())).split("[user]Hi")
    assert system.startswith("[system]Be brief.\n\n")
    assert all(json.dumps(each["function"]) in system for each in DECLARED)
    assert rest == (
        "[assistant]Hello[user]Rain?[assistant]"
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
        "[user]<tool_response>\nwet\n</tool_response>\n\n<tool_response>\ngot\n</tool_response>"
    )
    assert not caplog.text


def test_a_flag_chooses_the_format_that_is_taught(tmp_path):
    assert "[TOOL_CALLS]get[ARGS]{}" in prompt(
        formats(tmp_path, "mistral", "mistral", template=PLAIN)
    )


def test_a_template_that_trips_over_a_schema_still_serves(tmp_path, caplog):
    template = "{% if tools %}{{ tools[0].function.parameters.required[0] }}{% endif %}"
    template += FAMILIES["hermes"].template
    assert "You can call" in prompt(formats(tmp_path, "hermes", template=template))
    assert "as text instead" in caplog.text


@pytest.mark.parametrize(
    "mention", ["{{ messages[0]['tools'] }}", "{{ messages[0].tools }}", "{{ 'No tools' * 0 }}"]
)
def test_the_word_tools_does_not_show_a_model_its_tools(tmp_path, mention):
    assert '"name": "get"' in prompt(formats(tmp_path, "hermes", template=mention + PLAIN))


def refusing(role):
    return f"{{{{ raise_exception('No') if '{role}' in messages | map(attribute='role') }}}}{PLAIN}"


def test_a_template_without_a_system_message_gets_tools_from_the_user(tmp_path):
    text = prompt(formats(tmp_path, "hermes", template=refusing("system")), HISTORY[1:2])
    assert text.startswith("[user]You can call") and text.endswith("</tool_call>\n\nHi")


def test_results_that_a_template_refuses_become_text_with_no_tools_too(tmp_path):
    model = formats(tmp_path, "hermes", template="{# tool_calls #}" + refusing("tool"))
    assert "[user]<tool_response>\nwet" in prompt(model, tools=None)


def test_no_part_of_a_system_message_is_lost(tmp_path):
    template = (
        "{% for part in messages[1].content %}{% endfor %}{% set text = messages[0].content %}"
        "{{ text if text is string else text[0].text }}" + REST
    )
    history = [{"role": "system", "content": ["One", "Two"]}, HISTORY[1]]
    assert prompt(formats(tmp_path, "hermes", template=template), history, None) == "One\nTwo"


class Place(pydantic.BaseModel):
    name: str = pydantic.Field("Oslo", examples=["Rome"])
    near: "list[Place] | None" = None


def test_gemma_sees_what_references_stand_for(tmp_path):
    template = "{{ tools[0].function.parameters.properties.near | tojson }}" + REST
    model = formats(tmp_path, "gemma", "gemma4", template=template)
    near = json.loads(prompt(model, tools=declared(Place.model_json_schema())))
    assert (near["type"], near["nullable"]) == ("array", True)
    assert near["items"]["properties"]["name"]["type"] == "string"


@pytest.mark.parametrize("name", ["gemma", "harmony"])
@pytest.mark.parametrize("shape", ["chain", "tree", "product"])
def test_a_schema_that_unfolds_without_end_still_gives_a_prompt(tmp_path, name, shape):
    def step(number):
        onward = {"$ref": f"#/$defs/{number + 1}"}
        return onward if shape == "chain" else {"properties": {"a": onward, "b": onward}}

    schema = {"$ref": "#/$defs/0", "$defs": {str(each): step(each) for each in range(1500)}}
    if shape == "product":
        schema = {"anyOf": [{}] * 5000, "oneOf": [{}] * 5000}
    model = formats(tmp_path, name) if name == "gemma" else gpt_oss(tmp_path)
    assert len(prompt(model, tools=declared(schema))) < 10**6


def test_harmony_writes_titles_examples_and_defaults(tmp_path):
    schema = Place.model_json_schema()
    schema["properties"] = {"unit": {"enum": ["C"], "default": "C", "nullable": True}}
    text = prompt(gpt_oss(tmp_path), tools=declared(schema))
    assert '{\n// Name\n//\n// Examples:\n// - "Rome"\nname?: string, // default: "Oslo"\n' in text
    assert '\nunit?: "C" | null, // default: C\n' in text


def test_mistral_gets_ids_of_nine_characters(tmp_path):
    template = (
        "{{ tools and '' }}{% for m in messages %}{% for call in m.tool_calls %}{{ call.id }} "
        "{% endfor %}{{ m.tool_call_id }} {% endfor %}" + REST
    )
    one, two, *results = prompt(formats(tmp_path, "mistral", "mistral", template=template)).split()
    assert results == [one, two] and two == "123456789" and one.isalnum() and len(one) == 9


def test_llama_gets_one_call_in_a_message(tmp_path):
    template = (
        "{{ tools and '' }}{% for m in messages %}"
        "{{ m.tool_calls | map(attribute='function.name') | join('+') or m.content }} {% endfor %}"
        + REST
    )
    text = prompt(formats(tmp_path, "llama", "llama3_json", template=template))
    assert text.endswith("Rain? get_weather wet get got ")


def test_harmony(tmp_path):
    assert prompt(gpt_oss(tmp_path)) == (
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        f"Knowledge cutoff: 2024-06\nCurrent date: {date.today()}\n\nReasoning: high\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every "
        "message.\nCalls to these tools must go to the commentary channel: 'functions'.<|end|>"
        "<|start|>developer<|message|># Instructions\n\nBe brief.\n\n# Tools\n\n## functions\n\n"
        "namespace functions {\n\n// Look\ntype get = () => any;\n\n"
        "// Look\ntype get_weather = (_: {\ndays?: number,\n// Its name\ncity: string,\n"
        'units?: "C" | "F",\nnear?: {\n    x?: number,\n    wet?: boolean,\n    }[],\n'
        "}) => any;\n\n} // namespace functions<|end|>"
        "<|start|>user<|message|>Hi<|end|><|start|>assistant<|channel|>final<|message|>Hello<|end|>"
        "<|start|>user<|message|>Rain?<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>new<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json"
        '<|message|>{"city": "Oslo"}<|call|>'
        "<|start|>assistant<|channel|>commentary to=functions.get <|constrain|>json"
        "<|message|>{}<|call|>"
        "<|start|>functions.get_weather to=assistant<|channel|>commentary<|message|>wet<|end|>"
        "<|start|>functions.get to=assistant<|channel|>commentary<|message|>got<|end|>"
        "<|start|>assistant"
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_only_missing_tokens_get_a_notice(tmp_path, caplog, name):
    formats(tmp_path, name).detect()
    assert not caplog.text
    formats(tmp_path, name, with_tokens=False).detect()
    assert "no token for" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "thinks"),
    [
        ("qwen_xml", {}, True),
        ("hermes", {}, False),
        ("hermes", {"reasoning_parser": "qwen3"}, True),
        ("qwen_xml", {"reasoning_parser": "none"}, False),
        ("qwen_xml", {"structured_outputs_config": {"enable_in_reasoning": True}}, False),
    ],
)
def test_offline_a_structure_waits_for_reasoning(tmp_path, monkeypatch, name, options, thinks):
    use_fake_model(actor.plan, monkeypatch.setattr)
    llm, family = LLM(actor.write_family(tmp_path, FAMILIES[name]), **options), FAMILIES[name]
    params = SamplingParams(max_tokens=99, structured_outputs=StructuredOutputsParams(regex="yes"))
    question = [{"role": "user", "content": actor.cue(family.thinking + "no")}]
    text = llm.chat(question, params, use_tqdm=False)[0].outputs[0].text
    assert text == (family.thinking if thinks else "") + "yes"


def test_the_operator_turns_thinking_off_under_a_template_with_no_switch(tmp_path, monkeypatch):
    use_fake_model(actor.plan, monkeypatch.setattr)
    folder = actor.write_family(tmp_path, FAMILIES["qwen_xml"])
    llm = LLM(folder, default_chat_template_kwargs={"enable_thinking": False})
    question = [{"role": "user", "content": actor.cue("aaa</think>Done")}]

    def reply(**options):
        return llm.chat(question, use_tqdm=False, **options)[0].outputs[0].text

    assert reply().startswith("</think>")
    assert reply(chat_template_kwargs={"enable_thinking": True}).startswith("aaa")


@pytest.mark.parametrize(
    ("role", "phase"),
    [("user", Phase.ANSWER), ("assistant", Phase.THINKING), ("model", Phase.THINKING)],
)
def test_only_an_assistant_can_leave_its_reasoning_open(tmp_path, role, phase):
    model, message = formats(tmp_path, "hermes"), {"role": role, "content": "Say <think>"}
    assert model.parser_config(ToolChoice(), message).phase is phase


def test_a_template_that_needs_a_list_of_tools_serves_them_as_text(tmp_path):
    template = "{% for tool in tools %}{{ raise_exception('No') }}{% endfor %}" + PLAIN
    model = formats(tmp_path, "hermes", template=template)
    assert "You can call" in prompt(model)
    assert prompt(model, HISTORY[1:2], tools=None) == "[user]Hi"
