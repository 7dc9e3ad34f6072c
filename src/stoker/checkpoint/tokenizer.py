"""What is asked of a checkpoint's tokenizer, whatever the layout of its files."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import tokenizers

Templates = str | dict[str, str] | None  # a model may have several, by name


class StoredTokenizer(NamedTuple):
    """A tokenizer as its publisher meant it. Whoever reads it may change it."""

    backend: tokenizers.Tokenizer
    special_tokens: dict[str, str]  # by role, such as "eos_token"
    model_type: str | None  # as transformers names it
    extra_special_tokens: tuple[str, ...] = ()  # those that its config lists with no role


class TokenizerSource(Protocol):
    """A tokenizer that needs no download. Either member may raise `StartError`."""

    def templates(self) -> Templates:
        """The chat templates, which are quick to read."""

    def read(self) -> StoredTokenizer: ...
