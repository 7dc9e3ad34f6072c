"""A tokenizer in the files that transformers writes."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.checkpoint.reading import read_json, read_template, read_text, read_utf8
from stoker.checkpoint.stand_ins import PROMPT_FILES, own_template, stand_in
from stoker.checkpoint.tokenizer import StoredTokenizer, Templates
from stoker.errors import StartError

if TYPE_CHECKING:
    import tokenizers

    from stoker.checkpoint.ranked_tokenizers import Tekken

# The first that a folder has is read.
VOCABULARIES = ("tokenizer.json", "tekken.json", "tiktoken.model", "vocab.txt")
TOKENIZER, TEKKEN, TIKTOKEN, WORDPIECE = VOCABULARIES
ADDED_TOKENS = "added_tokens.json"  # which goes with the last

_TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>"}
_THINK = ("[THINK]", "[/THINK]")


class TokenizerFolder:
    """A `TokenizerSource` of tokenizer.json, or a file in its place, and its companions."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def templates(self) -> Templates:
        stored = self._stored_templates()
        return self._own_template() if stored is None else stored

    def prompt_file(self) -> str | None:
        """The name of a further file that `templates` would read, if it were there."""
        name = PROMPT_FILES.get(str(self._model_type))
        return name if name and self._stored_templates() is None else None

    def _stored_templates(self) -> Templates:
        folder = self.folder
        files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        if (default := folder / "chat_template.jinja").exists():
            files["default"] = default
        if files:
            named = {name: read_template(path) for name, path in files.items()}
            return named["default"] if list(named) == ["default"] else named
        stored = self._config.get("chat_template")
        if stored is None:
            stored = self._optional("chat_template.json").get("chat_template")
        return checked_templates(stored, folder)

    def read(self) -> StoredTokenizer:
        from stoker.checkpoint.tokenizer_config import apply_config

        config = self._config
        if "added_tokens_decoder" not in config:  # written before that key replaced the file
            config = config | self._optional("special_tokens_map.json")
        model_type = self._model_type
        if self._vocabulary == TEKKEN:
            backend, config = self._tekken.tokenizer(self.folder / TEKKEN), _TEKKEN_ROLES | config
        elif self._vocabulary == TIKTOKEN:
            from stoker.checkpoint.ranked_tokenizers import read_tiktoken

            backend = read_tiktoken(self.folder / TIKTOKEN, config)
        elif self._vocabulary == WORDPIECE:
            from stoker.checkpoint.wordpiece import read_wordpiece

            backend, config = read_wordpiece(self.folder / WORDPIECE, config, model_type)
            added = self._optional(ADDED_TOKENS).items()
            new = {str(number): x for x, number in added if backend.token_to_id(x) is None}
            config.setdefault("added_tokens_decoder", new)
        else:
            backend = self._read_json()
        try:
            return apply_config(backend, config, model_type)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            problem = f"The tokenizer config in {self.folder} is damaged: {error!r}."
            raise StartError(problem) from None

    def _read_json(self) -> tokenizers.Tokenizer:
        import tokenizers

        if not (path := self.folder / TOKENIZER).is_file():
            raise lack_of_tokenizer(self.folder)
        source = read_utf8(path)
        try:
            return tokenizers.Tokenizer.from_buffer(source)
        except Exception as error:  # the library has no narrower type
            read_text(path)  # raises if the encoding is the cause
            raise StartError(f"{path} is damaged ({error}); fetch it again.") from None

    def _own_template(self) -> str | None:
        if str(self._model_type) in PROMPT_FILES:
            return stand_in(self.folder, self._model_type)
        if self._vocabulary != TEKKEN or self._tekken.config.version not in ("v7", "v11", "v13"):
            return None
        start, end = _THINK if _THINK[0] in self._tekken.special.values() else ("", "")
        version = int(self._tekken.config.version[1:])
        return own_template("tekken", version=version, think_start=start, think_end=end)

    @cached_property
    def _model_type(self) -> Any:
        return self._optional("config.json").get("model_type")

    @cached_property
    def _vocabulary(self) -> str | None:
        return next((x for x in VOCABULARIES if os.path.lexists(self.folder / x)), None)

    @cached_property
    def _tekken(self) -> Tekken:
        from stoker.checkpoint.ranked_tokenizers import Tekken

        return Tekken.read(self.folder / TEKKEN)

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self._optional("tokenizer_config.json")

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name, missing_ok=True)


def lack_of_tokenizer(place: object) -> StartError:
    return StartError(
        f"There is no tokenizer.json in {place}, nor a {TEKKEN}, {TIKTOKEN} or {WORDPIECE}: name a "
        "model or folder that has one with --tokenizer."
    )


def checked_templates(stored: Any, source: Path) -> Templates:
    """The templates under the key `chat_template` of a JSON file."""
    if isinstance(stored, str | None):
        return stored
    with suppress(TypeError, KeyError):
        named = stored if isinstance(stored, dict) else {x["name"]: x["template"] for x in stored}
        if all(isinstance(each, str) for each in named.values()):
            return named
    raise StartError(
        f"The chat template in {source} is neither text nor a list of named templates."
    )
