"""Renders templates in a process that cannot take the machine along if a guard is broken."""

import json
import resource
import subprocess
import sys
from pathlib import Path

from stoker.errors import RequestError
from stoker.text.templates.jinja import budget
from stoker.text.templates.rendering import render_chat

CHAT = [{"role": "user", "content": "Hi"}]
MORE_BYTES, MOST_SECONDS = 2**29, 30


def render(template, messages=CHAT, **variables):
    options = {"add_generation_prompt": False, "continue_final_message": False, "tools": None}
    return render_chat(template, messages, variables=variables, **options)


def complaints(templates, seconds):
    """By template, why it was refused, if each has that many seconds."""
    child = subprocess.run(
        [sys.executable, "-m", __name__, str(seconds)],
        input=json.dumps(templates),
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parents[2],
    )
    lines = [*child.stdout.splitlines(), *["it ended the process"] * len(templates)]
    return dict(zip(templates, lines, strict=False))


def main():
    budget.SECONDS, budget.SECONDS_PER_INPUT = float(sys.argv[1]), 0
    most_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (most_bytes + MORE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS,) * 2)
    for template in json.load(sys.stdin):
        try:
            render(template)
            print("it was rendered", flush=True)
        except RequestError as error:
            print(ascii(error), flush=True)


if __name__ == "__main__":
    main()
