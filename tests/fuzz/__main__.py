"""Fuzzes one parser with atheris: `python -m tests.fuzz TARGET -max_total_time=60`.

A target is a module in `targets/` with `SEEDS`, some valid inputs; `WORDS`, fragments that mean
something to the parser; `ROUNDS`, how many inputs the seeded test tries; and `run(data)`, which
raises only if it has found a fault. Other arguments go to libFuzzer, which saves a failing input.
"""

import importlib
import sys
import tempfile
from pathlib import Path

import atheris

from tests.fuzz.mutations import TARGETS


def main():
    name, *flags = sys.argv[1:] or [None]
    if name not in TARGETS:
        sys.exit(f"Name a target: {', '.join(TARGETS)}.")
    with atheris.instrument_imports(include=["stoker"]):
        target = importlib.import_module(f"tests.fuzz.targets.{name}")
        for seed in target.SEEDS:  # reaches the modules that are imported lazily
            target.run(seed)

    with tempfile.TemporaryDirectory() as folder:
        corpus, words = Path(folder, "corpus"), Path(folder, "words")
        corpus.mkdir()
        for number, seed in enumerate(target.SEEDS):
            (corpus / str(number)).write_bytes(seed)
        escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
        words.write_text("".join(f'"{word}"\n' for word in escaped))
        atheris.Setup([name, f"-dict={words}", "-timeout=10", *flags, str(corpus)], target.run)
        atheris.Fuzz()


main()
