"""A command line and a config file give settings, or sentences. Nothing is started or opened.

An input is a command's number, its words with a NUL after each, a form feed, and the file.
"""

import logging
import tempfile
from contextlib import suppress
from pathlib import Path

from stoker.cli.commands import COMMANDS, flag_table
from stoker.cli.parsing import parse
from stoker.errors import StartError

TABLES = [flag_table(name) for name in COMMANDS]
LINES = [
    'm --port=9 -tp 2 --max-model-len 25.6k --served-model-name a b --allowed-origins ["*"]',
    "m --hf-overrides.rope_scaling.factor 4 --no-enable-prefix-caching -O3 --device cuda:1",
    'm -sc {"method":"ngram","num_speculative_tokens":3} --lora-modules a=b',
    "m --limit-mm-per-prompt image=2,video=0 --kv-cache-memory-bytes 4G --task embed --ep-size 2",
]
FILE = b"""model: m
max_num_seqs: 1e2
served-model-name: &a [small, 1.10]
enable-prefix-caching: no
override-generation-config:
  temperature: 0.3
hf-overrides.a.b: {c: *a}
"""
SEEDS = [
    *(b"\0" + line.replace(" ", "\0").encode() for line in LINES),
    b"\0--seed\0-1\f" + FILE,
    b"\1m\0--temperature\0.5\0--system\0- a",
    b"\3m\0-i\0in\0-o\0out",
    b"\5--url\0http://127.0.0.1:1",
    b"\6--request-rate\0inf\0--goodput\0ttft:5\0--metric-percentiles\0.5,99\0--header\0a=b",
    b"\7clear\0--json",
]
WORDS = [
    *{flag.names[0].encode() for group in TABLES[0].groups for flag in group.flags()},
    *b"--trust-remote-code --block-size -cc --ignore-patterns --tokenizer-mode --nnodes".split(),
    *b'0 1 -1 0.5 1e999 nan inf 9G 1e3k true null ~ {} [] [[]] "" = . , -- - : {"a":1} *a'.split(),
    *(b"9" * 5000, b"[" * 3000, "²".encode(), b"\xff", b"!!binary", b"!!set", b"<<", b"2026-13-01"),
]
WORDS.sort()
ROUNDS = 1500

_folder = tempfile.TemporaryDirectory()


def run(data):
    table = TABLES[int.from_bytes(data[:1], "little") % len(TABLES)]
    line, has_file, text = data[1:].partition(b"\f")
    words = line.decode(errors="surrogateescape").split("\0")
    if any(word.replace("_", "-").startswith(("--conf", "--co=")) for word in words):
        return  # it could name any file of this machine
    if has_file:
        (path := Path(_folder.name, "config.yaml")).write_bytes(text)
        words += ["--config", str(path)]
    logging.disable(logging.WARNING)
    try:
        with suppress(StartError):
            for group, keywords in parse(table, words).items():
                with suppress(StartError):
                    group(**keywords)
    finally:
        logging.disable(logging.NOTSET)
