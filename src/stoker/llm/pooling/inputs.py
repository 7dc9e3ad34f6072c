"""From a text, or a pair of them, to token ids and types that fit the context."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from stoker.errors import RequestError, StartError
from stoker.llm.pooling.media import (
    CONTENT,
    Content,
    Media,
    read_parts,
    shortened,
    text_within,
    together,
)
from stoker.llm.prompts import most_characters, unpack_prompt
from stoker.pooling_params import PoolingParams
from stoker.records import Record
from stoker.sampling_params import checked_text, checked_token_ids, invalid
from stoker.text.templates.control_tokens import NONE, ChatText
from stoker.text.tokenizer import Slot, Tokenizer

if TYPE_CHECKING:
    from stoker.checkpoint.sentence_inputs import MessageFormat
    from stoker.llm.multimodal import MediaPrompts
    from stoker.llm.pooling.template import InputTemplate
    from stoker.loader.pooling.task import Task

# Tokenising takes a hundred times the text's memory, so what cannot fit is not tried.
MOST_CHARACTERS_PER_TOKEN = 256
AMPLE_CHARACTERS_PER_TOKEN = 16


class TextOptions(Record):
    """What a request says of its texts, besides `PoolingParams`."""

    add_special_tokens: bool | None = None  # those of the tokenizer, or the model's template
    variables: Mapping[str, Any] = field(default_factory=dict)  # for that template
    is_rendered: bool = False  # the texts are conversations, which have been through it
    pad_to: int | None = None  # tokens, which are all attended to; -1 is the model's context
    cache_salt: str | None = None  # in place of a prompt's own
    mm_processor_kwargs: Mapping[str, Any] | None = None  # over which a prompt's own win


class Recipe(Record):
    """How one input is made."""

    wrapper: Literal["frame", "template"] | None
    prompt: str
    names_prompt: bool  # the request does, rather than the model
    keep: int | None  # tokens, at most
    cuts_left: bool
    options: TextOptions


class Segment(NamedTuple):
    """One text of an input, tokenised: its only one, a query or a document."""

    token_ids: list[int]
    text: str | None  # as much as was read. Its ids are still without special tokens.
    cache_salt: str | None
    media: Media | None = None  # with these, a text for a template has its placeholders marked


class Input(NamedTuple):
    """One sequence for the model, with its special tokens."""

    token_ids: list[int]
    token_types: list[int]
    cache_salt: str | None
    media: Media | None = None


class InputEncoder:
    """Tokenises, frames and truncates the inputs of a pooling model."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        task: Task,
        context: int,
        media: MediaPrompts | None,
        asked: MessageFormat | None = None,
    ) -> None:
        """A format that a call has `asked` for holds in place of the model's, and always."""
        self._tokenizer, self._task, self._context, self._media = tokenizer, task, context, media
        self._bound = "max_embed_len" if task.splits_inputs else "the context"
        self._format, self._is_asked = task.modules.inputs, asked is not None
        self._template: InputTemplate | None = None
        self._shown: list[int] = []  # the numbers of texts that the template takes
        if form := asked or self._format.messages or task.pair_format:
            from stoker.llm.pooling.template import InputTemplate

            self._template = InputTemplate(tokenizer, form)
            counts = (1, 2) if self._format.messages else (2,)
            self._shown = [count for count in counts if self._template.shows(count)]
        if self._format.messages and task.kind == "embed" and 1 not in self._shown:
            raise StartError(
                "modality_config in sentence_bert_config.json puts each input in the chat "
                "template, which fails on a user's message or drops it: see --chat-template."
            )

    def recipe(self, params: PoolingParams, options: TextOptions, num_texts: int) -> Recipe:
        keep = params.truncate_prompt_tokens
        if keep is not None and not (keep == -1 or 0 < keep <= self._context):
            expected = f"-1, or from 1 to {self._bound} ({self._context})"
            raise invalid("truncate_prompt_tokens", expected, keep)
        keep, wrapper = self._context if keep == -1 else keep, self._wrapper(options, num_texts)
        most = AMPLE_CHARACTERS_PER_TOKEN * (keep or self._context)
        if wrapper == "template" and options.variables and len(str(options.variables)) > most:
            message = f"chat_template_kwargs is in each input, and may have {most} characters."
            raise RequestError(message, "chat_template_kwargs")
        return Recipe(
            wrapper,
            "" if options.is_rendered else self.prompt(params.prompt_name),
            bool(params.prompt_name),
            keep,
            (params.truncation_side or self._format.truncation_side) == "left",
            options,
        )

    def fitted(self, recipe: Recipe, prompt: object) -> Recipe:
        """The recipe for one prompt. Whoever spells its media has written the template's part."""
        keys = ("multi_modal_data", "multi_modal_uuids")
        spells_media = isinstance(prompt, Mapping) and any(map(prompt.get, keys))
        if spells_media and recipe.wrapper == "template" and not recipe.names_prompt:
            return replace(recipe, wrapper="frame", prompt="")
        return recipe

    def reads(self, variable: str) -> bool:
        """Whether inputs go through a template that names this variable."""
        return bool(self._template and self._shown and variable in self._template.source)

    def prompt(self, name: str | None) -> str:
        """The text of one of the model's named prompts. The empty name has none."""
        prompts = self._format.prompts
        if name and name not in prompts:
            known = f"one of {', '.join(prompts):.500}" if prompts else "absent for this model"
            raise invalid("prompt_name", known, name)
        prompt = self._format.default_prompt if name is None else name and prompts[name]
        if prompt and not self._task.takes_prompts:
            raise RequestError(
                "This model leaves its prompt out of the pooling (include_prompt is false), which "
                'is not supported; set prompt_name to "".',
                "prompt_name",
            )
        return prompt

    def segment(
        self, prompt: object, name: str, recipe: Recipe, *, is_first: bool = True, limit: int = 0
    ) -> Segment:
        """`limit`, unless it is 0, keeps the first so many tokens, without any prompt."""
        for_template = recipe.wrapper == "template"
        controls = self._tokenizer.controls if for_template else NONE
        text: Any  # or None, for token ids
        if isinstance(prompt, Mapping) and prompt.keys() == {CONTENT}:
            text, data = self._content(prompt[CONTENT], name, controls.mark, limit)
            ids = salt = options = None
        else:
            if isinstance(prompt, Mapping) and recipe.options.cache_salt:  # its uuids go by that
                prompt = {**prompt, "cache_salt": recipe.options.cache_salt}
            text, ids, salt, data, options = unpack_prompt(prompt)
            if ids is None:
                text = self._first_tokens(checked_text(name, text), limit)
                text = controls.mark(text) if data and for_template else text
        salt = salt if recipe.options.cache_salt is None else recipe.options.cache_salt
        if ids is not None:
            if is_first and recipe.names_prompt and recipe.prompt:
                message = "Token ids are taken as they are; leave out prompt_name, or send text."
                raise RequestError(message, "prompt_name")
            ids = checked_token_ids(name, ids, self._task.graph.vocab_size)[: limit or None]
            text = None
        elif is_first and recipe.prompt and not for_template:
            text = recipe.prompt + text
        if data:
            given = ChatText(text, controls) if for_template and text else text
            ids, media = self._expand(given if ids is None else ids, data, options, name, recipe)
            return Segment(ids, text, salt, media)
        if ids is None:
            ids, text = self._tokenize(text, name, recipe)
        return Segment(ids, text, salt)

    def cost(self, segment: Segment, recipe: Recipe) -> int:
        """The tokens that a segment adds to each input. A template's text is tokenised anew."""
        anew = len(segment.text or "") if recipe.wrapper == "template" else 0
        return max(len(segment.token_ids[: recipe.keep]), anew // AMPLE_CHARACTERS_PER_TOKEN)

    def join(self, segments: Sequence[Segment], name: str, recipe: Recipe) -> Input:
        """The input that one segment makes, or a pair of them."""
        texts = [segment.text for segment in segments if segment.text is not None]
        media = together(segment.media for segment in segments)
        if texts and recipe.wrapper == "template":
            if len(texts) < len(segments):
                raise RequestError("This model takes a pair as two texts, or as token ids.", name)
            assert self._template is not None
            if media and len(segments) == 2 and self._template.puts_document_first:
                media = together(segment.media for segment in reversed(segments))
            text = self._template.render(texts, recipe.prompt, recipe.options.variables)
            if media:
                ids, _ = self._expand(text, media.items, None, name, recipe)
            else:
                ids = self._encode(text)
            ids = self._cut_whole(ids, len(texts), recipe)
            types = [0] * len(ids)
        elif texts and recipe.options.is_rendered and self._format.messages and not recipe.wrapper:
            ids = self._cut_whole(segments[0].token_ids, 1, recipe)
            types = [0] * len(ids)
        else:
            is_framed = recipe.wrapper == "frame" and (len(segments) == 2 or bool(texts))
            ids, types = self._in_frame(segments, recipe, is_framed)
        if len(ids) > self._context:
            raise self._too_long(f"{len(ids)} tokens", name)
        if not ids:
            raise RequestError(f"{name} is empty.", name)
        if media:
            media.check_whole(ids)
        return Input(ids, types, segments[0].cache_salt or segments[-1].cache_salt, media)

    def padded(self, given: Input, length: int) -> Input:
        """With pad tokens up to that length, on the tokenizer's side."""
        _, pad = self._tokenizer.special_token("pad_token")
        if pad is None or pad == self._task.unplaced_token_id:
            lack = "tokenizer has no pad token" if pad is None else "pad token has no position"
            raise RequestError(f"This model's {lack}; leave out padding.", "padding")
        ids, types, count = given.token_ids, given.token_types, length - len(given.token_ids)
        if self._format.pads_left:
            return given._replace(token_ids=[pad] * count + ids, token_types=[0] * count + types)
        return given._replace(token_ids=ids + [pad] * count, token_types=types + [0] * count)

    def samples(self, recipe: Recipe) -> list[list[int]]:
        """Two inputs that have nothing in common but what the recipe puts around a text."""
        return [self.join([self.segment(x, "", recipe)], "", recipe).token_ids for x in "a0"]

    def offsets(self, segment: Segment, name: str, recipe: Recipe) -> list[tuple[int, int]]:
        """For late chunking: where each token of the segment's input is in the text as given."""
        if recipe.keep is not None:
            message = "Late chunking reads the whole text; leave out truncate_prompt_tokens."
            raise RequestError(message, "truncate_prompt_tokens")
        if recipe.options.pad_to is not None:
            raise RequestError("Late chunking reads only the text; leave out padding.", "padding")
        if recipe.wrapper == "template" or recipe.options.is_rendered:
            raise RequestError("Late chunking takes no text that goes through a template.", name)
        if segment.text is None or segment.text == recipe.prompt or segment.media:
            raise RequestError("Late chunking needs text alone, which may not be empty.", name)
        found, skip = (
            self._tokenizer.offsets(segment.text, bool(recipe.wrapper)),
            len(recipe.prompt),
        )
        return [(max(start - skip, 0), max(end - skip, 0)) for start, end in found]

    def _wrapper(self, options: TextOptions, count: int) -> Literal["frame", "template"] | None:
        if self._is_asked:
            if count not in self._shown:
                message = "The chat template fails on a query and a document, or drops one."
                raise RequestError(message, "chat_template")
            return "template"
        if count in self._shown and not self._format.messages:  # the pair's only format
            return "template"
        adds = options.add_special_tokens
        if adds is None:
            adds = self._format.has_special_tokens and not options.is_rendered
        if not adds:
            return None
        if options.is_rendered or not self._format.messages:
            return "frame"
        if count not in self._shown:
            shape = "a query and a document" if count == 2 else "a single text"
            raise RequestError(f"This model's chat template has no place for {shape}.", "model")
        return "template"

    def _in_frame(
        self, segments: Sequence[Segment], recipe: Recipe, is_framed: bool
    ) -> tuple[list[int], list[int]]:
        """The ids and types of the segments between the special tokens, which no cut removes."""
        if is_framed:
            self._tokenizer.require("Inputs between special tokens")
        frame = self._frames[len(segments) - 1]
        frame = frame if is_framed else [slot for slot in frame if slot.text is not None]
        runs = [segment.token_ids for segment in segments]
        if recipe.keep is not None:
            room = _room(recipe.keep, len(frame) - len(segments))
            lengths = _cut([len(run) for run in runs], room)
            runs = [_kept(*each, recipe.cuts_left) for each in zip(runs, lengths, strict=True)]
        ids, types = [], []
        for text, token_id, token_type in frame:
            run = [token_id] if text is None else runs[text]
            ids += run
            types += [token_type if self._format.has_token_types else 0] * len(run)
        return ids, types

    def _content(
        self, content: object, name: str, mark: Callable[[str], str], limit: int
    ) -> tuple[str, Mapping[str, Any]]:
        """A text that comes in parts, and its `multi_modal_data`. `limit` spares the media."""
        parts, data = read_parts(content, name, media := self._media)
        text = self._first_tokens(text_within(parts), limit)
        if not (media and data):
            return text, data
        parts = shortened(parts, len(text))
        return Content(parts, lambda kind: mark(media.bracketed(kind))), data

    def _expand(
        self, prompt: str | list[int], data: object, options: object, name: str, recipe: Recipe
    ) -> tuple[list[int], Media]:
        """The ids with those of the media. Items that have been read are not read again."""
        if self._media is None:
            raise RequestError("This model takes only text; leave out the media.", name)
        if isinstance(prompt, str) and len(prompt) > self._most_characters:
            message = f"A text with media may hold at most {self._most_characters} characters."
            raise RequestError(message, name)
        if isinstance(options, Mapping | None):
            options = {**(recipe.options.mm_processor_kwargs or {}), **(options or {})}
        ids, tiles, items = self._media.expand_and_keep(prompt, data, options, self._encode)
        return ids, Media(items, tiles)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _cut_whole(self, ids: list[int], num_texts: int, recipe: Recipe) -> list[int]:
        """Truncate a rendered input, but keep the template's ending, where a causal model pools."""
        assert self._template is not None
        if recipe.keep is None or len(ids) <= recipe.keep:
            return ids
        if recipe.cuts_left:
            return ids[-recipe.keep :]
        ending = self._template.ending(num_texts, recipe.prompt, recipe.options.variables)
        return ids[: _room(recipe.keep, len(ending))] + ending

    def _first_tokens(self, text: str, count: int) -> str:
        """Of a long text it reads little. One that it cannot read far enough stays whole."""
        if not count:
            return text
        ample = AMPLE_CHARACTERS_PER_TOKEN * (count + 8)  # so that no kept word is cut
        for length in (min(ample, self._most_characters), self._most_characters):
            start = self._tokenizer.first_tokens(text[:length], count)
            if len(text) <= length or len(start) < length:
                return start
        return text

    def _tokenize(self, text: str, name: str, recipe: Recipe) -> tuple[list[int], str]:
        """The ids, and the text that was read: of a long one, enough for twice the context."""
        if len(text) > self._most_characters and recipe.keep is None:
            raise self._too_long(f"{len(text)} characters", name)
        for length in (AMPLE_CHARACTERS_PER_TOKEN * self._context, self._most_characters):
            part = text[-length:] if recipe.cuts_left else text[:length]
            ids = self._encode(part)
            if len(text) <= length or len(ids) > 2 * self._context:
                break
        if len(text) > length and recipe.keep is None:
            raise self._too_long(f"{len(text)} characters", name)
        return ids, part

    @property
    def _most_characters(self) -> int:
        return min(MOST_CHARACTERS_PER_TOKEN * self._context, most_characters(self._context))

    @cached_property
    def _frames(self) -> list[list[Slot]]:
        return [self._tokenizer.frame(count) for count in (1, 2)]

    def _too_long(self, size: str, name: str) -> RequestError:
        bound = self._bound if self._task.splits_inputs else "maximum context length"
        return RequestError(
            f"This model's {bound} is {self._context} tokens, and an input has {size}; shorten "
            "it, or set truncate_prompt_tokens to -1.",
            name,
        )


def _room(keep: int, num_special: int) -> int:
    if keep <= num_special:
        raise invalid("truncate_prompt_tokens", f"more than the {num_special} special tokens", keep)
    return keep - num_special


def _kept(ids: list[int], length: int, cuts_left: bool) -> list[int]:
    return ids[len(ids) - length :] if cuts_left else ids[:length]


def _cut(lengths: list[int], room: int) -> list[int]:
    """The lengths that fit. The longer of two loses tokens until they are level, then both."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [shorter, longer] if lengths[0] <= lengths[1] else [longer, shorter]
