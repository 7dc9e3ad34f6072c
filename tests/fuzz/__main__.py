"""Fuzzes one parser with atheris: `python -m tests.fuzz TARGET -max_total_time=60`.

A target is a module in `targets/` with `SEEDS`, some valid inputs; `WORDS`, fragments that mean
something to the parser; `ROUNDS`, how many inputs the seeded test tries; and `run(data)`, which
raises only if it has found a fault. Other arguments go to libFuzzer. It keeps its corpus and any
failing input in `.fuzz_cache/TARGET`, and runs just that input if it is given the path.
"""

import importlib
import sys
from pathlib import Path

import atheris

from tests.fuzz.mutations import TARGETS

USUAL_FLAGS = ["-timeout=10", "-rss_limit_mb=2000", "-len_control=0"]


def main():
    name, *arguments = sys.argv[1:] or [None]
    if name not in TARGETS:
        sys.exit(f"Name a target: {', '.join(TARGETS)}.")
    with atheris.instrument_imports(include=["stoker"]):
        target = importlib.import_module(f"tests.fuzz.targets.{name}")
        for seed in target.SEEDS:  # reaches the modules that are imported lazily
            target.run(seed)

    folder = Path(".fuzz_cache", name)
    corpus, words = folder / "corpus", folder / "words"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / str(number)).write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS if word)
    words.write_text("".join(f'"{word}"\n' for word in escaped) or "# none\n")
    if all(each.startswith("-") for each in arguments):
        arguments.append(str(corpus))
    flags = [f"-dict={words}", f"-artifact_prefix={folder}/", *USUAL_FLAGS]
    atheris.Setup([name, *flags, *arguments], target.run)
    atheris.Fuzz()


main()
