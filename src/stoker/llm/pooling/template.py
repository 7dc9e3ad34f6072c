"""For a model that takes each text, or pair of texts, as messages within its chat template."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from stoker.checkpoint.sentence_inputs import MessageFormat
from stoker.errors import RequestError, StartError
from stoker.llm.pooling.chunks import num_shared
from stoker.llm.pooling.media import Content
from stoker.text.templates.control_tokens import ChatText, map_texts
from stoker.text.templates.jinja.dialect import compile_template
from stoker.text.templates.messages import Message
from stoker.text.templates.rendering import choose_template, render_chat
from stoker.text.tokenizer import Tokenizer

ROLES = {1: ("user",), 2: ("query", "document")}  # by the number of texts
_READS_PARTS = re.compile(r"""content\[0\]|message\.content\[|\.type|['"]type['"]""")
_SAMPLES = ("0", "1 2 3 4")  # two texts with no token in common at their end


class InputTemplate:
    """A chat template that renders the texts of one input."""

    def __init__(self, tokenizer: Tokenizer, form: MessageFormat) -> None:
        self._tokenizer, self._form, self._controls = tokenizer, form, tokenizer.controls
        try:
            source = choose_template(tokenizer.chat_template, form.template, with_tools=False)
            self.source, self._compiled = source, compile_template(source, self._controls)
        except Exception as error:  # Jinja's own, or Python's on the code that Jinja writes
            raise StartError(
                "Each input goes through a chat template, as modality_config in "
                "sentence_bert_config.json or a chat template that was given asks, and it cannot "
                f"be used: {str(error)[:300]}"
            ) from None
        self._has_parts = form.has_parts
        if form.has_parts is None:
            self._has_parts = self._compiled.reads_parts or bool(_READS_PARTS.search(source))
        trusted = {**tokenizer.special_tokens_map, **form.variables}
        self._trusted = map_texts(self._controls.mark, trusted)

    def render(self, texts: Sequence[str], prompt: str, variables: Mapping[str, Any]) -> ChatText:
        """The text of an input. `prompt` is the model's own, so it may hold control tokens."""
        messages = [{"role": "system", "content": self._controls.mark(prompt)}] if prompt else []
        messages += [
            {"role": x, "content": y} for x, y in zip(ROLES[len(texts)], texts, strict=True)
        ]
        marked = render_chat(
            self._render,
            messages,
            add_generation_prompt=self._form.add_generation_prompt,
            continue_final_message=False,
            tools=None,
            variables={**self._trusted, **variables},
            controls=self._controls,
        )
        return ChatText(marked, self._controls)

    def shows(self, count: int) -> bool:
        """Whether each of so many texts reaches the model."""
        usual, other = _SAMPLES
        trials = ([other if i == odd else usual for i in range(count)] for odd in range(count + 1))
        try:
            *changed, unchanged = (self.render(texts, "", {}) for texts in trials)
        except RequestError:
            return False
        return unchanged not in changed

    @cached_property
    def puts_document_first(self) -> bool:
        text = self.render(["QUERY_SAMPLE", "DOCUMENT_SAMPLE"], "", {})
        return text.find("DOCUMENT_SAMPLE") < text.find("QUERY_SAMPLE")

    def ending(self, count: int, prompt: str, variables: Mapping[str, Any]) -> list[int]:
        """The tokens after the last text, which a cut leaves in place."""
        if not self._form.keeps_ending:
            return []
        one, other = (
            self._tokenizer.encode(self.render([text] * count, prompt, variables), False)
            for text in _SAMPLES
        )
        length = num_shared([reversed(one), reversed(other)])
        return one[len(one) - length :] if length < min(len(one), len(other)) else []

    def _render(self, variables: Mapping[str, Any], messages: list[Message], **others: Any) -> str:
        if self._has_parts:
            messages = [x | {"content": _parts(x["content"])} for x in messages]
        return self._compiled.render(variables, messages=messages, **others)


def _parts(text: str) -> list[dict[str, str]]:
    return text.parts if isinstance(text, Content) else [{"type": "text", "text": text}]
