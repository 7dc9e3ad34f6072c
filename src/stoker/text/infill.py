"""Fill in the middle: the prompt for the text between two others, by a vocabulary's markers."""

from __future__ import annotations

from stoker.errors import RequestError
from stoker.records import Record
from stoker.text.tokenizer import Tokenizer

# The tokens before the prefix, the suffix and the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 (DeepSeek)
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
# A middle ends as a document does, which a chat model's config may not list.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


class Infill(Record):
    """How one model is asked for a middle."""

    markers: tuple[str, str, str]
    stop_token_ids: list[int]

    @staticmethod
    def of(tokenizer: Tokenizer) -> Infill:
        """Raises `RequestError` if the vocabulary has no markers."""
        ends = tokenizer.convert_tokens_to_ids(_ENDS)
        for markers in _MARKERS:
            if None not in tokenizer.convert_tokens_to_ids(markers):
                return Infill(markers, [each for each in ends if each is not None])
        raise RequestError(
            f"suffix needs a model with tokens to fill in the middle, such as {_MARKERS[0][0]}.",
            "suffix",
        )

    def prompt(self, prefix: str, suffix: str) -> str:
        before, between, after = self.markers
        return f"{before}{prefix}{between}{suffix}{after}"
