"""Every field of the official SDKs reaches the model, or cannot change the answer, or is a 400.

Each is tried, and those that leave the prompt and the sampling as they were must be listed here.
A field that a later SDK adds thus fails a test, until it is served, refused or listed.
"""

import base64
import json
from functools import cache
from importlib import import_module

import pytest

from stoker.errors import RequestError
from stoker.server.errors import HttpError
from tests.server.orders import CHAT, COMPLETIONS, MESSAGES, RESPONSES, order_taker
from tests.server.sdk_types import Walk, matches

USER = {"role": "user", "content": "Hi"}
FILES = [base64.b64encode(each).decode() for each in (b"one", b"two")]
# By a field's name and type. What else a record needs is under its tag, or its field's name.
SAMPLES = {
    ("arguments", str): ['{"a": 1}', '{"a": 2}'],
    ("file_data", str): FILES,
    ("logit_bias", dict): [{"1": 1}, {"1": 2}],
    ("tools", dict): [{"type": "function", "name": x, "function": {"name": x}} for x in "ab"],
    "json_schema": {"schema": {}},
    "<document>": {"source": {"type": "text", "data": "a"}},
    "file": {"file_data": FILES[0]},
    "<input_file>": {"file_data": FILES[0]},
    "<input_image>": {"image_url": "a"},
    "<computer_screenshot>": {"image_url": "a"},
    "<system>": {"content": "a"},
    "<function_call_output>": {"call_id": "a"},
}

_HOSTED_TOOLS = """
    advisor apply_patch bash browser code_ computer file_search image_generation mcp memory shell
    text_editor tool_search_tool video_read wait web_
"""
# Neither these nor anything within them can change the answer.
CLOSED = """
    model betas user_profile_id workspace_id
    user metadata safety_identifier access_programs billing_policy diagnostics
    service_tier speed inference_geo storage_routing server_timeout_minutes prediction
    prompt_cache_key prompt_cache_retention *cache_control *.prompt_cache_breakpoint
    fallbacks fallback_credit_token *<fallback>.* *<mcp_tool_listing>.*
    *.agent *.caller *.annotations *<text>.citations *<output_text>.logprobs
"""
# The model is told that it cannot use these tools, so their settings are of no account.
CLOSED += " ".join(f"*tools<{x}*>.* *definition<{x}*>.*" for x in _HOSTED_TOOLS.split())

IDLE = {
    "is about the reply, or what is kept": """
        store echo include stream_options.* prompt_cache_options.* reasoning.*summary
        thinking<*>.display *.eager_input_streaming
    """,
    "is a label, or pairs a result with its call": """
        *.id *.call_id *.tool_call_id *.tool_use_id *.approval_request_id *.fingerprint
        *json_schema*.name *<tool_result>.toolset_name input<function_call_output>.name*
        messages<function>.name messages<assistant>.name
    """,
    "says how an earlier step went, which its text shows": """
        input<*_call>.status input<*_tool_call_output>.status input<function_call_output>.status
        input<message>.status input<reasoning>.status input<tool_search_output>.status
        input<*>.execution input<message>.phase input<reasoning_deadline>.reason *.async
    """,
    "only its maker can read": """
        *.encrypted_content *.encrypted_stdout *.signature *<redacted_thinking>.data
        thinking<*>.block_binding.*
    """,
    "asks for what is done anyway": """
        *json_schema*.strict *.detail tool_choice<tool>.disable_parallel_tool_use
        input<message>.role thread<create> resumption<disabled> *<text>.format<text> *format<text>
        tool_choice<auto> tools<tool_search_tool*
    """,
    "is accepted only with the value that asks for nothing": """
        modalities best_of background truncation multi_agent.enabled reasoning.mode
        image.context_compression *.citations.enabled *.oversized_image
    """,
    "is about tools that are never on offer": """
        max_tool_calls *.tool<mcp_tool*> *.tool<mcp_tool*>.* *.remove<mcp>.* *.reference<mcp>.*
        *.remove<code_interpreter>* *.reference<code_interpreter>*
    """,
    "stands in for a field beside it, and alone is refused": "*.file_id *.file_url",
    "needs more of a conversation, which test_agents.py gives it": """
        context_management.edits<* *.defer_loading *.tool<tool_reference>.name
        *.remove<namespace>.name *.reference<namespace>.name
        *<tool_search>.description *<tool_search>.parameters
    """,
}
REFUSED = """
    audio modalities=audio *<input_audio> messages<assistant>.audio *<input_video_reference>
    input<video_read_call_output>.output.* *<container_upload> *.source<file>
    *<document>.source<base64> *<document>.source<url> *.citations.enabled *.oversized_image=error
    functions function_call* suffix best_of web_search_options moderation
    background* conversation prompt previous_response_id input<item_reference> multi_agent.*
    context_management truncation=auto input<compaction*> *.experimental.* reasoning.mode*
    image.context_compression=enabled prompt_cache_options.prewarm
    top_logprobs include=message.output_text.logprobs
    tool_choice<apply_patch> tool_choice<file_search> tool_choice<mcp> tool_choice<shell>
    tool_choice<programmatic_tool_calling>
    thread<continue> compaction<*> container* mcp_servers<*> resumption<enabled>.token
    output_config.task_budget<*> context_management.edits<compact*>.trigger<*>
"""


