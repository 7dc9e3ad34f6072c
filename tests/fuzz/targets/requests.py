"""The body of every route: it gets a whole answer or a 4xx, and gives its place back.

The first byte chooses an example and its route. If the second is `{`, the rest is the body. Else
each three bytes edit the example, which keeps it JSON and so gets them past the parser. No model
takes media, and the routes that read files only parse their bodies, so nothing is ever fetched.
"""

import asyncio
import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from stoker.checkpoint.tokenizer_folder import TokenizerFolder
from stoker.contracts.runner import StepLimits
from stoker.errors import StokerError
from stoker.server.api import control, lora
from stoker.server.api.anthropic import messages
from stoker.server.api.cohere import ChatBody as CohereBody
from stoker.server.api.openai import chat, completions
from stoker.server.api.openai.responses import routes as responses
from stoker.server.api.pooling import cohere, scores, vectors
from stoker.server.api.sglang.generate import GenerateBody, Sampling
from stoker.server.http.body import parse_body
from stoker.server.store import Stored
from tests.server.actor import write_family
from tests.server.inside import application, post
from tests.server.parrot import EOS, Parrot, write_tokenizer
from tests.text.families import FAMILIES

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, None]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
HELLO = [{"role": "user", "content": "Hi"}]
TEXT = [{"type": "text", "text": "Hi"}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
CHAT = {
    "messages": [
        {"role": "system", "content": TEXT},
        {"role": "assistant", "content": None, "reasoning": "so", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
}
ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [{"text": "so"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "x"},
    {"type": "function_call_output", "call_id": "c", "output": "1"},
    {"type": "item_reference", "id": "msg_0"},
]
RESPONSES_TOOLS = [
    {"type": "function", **FUNCTION},
    {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]},
]
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": TEXT, "is_error": True}
MESSAGES = {
    "system": TEXT,
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "so"}, USE]},
        {"role": "user", "content": [RESULT, *TEXT]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled"},
}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
STEERING = {"stop": ["z"], "logit_bias": {"7": 1}, "stop_token_ids": [9], "n": 2}
SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": [1, 2]}
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": RESPONSES_TOOLS[1:]}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
REFERENCE = {"type": "function", "name": "f"}
AGENT_ITEMS = [
    {"type": "additional_tools", "role": "developer", "tools": RESPONSES_TOOLS},
    {
        "type": "agent_message",
        "author": "a",
        "content": [{"type": "input_file", "file_data": "SGk="}],
    },
    {"type": "tool_search_call", "call_id": "c", "arguments": {}},
    {"type": "tool_search_output", "call_id": "c", "tools": [REFERENCE]},
    {"type": "shell_call", "call_id": "d", "action": {"commands": ["a"]}},
    {"type": "shell_call_output", "call_id": "d", "output": [{"stdout": "a"}]},
    {"type": "mcp_call", "id": "e", "output": "a"},
    {
        "type": "configuration_update",
        "reasoning": {"effort": "low"},
        "tools": {"remove": [REFERENCE], "add": [{"reference": REFERENCE}]},
    },
]
ADDITION = {"type": "tool_addition", "tool": {"definition": {"name": "f"}}}
DOCUMENT = {"type": "document", "title": "a", "source": {"type": "content", "content": TEXT}}
FETCHED = {"type": "web_fetch_result", "content": DOCUMENT}
AGENT_BLOCKS = [
    {"type": "compaction", "content": "a", "tool_changes": [ADDITION]},
    USE | {"type": "server_tool_use"},
    {"type": "web_fetch_tool_result", "tool_use_id": "c", "content": FETCHED},
]
EDITS = [
    {"type": "clear_thinking_20251015"},
    {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 0}}
    | {"trigger": {"type": "input_tokens", "value": 1}, "clear_tool_inputs": True},
]
AGENT_MESSAGES = {
    "messages": [{"role": "assistant", "content": AGENT_BLOCKS}, *HELLO],
    "context_management": {"edits": EDITS},
}
EXAMPLES = [
    ("/v1/completions", {"prompt": ["é", [1, 2]], "echo": True, "logprobs": 1} | STEERING),
    ("/v1/completions", {"prompt": "a", "bad_words": ["b"], "allowed_token_ids": [97]} | USAGE),
    ("/v1/completions", {"prompt": [97], "structured_outputs": {"choice": ["a", "b"]}}),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 2} | USAGE),
    ("/v1/chat/completions", {"messages": HELLO, "response_format": FORMAT, "echo": True}),
    ("/v1/responses", {"input": ITEMS, "tools": RESPONSES_TOOLS, "tool_choice": ALLOWED}),
    ("/v1/responses", {"input": "a", "previous_response_id": "resp_0", "text": {"format": FORMAT}}),
    ("/v1/messages", MESSAGES | {"max_tokens": 40, "stream": True}),
    ("/v1/messages", {"messages": HELLO, "max_tokens": 9, "output_config": {"format": FORMAT}}),
    ("/v1/messages/count_tokens", MESSAGES),
    ("/v1/messages/count_tokens", AGENT_MESSAGES),
    ("/v1/responses", {"input": AGENT_ITEMS, "text": {"verbosity": "low"}}),
    ("/v2/chat", CHAT | {"tool_choice": "REQUIRED", "documents": ["a", {"data": {"b": 1}}]}),
    ("/cohere/v2/chat/render", {"messages": HELLO, "response_format": {"type": "json_object"}}),
    ("/generate", {"text": ["a", "b"], "sampling_params": [STEERING, {"regex": "a"}]} | SCORED),
    ("/generate", {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 3}, "stream": True}),
    ("/tokenize", CHAT | {"return_token_strs": True}),
    ("/detokenize", {"tokens": [97, 200]}),
    ("/v1/embeddings", {"input": ["a", [1, 2]], "encoding_format": "base64"}),
    ("/v1/embeddings", {"messages": HELLO, "truncate_prompt_tokens": 4}),
    ("/classify", {"input": "a"}),
    ("/v2/embed", {"texts": ["a"], "embedding_types": ["float", "ubinary"], "max_tokens": 9}),
    ("/rerank", {"query": "a", "texts": ["b c"], "max_tokens_per_doc": 1}),
    ("/score", {"text_1": "a", "text_2": ["b", "c"]}),
    ("/rerank", {"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}),
    (control.FromDisk, {"model_path": "a", "weight_version": 1}),
    (control.Occupation, {"tags": ["weights"]}),
    (control.WeightCheck, {"action": "compare", "baseline": {"a": "b"}}),
    (control.Pause, {"mode": "retract"}),
    (lora.LoadBody, {"lora_name": "a", "lora_path": "b"}),
]
SCHEMAS = {
    "/v1/completions": [completions.CompletionBody],
    "/v1/responses": [responses.ResponsesBody],
    "/v1/messages": [messages.MessagesBody],
    "/generate": [GenerateBody, Sampling],
    **dict.fromkeys(("/v1/chat/completions", "/tokenize"), (chat.ChatBody,)),
    **dict.fromkeys(("/v1/embeddings", "/classify"), (vectors.InputBody,)),
    **dict.fromkeys(("/v2/chat", "/cohere/v2/chat/render"), (CohereBody,)),
    "/v2/embed": (cohere.EmbedBody,),
    **dict.fromkeys(("/score", "/rerank"), (scores.ScoreBody, scores.RerankBody)),
}
KEYS = ["type", "name", "id", "role", "content", "text", "format", "namespace", "status", "source"]
VALUES = [
    *(None, True, False, 0, 1, 2, -1, -2, 21, 257, 5000, 2**31, 2**63, 2**64, 0.5, 1e300, 1e-300),
    *("", " ", "a", "é\0", "<tool_call>", "</s>", "{}", "f", "none", "required", "assistant"),
    *("text", "custom", "function", "image", "image_url", "json_object", "structural_tag"),
    *(
        [],
        [[]],
        [None],
        [""],
        ["a"],
        ["a", "b"],
        [["a"]],
        [0],
        [EOS],
        [-1],
        [[1], []],
        [True],
        [{}],
    ),
    *({}, {"": None}, {"type": []}, {"name": {}}, {"0": 1}, HELLO, TEXT, SCHEMA, CALL, USE, FORMAT),
]

SEEDS = [
    bytes([number]) + rest
    for number, (_, body) in enumerate(EXAMPLES)
    for rest in (json.dumps(body).encode(), b"", bytes([0, 3 * number, number]))
]
WORDS = [*(json.dumps(each).encode() for each in VALUES), b"NaN", rb'"\ud800"', b"[" * 70]
ROUNDS = 600


class Obedient(Parrot):
    """It repeats its prompt as far as a grammar lets it."""

    def sample(self, span, position):
        sample = super().sample(span, position)
        if span.mask is None or position < span.num_prompt_tokens:
            return sample
        mask = int.from_bytes(bytes(span.mask), "little")
        liked = (sample.token_id, EOS, *b'"}', *range(self.vocab_size - 1, -1, -1))
        return sample._replace(token_id=next(each for each in liked if mask >> each & 1))


def _plan(args):
    planned = Obedient(args, TokenizerFolder(Path(args.model)), StepLimits(2048, 64, 2048, 2048))
    planned.vocab_size += len(FAMILIES["hermes"].tokens)
    return planned


def _write_bert(folder, architecture):
    matrices = {
        "bert.embeddings.word_embeddings": (258, 32),
        "bert.embeddings.position_embeddings": (64, 32),
        "bert.embeddings.token_type_embeddings": (2, 32),
    }
    layer, norm = "bert.encoder.layer.0", (32,)
    linears = [f"attention.self.{each}" for each in ("query", "key", "value")]
    linears += ["attention.output.dense", "intermediate.dense", "output.dense"]
    biased = {f"{layer}.{each}": (32, 32) for each in linears}
    biased |= {f"{layer}.{each}.LayerNorm": norm for each in ("attention.output", "output")}
    biased |= {"bert.embeddings.LayerNorm": norm}
    if "Classification" in architecture:
        biased |= {"bert.pooler.dense": (32, 32), "classifier": (1, 32)}
    shapes = {f"{name}.weight": shape for name, shape in (matrices | biased).items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    random = np.random.default_rng(0)
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "bert", "architectures": [architecture], "id2label": {"0": "a"}}
    config |= {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 64}
    config |= {"vocab_size": 258, "num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)


@cache
def _application(architecture):
    with TemporaryDirectory() as name:
        folder = Path(name)
        if architecture:
            _write_bert(folder, architecture)
            return application(folder, threads=1, weight_cache_bytes=0)
        write_family(folder, FAMILIES["hermes"])
        return application(folder, _plan, override_generation_config={"max_new_tokens": 24})


def _nodes(node):
    """Each place in a body, as a container and a key."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _nodes(node[key])


def _edited(route, example, edits):
    body = json.loads(json.dumps(example))
    fields = [name for each in SCHEMAS.get(route, ()) for name in each.__struct_encode_fields__]
    for place, name, choice in zip(edits[:15:3], edits[1::3], edits[2::3], strict=False):
        value = json.loads(json.dumps(VALUES[choice % len(VALUES)]))
        nodes = list(_nodes(body))
        if place < 64 and fields:
            body[fields[name % len(fields)]] = value
        elif nodes:
            node, key = nodes[place % len(nodes)]
            if name % 8 == 0:
                del node[key]
            elif name % 8 < 3 and isinstance(node, dict):
                keys = fields if name % 8 == 1 and fields else KEYS
                node[keys[(place + name) % len(keys)]] = value
            else:
                node[key] = value
    return json.dumps(body).encode()


def run(data):
    route, example = EXAMPLES[int.from_bytes(data[:1], "little") % len(EXAMPLES)]
    body = data[1:] if data[1:2] == b"{" else _edited(route, example, data[1:])
    if not isinstance(route, str):
        with suppress(StokerError):
            parse_body(body, route)
        return
    scores = "BertForSequenceClassification" if route in ("/classify", "/rerank") else None
    app = _application(
        "BertModel" if route in ("/v1/embeddings", "/v2/embed", "/score") else scores
    )
    service = app.state.service
    if not service.responses.get("resp_0"):
        output = [{"id": "msg_0", "role": "assistant", "content": "Hi"}]
        service.responses.put("resp_0", Stored(b"[]", json.dumps({"output": output}).encode()))

    status, reply = asyncio.run(post(app, route, body))
    assert status == 200 or 400 <= status < 500, (body, reply)
    assert data[1:] or status == 200, reply  # the examples are valid
    streamed = [line[6:] for line in reply.split(b"\n") if line.startswith(b"data: {")]
    for each in map(json.loads, streamed or [reply]):
        error = isinstance(each, dict) and each.get("response", each).get("error")
        if "/v2/chat" in route:
            error = list(each) == ["message"] or each.get("delta", {}).get("error")
        assert bool(error) == (status != 200), (body, reply)
    assert len(service.admission) == 0
