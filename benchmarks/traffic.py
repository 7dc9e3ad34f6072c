"""What the soak's clients send, and how they read the answers."""

import http.client
import json
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PATIENCE_SECONDS = 600
TOPICS = ["steam engines", "the tides", "Zürich", "東京", "prime numbers", "bread", "owls", "glass"]
RULES = "You answer briefly, in plain words, and say so when you do not know. "
ANSWER_FIELDS = {"content", "text", "name", "arguments", "finish_reason", "token", "logprob"}


@dataclass
class Reply:
    status: int
    retry_after: str | None
    body: bytes

    def answer(self):
        """What each choice said, however it was cut into chunks. An error event is part of it."""
        if self.body.startswith(b"data: "):
            *chunks, last = (line[6:] for line in self.body.splitlines() if line)
        else:
            chunks, last = [self.body], b"[DONE]"
        said = defaultdict(str, last=last.decode())
        for chunk in map(json.loads, chunks):
            said["error"] += str(chunk.get("error", ""))
            for choice in chunk.get("choices", []):
                for key, value in _leaves(choice):
                    if key in ANSWER_FIELDS and value not in (None, ""):
                        said[f"{choice['index']} {key}"] += str(value)
        return dict(said)


def _leaves(value, key=None):
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _leaves(each, name)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, key)
    else:
        yield key, value


def connect(address):
    return closing(http.client.HTTPConnection(urlsplit(address).netloc, timeout=PATIENCE_SECONDS))


def send(link, path, body=None):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    link.request(
        "GET" if body is None else "POST", path, data, {"Content-Type": "application/json"}
    )


def receive(link):
    reply = link.getresponse()
    return Reply(reply.status, reply.headers["Retry-After"], reply.read())


def exchange(address, path, body=None):
    with connect(address) as link:
        send(link, path, body)
        return receive(link)


def _schema(random):
    fields = {
        f"name_{random.randrange(10**6)}": {"type": "string", "maxLength": 16},
        "count": {"type": "integer", "minimum": 0, "maximum": random.randrange(1, 999)},
        "kind": {"enum": random.sample(TOPICS, 3)},
    }
    return {"type": "object", "properties": fields, "required": list(fields)}


def seeded_request(random):
    """Its kind, route and body. The system messages are prefixes of each other."""
    kind = random.choice(["chat", "chat", "tools", "schema", "completion"])
    question = f"Tell me {random.randrange(2, 99)} things about {random.choice(TOPICS)}."
    rules = RULES * random.choice([1, 1, 2, 4, 12])
    body = {
        "seed": random.randrange(2**31),
        "max_tokens": random.randrange(8, 64),
        "temperature": random.choice([0, 0.7, 1.2]),
        "top_p": random.choice([1, 0.9]),
        "presence_penalty": random.choice([0, 0, 0.5]),
        "stream": random.random() < 0.5,
    }
    if kind == "completion":
        return kind, COMPLETIONS, body | {"prompt": rules + question, "stop": [" and ", "\n\n"]}
    body["messages"] = [{"role": "system", "content": rules}, {"role": "user", "content": question}]
    if kind == "tools":
        tool = {"type": "function", "function": {"name": "note", "parameters": _schema(random)}}
        body |= {"tools": [tool], "tool_choice": random.choice(["required", "required", "auto"])}
    elif kind == "schema":
        schema = {"name": "note", "schema": _schema(random)}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    else:
        body |= {"logprobs": True, "n": random.choice([1, 1, 2]) if body["temperature"] else 1}
    return kind, CHAT, body


def bad_request(random):
    _, path, body = seeded_request(random)
    text = json.dumps(body).encode()
    dangling = {"structured_outputs": {"json": {"$ref": f"#/{random.random()}"}}}
    return random.choice(
        [
            (path, text[: random.randrange(1, len(text))]),
            (path, random.randbytes(4096)),
            (path, b"[" * 10000),
            (path, body | {"temperature": -1}),
            (path, body | {"max_tokens": "many"}),
            (path, body | {"n": 10**6}),
            (path, body | {"model": f"absent-{random.random()}"}),
            (COMPLETIONS, {"prompt": "word " * 20000}),
            (COMPLETIONS, {"prompt": [10**9]}),
            (COMPLETIONS, {"prompt": "a"} | dangling),
            (COMPLETIONS, {"prompt": "a", "structured_outputs": {"regex": "("}}),
            (f"/v1/{random.random()}", body),
        ]
    )