def amid(members):
    return [USER, *members, USER]


FUNCTIONS = [{"name": name, "parameters": {}} for name in "ab"]
# A body for each field to join.
BODIES = {
    COMPLETIONS: {"prompt": "a", "stream": True},
    CHAT: {"messages": [USER], "tools": [{"function": each} for each in FUNCTIONS]}
    | {"logprobs": True, "stream": True},
    RESPONSES: {"input": "a", "tools": [{"type": "function", **each} for each in FUNCTIONS]}
    | {"stream": True},
    MESSAGES: {"messages": [USER], "tools": [{"name": name} for name in "ab"], "max_tokens": 9},
}
CREATE, COUNT = "message_create_params", "message_count_tokens_params"
TYPES = [
    (COMPLETIONS, "openai.types.completion_create_params.CompletionCreateParamsBase"),
    (CHAT, "openai.types.chat.completion_create_params.CompletionCreateParamsBase"),
    (RESPONSES, "openai.types.responses.response_create_params.ResponseCreateParamsBase"),
    (RESPONSES, "openai.types.beta.response_create_params.ResponseCreateParamsBase"),
    (MESSAGES, f"anthropic.types.{CREATE}.MessageCreateParamsBase"),
    (MESSAGES, f"anthropic.types.beta.{CREATE}.MessageCreateParamsBase"),
    (MESSAGES, f"anthropic.types.{COUNT}.MessageCountTokensParams"),
    (MESSAGES, f"anthropic.types.beta.{COUNT}.MessageCountTokensParams"),
]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @cache
    def outcome(path, data):
        try:
            order = take(path, json.loads(data))
        except (RequestError, HttpError):
            return None
        return repr((order.prompts, order.sampling, order.form.tools if order.form else None))

    with order_taker(tmp_path_factory.mktemp("fields")) as take:
        yield outcome


@pytest.mark.slow
@pytest.mark.parametrize(("path", "name"), TYPES)
def test_no_field_is_dropped_or_refused_unawares(outcome, path, name):
    module, _, kind = name.rpartition(".")
    walk = Walk(lambda body: outcome(path, json.dumps(body)), SAMPLES, CLOSED)
    surround = {"messages": amid, "input": amid}
    walk.record(getattr(import_module(module), kind), BODIES[path], dict, surround=surround)
    idle = " ".join([CLOSED, *IDLE.values()])
    assert sorted(each for each in walk.idle if not matches(each, idle)) == []
    assert sorted(each for each in walk.refused if not matches(each, REFUSED)) == []
    assert walk.refused
