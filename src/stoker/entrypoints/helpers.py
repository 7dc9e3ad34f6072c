"""The helpers that vLLM's examples take from its `utils`."""

from __future__ import annotations

import json
import sys
import uuid
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from typing import Any

from stoker.cli.flag_table import json_or_text, with_key
from stoker.config.flags import keyword_of


class FlexibleArgumentParser(ArgumentParser):
    """argparse with vLLM's spelling: `_` for `-`, and `--flag.key value` for a key of its JSON."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        known = {keyword_of(name): name for name in self._option_string_actions if name[1] == "-"}
        words = iter(sys.argv[1:] if args is None else args)
        plain: list[str] = []
        objects: dict[str, Any] = {}
        for word in words:
            spelling, equals, value = word.partition("=")
            name, *keys = spelling.split(".")
            flag = known.get(keyword_of(name), "") if name.startswith("--") else name
            if word == "--":
                plain += [word, *words]
            elif flag not in self._option_string_actions:
                plain.append(word)
            elif not keys:
                plain.append(flag + equals + value)
            elif (text := value if equals else next(words, None)) is None:
                self.error(f"argument {word}: expected one argument")
            else:
                flag = self._option_string_actions[flag].option_strings[0]
                objects[flag] = with_key(objects.get(flag), keys, json_or_text(text))
        dotted = [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]
        return super().parse_known_args([*dotted, *plain], namespace)


def random_uuid() -> str:
    """A fresh id for a request."""
    return uuid.uuid4().hex


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    """Print a vector's first four values and its size."""
    shown = [*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
