"""Writes the table of families in docs/models.md: `python -m tests.models.family_table`."""

import importlib
import re
from pathlib import Path

from stoker.checkpoint.gguf.architectures import ARCHITECTURES
from stoker.models import ALIASES, FAMILIES

PAGE = Path(__file__).parents[2] / "docs/models.md"
MARKER = "<!-- families -->\n"

# The published checkpoints that have run, and been compared with their own library.
REAL_WEIGHTS = {
    "bert": "all-MiniLM-L6-v2, paraphrase-multilingual-MiniLM-L12-v2, e5-small-v2, "
    "ms-marco-MiniLM-L6-v2",
    "gpt2": "GPT-2 124M",
    "idefics3": "SmolVLM-256M",
    "llama": "SmolLM2 135M, 360M and 1.7B",
}


def row(family):
    module = importlib.import_module(f"stoker.models.{family}")
    types = [family, *(alias for alias in ALIASES if ALIASES[alias] == family)]
    summary, notes = module.__doc__.splitlines()[0], []
    if hasattr(module, "classifier"):
        notes.append("[encoder](embeddings.md)")
    elif hasattr(module, "build_tower"):
        notes.append("[images](multimodal.md)")
    elif hasattr(module, "text_only"):
        notes.append("[text only](#multimodal-checkpoints)")
    if any(each.model_type in types for each in ARCHITECTURES.values()):
        notes.append("[GGUF](gguf.md#families)")
    names = ", ".join(f"`{name}`" for name in types)
    return [names, summary.rstrip("."), ", ".join(notes), REAL_WEIGHTS.get(family, "no")]


def with_current_table(page):
    rows = [["`model_type`", "Family", "Notes", "Run on real weights"], *map(row, sorted(FAMILIES))]
    lines = [f"| {' | '.join(cells)} |\n" for cells in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|\n")
    before, after = page.split(MARKER)
    return before + MARKER + "".join(lines) + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
