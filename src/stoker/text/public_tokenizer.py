"""What `get_tokenizer()` returns: the everyday part of a transformers tokenizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stoker.checkpoint.tokenizer import Templates
from stoker.text.templates.rendering import choose_template, render_chat
from stoker.text.tokenizer import Tokenizer, is_conversation_list

_ROLES = [f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]  # in this order
# Keywords of transformers' `apply_chat_template`, which must not pass as a template's variables.
_NOT_SUPPORTED = (
    *("return_dict", "return_tensors", "return_assistant_tokens_mask"),
    *("padding", "truncation", "tokenizer_kwargs"),
)


class _Encoded(dict[str, Any]):
    """What calling the tokenizer returns, like transformers' `BatchEncoding`."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class PublicTokenizer:
    """A tokenizer with the everyday methods of a transformers one. Safe on any thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.require("Calls of get_tokenizer")
        self._tokenizer = tokenizer
        self.special_tokens_map = dict(tokenizer.special_tokens_map)
        self.bos_token, self.bos_token_id = tokenizer.special_token("bos_token")
        self.eos_token, self.eos_token_id = tokenizer.special_token("eos_token")
        self.pad_token, self.pad_token_id = tokenizer.special_token("pad_token")
        self.unk_token, self.unk_token_id = tokenizer.special_token("unk_token")
        self.sep_token, self.sep_token_id = tokenizer.special_token("sep_token")
        self.cls_token, self.cls_token_id = tokenizer.special_token("cls_token")
        self.mask_token, self.mask_token_id = tokenizer.special_token("mask_token")

    @property
    def vocab_size(self) -> int:
        """Without the added tokens, which `len` counts."""
        return self._tokenizer.num_plain_tokens

    @property
    def all_special_tokens(self) -> list[str]:
        """Those that the config names, which may be fewer than decoding skips."""
        roles = self._tokenizer.special_tokens_map
        named = [roles[role] for role in (*_ROLES, *roles) if role in roles]
        return list(dict.fromkeys([*named, *self._tokenizer.extra_special_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        return list(self.convert_tokens_to_ids(self.all_special_tokens))

    @property
    def chat_template(self) -> Templates:
        return self._tokenizer.chat_template

    @chat_template.setter
    def chat_template(self, templates: Templates) -> None:
        self._tokenizer.chat_template = templates

    def __len__(self) -> int:
        return len(self._tokenizer)

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> _Encoded:
        if isinstance(text, str):
            return _Encoded(input_ids=self.encode(text, add_special_tokens))
        return _Encoded(input_ids=[self.encode(each, add_special_tokens) for each in text])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, add_special_tokens)))

    def decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[Sequence[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(each, skip_special_tokens) for each in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        return self._tokenizer.convert_tokens_to_ids(tokens)

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        return self._tokenizer.convert_ids_to_tokens(ids)

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(tokens))

    def get_added_vocab(self) -> dict[str, int]:
        return {token: token_id for token_id, token in self._tokenizer.added_tokens.items()}

    def get_vocab(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """The text or the token ids of a conversation, or a list of them for several.

        The messages are trusted, as in transformers. A request's need `PromptWriter`.
        """
        for name in _NOT_SUPPORTED:
            if variables.pop(name, None):
                raise TypeError(f"apply_chat_template() does not support {name}.")
        several = is_conversation_list(conversation)
        texts = [
            render_chat(
                choose_template(self.chat_template, chat_template, with_tools=tools is not None),
                messages,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                variables={**self._tokenizer.special_tokens_map, **variables},
            )
            for messages in (conversation if several else [conversation])
        ]
        results = self(texts, add_special_tokens=False)["input_ids"] if tokenize else texts
        return results if several else results[0]
