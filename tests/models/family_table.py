"""Writes the table of families in docs/models.md: `python -m tests.models.family_table`."""

import importlib
import re
from pathlib import Path

from stoker.models import ALIASES, FAMILIES

PAGE = Path(__file__).parents[2] / "docs/models.md"
MARKER = "<!-- families -->\n"

# The published checkpoints that have run, and been compared with their own library.
REAL_WEIGHTS = {
    "bert": "all-MiniLM-L6-v2, paraphrase-multilingual-MiniLM-L12-v2, e5-small-v2, "
    "ms-marco-MiniLM-L6-v2, bert-base-NER",
    "distilbert": "distilbert-base-uncased-finetuned-sst-2-english",
    "gpt2": "GPT-2 124M",
    "granitemoehybrid": "granite-4.0-350m, which has no Mamba layer",
    "idefics3": "SmolVLM-256M",
    "llama": "SmolLM2 135M, 360M and 1.7B",
    "modernbert": "ModernBERT-base",
    "mpnet": "all-mpnet-base-v2",
    "olmo2": "OLMo-2-0425-1B-Instruct",
}
KINDS = {  # by what a family's module has
    "classifier": "[encoder](embeddings.md)",
    "build_tower": "[images](multimodal.md)",
    "text_only": "[text only](#multimodal-checkpoints)",
}


def row(family):
    module = importlib.import_module(f"stoker.models.{family}")
    types = [family, *(alias for alias in ALIASES if ALIASES[alias] == family)]
    summary = module.__doc__.splitlines()[0].rstrip(".")
    kind = next((KINDS[name] for name in KINDS if hasattr(module, name)), "")
    return [", ".join(f"`{x}`" for x in types), summary, kind, REAL_WEIGHTS.get(family, "no")]


def with_current_table(page):
    rows = [["`model_type`", "Family", "Notes", "Run on real weights"], *map(row, sorted(FAMILIES))]
    lines = [f"| {' | '.join(cells)} |\n" for cells in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|\n")
    before, after = page.split(MARKER)
    return before + MARKER + "".join(lines) + re.sub(r"\A(\|.*\n)*", "", after)


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
