"""Breaks each limit on a request, against servers whose memory is capped, on Linux.

    python benchmarks/limits.py

Each request must get a 4xx in good time, while /health goes on answering.
"""

import base64
import io
import json
import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from PIL import Image
from serving import Memory, serving
from traffic import CHAT, COMPLETIONS, connect, exchange, receive

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPARE_MEBIBYTES, MOST_SECONDS = 1024, 10
HELLO = {"role": "user", "content": "Hi"}


def completion(**fields):
    return COMPLETIONS, {"prompt": "a", "max_tokens": 1} | fields


def chat(**fields):
    return CHAT, {"messages": [HELLO], "max_tokens": 1} | fields


def text_cases():
    yield "a body of 1 GiB", COMPLETIONS, 2**30
    yield "nested a million deep", COMPLETIONS, b'{"prompt":' + b"[" * 10**6
    yield "8 million lists", *completion(prompt=[[]] * 8 * 10**6)
    yield "a prompt of 30 MB", *completion(prompt="word " * 6 * 10**6)
    yield "a word of 30 MB", *completion(prompt="a" * 30 * 10**6)
    yield "30 MB of spaces", *completion(prompt=" " * 30 * 10**6)
    yield "a million emoji", *completion(prompt="\N{FIRE}" * 10**6)
    yield "10 million token ids", *completion(prompt=[7] * 10**7)
    yield "4 million token ids", *completion(prompt=[777] * 4 * 10**6)
    yield "a million biases", *completion(logit_bias=dict.fromkeys(range(10**6), 1))
    yield "a message of 30 MB", *chat(messages=[HELLO | {"content": "word " * 6 * 10**6}])
    yield "100,000 messages", *chat(messages=[HELLO] * 10**5)
    yield "100,000 prompts", *completion(prompt=["a"] * 10**5)
    yield "n of a billion", *completion(n=10**9)
    yield "n times prompt logprobs", *completion(prompt=[7] * 8000, n=4096, prompt_logprobs=20)
    yield "500,000 stops", *completion(stop=["a"] * 500_000)
    yield "a stop of 30 MB", *completion(stop="a" * 30 * 10**6)
    yield "500,000 bad words", *completion(bad_words=["a"] * 500_000)
    yield "a bad word of 30 MB", *completion(bad_words=["word " * 6 * 10**6])
    tools = [{"type": "function", "function": {"name": f"f{each}"}} for each in range(10**5)]
    yield "100,000 tools", *chat(tools=tools)
    yield "a schema of 5 MB", *completion(guided_json={"enum": [*range(700_000)]})
    yield "a template that loops", *chat(chat_template=_nested_loops(3))
    yield "a template of 10 GB", *chat(chat_template="{{ 'a' * 10**10 }}")
    yield "30 MB to tokenise", "/tokenize", {"prompt": "word " * 6 * 10**6}


def _nested_loops(depth):
    return "{% for i in range(99999) %}" * depth + "{% endfor %}" * depth


def image_cases():
    yield "10,000 images", *_showing(Image.new("1", (8, 8)), 10**4)
    yield "900 million pixels", *_showing(Image.new("1", (30_000, 30_000)), 1)
    yield "100 images beyond the context", *_showing(Image.new("1", (4000, 4000)), 100)


def _showing(image, count):
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}] * count
    return chat(messages=[HELLO | {"content": parts}])


def ask(address, path, body):
    """A number stands for a body that is only announced."""
    if isinstance(body, bytes):
        return exchange(address, path, body)
    with connect(address) as link:
        link.request("POST", path, b"", {"Content-Length": str(body)})
        return receive(link)


def try_limits(model, context, cases):
    """Yields whether each was refused in time."""
    flags = "--trust-request-chat-template", f"--max-model-len={context}"
    with serving("-m", "stoker", "serve", model, *flags) as (pid, address):
        exchange(address, *completion(guided_regex="a"))  # indexes the vocabulary
        memory = Memory(pid)
        cap = int(memory.mebibytes("VmData") + SPARE_MEBIBYTES) << 20
        resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
        for name, path, body in cases:
            data = json.dumps(body, separators=",:").encode() if isinstance(body, dict) else body
            memory.restart()
            with ThreadPoolExecutor(1) as pool:
                began, waits = time.monotonic(), [0.0]
                asked = pool.submit(ask, address, path, data)
                while not asked.done():
                    since = time.monotonic()
                    assert exchange(address, "/health").status == 200
                    waits.append(time.monotonic() - since)
                    time.sleep(0.01)
            reply, seconds = asked.result(), time.monotonic() - began
            message = json.loads(reply.body).get("error", {}).get("message", "")
            figures = f"{seconds:6.2f} s {memory.growth():5.0f} MiB  /health {max(waits):.2f} s"
            print(f"{name:<30}{reply.status} {figures}  {message:.70}", flush=True)
            yield 400 <= reply.status < 500 and seconds < MOST_SECONDS
        yield exchange(address, *completion()).status == 200


def main():
    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"  # a long context lets more in
    held = [*try_limits(TEXT_MODEL, 131_072, text_cases())]
    held += try_limits(IMAGE_MODEL, 8192, image_cases())
    print(f"{held.count(False)} faults")
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
