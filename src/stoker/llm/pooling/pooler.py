"""From inputs and `PoolingParams` to checked requests for the engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from stoker.checkpoint.sentence_inputs import MessageFormat
from stoker.contracts.batch import TOKEN_TYPE_IDS
from stoker.errors import RequestError, StartError
from stoker.llm.input_processor import InputProcessor
from stoker.llm.pooling.batch import PoolingBatch, Readout
from stoker.llm.pooling.chunks import late_chunks, split
from stoker.llm.pooling.inputs import Input, InputEncoder, TextOptions
from stoker.llm.prompts import Prompt, at_index
from stoker.llm.request import GenerationRequest, PreparedRequest
from stoker.loader.pooling.head import Vector, activation_named, apply
from stoker.loader.pooling.task import Task
from stoker.pooling_params import TEXT_LIMITS, VARIABLES, PoolingParams
from stoker.sampling_params import RequestOutputKind, SamplingParams, checked_text, invalid
from stoker.text.chat.formats import ModelFormats
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.llm.multimodal import MediaPrompts

_NO_SAMPLING = SamplingParams(
    temperature=0, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
)
_PLAIN = TextOptions()
_MOST_PADDED_TOKENS = 2**23  # of one call, as a short text costs as much as the longest
# What models and hosted APIs call a query, and what it searches.
_RETRIEVAL_SIDES = (
    ("query", "search_query", "retrieval.query", "retrieval_query"),
    ("document", "passage", "corpus", "search_document", "retrieval.passage", "retrieval_document"),
)
_INPUT_TYPES = ("search_query", "search_document", "classification", "clustering")  # Cohere's
_USES = {
    "embed": "/v1/embeddings, /score or /rerank (in Python, embed or score)",
    "classify": "/classify (in Python, classify)",
    "score": "/score, /rerank or /classify (in Python, score or classify)",
    "token_embed": "/pooling, /score or /rerank (in Python, encode or score)",
    "token_classify": "/pooling (in Python, encode)",
}
_TASKS = ("embed", "classify", "token_embed", "token_classify")


class Pooler:
    """Prepares the inputs of a model that embeds, classifies or scores.

    Safe on any thread. Its methods raise `RequestError`, and start nothing.
    """

    def __init__(
        self,
        task: Task,
        context: int,
        tokenizer: Tokenizer,
        formats: ModelFormats,
        processor: InputProcessor,
        media: MediaPrompts | None,
    ) -> None:
        self.task, self._formats, self._processor, self._media = task, formats, processor, media
        self._vocab_size = task.graph.vocab_size
        self._is_bidirectional = task.needs_whole_spans
        if task.modules.inputs.lower_case:
            tokenizer.lower_case()
        self._context, self.max_input_tokens = context, task.max_input_tokens(context)
        self._encoder = partial(InputEncoder, tokenizer, task, self.max_input_tokens, media)
        self._inputs = self._encoder()
        self._label_ids: list[int] = [
            tokenizer.convert_tokens_to_ids(token) if isinstance(token, str) else token
            for token in task.label_tokens
        ]
        if not all(token in range(self._vocab_size) for token in self._label_ids):
            raise StartError(
                f"classifier_from_token is {list(task.label_tokens)!r:.100}, but each must be one "
                "token, spelled as in tokenizer.json."
            )

    def with_template(self, template: str | None, has_parts: bool | None) -> Pooler:
        """A copy that writes a query and a document with this chat template, or the model's."""
        if self.task.kind == "embed":
            message = "This model embeds each text alone, and takes no chat_template for a pair."
            raise RequestError(message, "chat_template")
        own = self.task.modules.inputs.messages or self.task.pair_format
        if template is not None:
            variables = own.variables if own else {}
            own = MessageFormat(None, checked_text("chat_template", template), variables=variables)
        elif own is None:  # it has no template, and so no content format
            return self
        pooler = copy(self)
        try:
            pooler._inputs = self._encoder(replace(own, has_parts=has_parts))
        except StartError as error:
            raise RequestError(str(error), "chat_template") from None
        return pooler

    def refuse_to_generate(self) -> NoReturn:
        raise self._refusal("generate text")

    def prompt_for(self, purpose: str, param: str) -> str | None:
        """The name of the model's prompt for what a hosted API calls, say, `search_document`.

        A model with no prompts embeds alike for every purpose, though `input_type` must be a
        known one. The empty name has no prompt.
        """
        prompts, spelled = self.task.modules.inputs.prompts, purpose.lower()
        kin = next((each for each in _RETRIEVAL_SIDES if spelled in each), ())
        if not any(prompts.values()):
            if param == "input_type" and not (kin or spelled in _INPUT_TYPES or purpose in prompts):
                known = ", ".join(_INPUT_TYPES)
                raise RequestError(f"Unsupported input_type {purpose!r:.100}; use {known}.", param)
            return None
        names = {name.lower(): name for name, prompt in prompts.items() if prompt}
        if found := next(filter(None, map(names.get, (spelled, *kin))), None):
            return found
        if kin or purpose in prompts:
            return ""
        raise invalid(param, f"query, document or one of {', '.join(prompts):.500}", purpose)

    def check_variable(self, name: str) -> None:
        """Refuses a request's field that is a variable of the template, if that has no such."""
        if not self._inputs.reads(name):
            raise RequestError(
                f"This model's inputs go through no template that has a place for {name}: leave "
                "it out, or start the server with a --chat-template that has.",
                name,
            )

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        prompt_name: str | None,
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool | None,  # by default, only if the model's files say so
        continue_final_message: bool,
    ) -> Prompt:
        """A conversation as the text of one input, with its media."""
        own = self.task.modules.inputs.messages
        if prompt_name and own is None:
            raise RequestError("This model's prompts go with input, not messages.", "prompt_name")
        if own and (prompt := self._inputs.prompt(prompt_name)):
            messages = [{"role": "system", "content": prompt}, *messages]
        opens_turn = add_generation_prompt
        if opens_turn is None:
            opens_turn = bool(own and own.add_generation_prompt and not continue_final_message)
        shown, data = self._media.take(messages) if self._media else (messages, {})
        text = self._formats.prompt(
            shown,
            chat_template=own.template if own else None,
            add_generation_prompt=opens_turn,
            continue_final_message=continue_final_message,
            tools=None,
            variables={**(own.variables if own else {}), **variables},
        )
        return {"prompt": text, "multi_modal_data": data}

    def pool(
        self,
        kind: str | None,  # None is the model's own
        prompts: Sequence[object],
        params: Sequence[PoolingParams],
        *,
        name: str = "prompt",
        options: TextOptions = _PLAIN,
        priority: int = 0,
        limit: int = 0,  # of each text's tokens
    ) -> PoolingBatch:
        self._check_kind("task", kind)
        inputs, readouts, padded = [], [], self._padding(options, len(prompts))
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            if own.extra_kwargs:
                raise RequestError("extra_kwargs is for scoring only.", "extra_kwargs")
            finish, late = self._finisher(own), None
            recipe = self._inputs.fitted(self._inputs.recipe(own, options, 1), prompt)
            with at_index(index, len(prompts)):
                segment = self._inputs.segment(prompt, name, recipe, limit=limit)
                whole = self._without_padding(
                    padded(self._inputs.join([segment], name, recipe)), name
                )
                if own.late_chunking_params:
                    offsets = self._inputs.offsets(segment, name, recipe)
                    late = late_chunks(offsets, own.late_chunking_params.chunk_size)
                parts = [whole]
                if len(whole.token_ids) > self._context:
                    if whole.media:
                        message = f"An input with media must fit the context ({self._context})."
                        raise RequestError(message, name)
                    cut = split(whole.token_ids, self._inputs.samples(recipe), self._context, name)
                    parts = [Input(x, whole.token_types[: len(x)], whole.cache_salt) for x in cut]
                inputs += [self._prepare(part, name, own, priority) for part in parts]
            readouts.append(Readout(whole.token_ids, finish, len(parts), late))
        return PoolingBatch(inputs, readouts)

    def score(
        self,
        queries: Sequence[object],
        documents: Sequence[object],
        params: PoolingParams,
        *,
        names: tuple[str, str] = ("queries", "documents"),
        options: TextOptions = _PLAIN,
        priority: int = 0,
        most_repeated: float = math.inf,  # tokens of a single query, over all the documents
    ) -> PoolingBatch:
        """One query with every document, or each with its own. An embedder compares vectors."""
        if self.task.kind == "classify" and (self.task.is_per_token or self.task.width != 1):
            raise self._refusal("score pairs")
        if params.late_chunking_params:
            raise RequestError("late_chunking_params is not for scoring.", "late_chunking_params")
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"{names[0]} has {len(queries)} entries and {names[1]} has {len(documents)}: give "
                f"{names[0]} one, or as many.",
                names[0],
            )
        if not documents:
            return PoolingBatch([], [])
        per_query, per_document = ((params.extra_kwargs or {}).get(x, 0) for x in TEXT_LIMITS)
        if variables := (params.extra_kwargs or {}).get(VARIABLES):
            options = replace(options, variables=variables)
        params = replace(params, extra_kwargs=None)
        pairs = [(index % len(queries), index) for index in range(len(documents))]
        finish, embeds = self._finisher(params), self.task.kind == "embed"
        recipe = self._inputs.recipe(params, options, 1 if embeds else 2)
        as_query = partial(self._inputs.segment, name=names[0], recipe=recipe, limit=per_query)
        first_query = as_query(queries[0])
        repeated = self._inputs.cost(first_query, recipe) * len(documents)
        if len(queries) == 1 and repeated > most_repeated:
            raise RequestError(
                f"Repeated for each document, the query makes more than {most_repeated} tokens; "
                "split the request.",
                names[1],
            )
        if embeds:
            similarity = self.task.modules.similarity
            if similarity == "cosine":
                params, similarity = replace(params, use_activation=True), "dot"
            similarity = "maxsim" if self.task.is_per_token else similarity
            pool = partial(self.pool, None, options=options, priority=priority)
            first = pool(queries, [params] * len(queries), name=names[0], limit=per_query)
            params = self._for_documents(params)
            second = pool(documents, [params] * len(documents), name=names[1], limit=per_document)
            pairs = [(query, len(queries) + document) for query, document in pairs]
            inputs, readouts = first.inputs + second.inputs, first.readouts + second.readouts
            return PoolingBatch(inputs, readouts, pairs, similarity)

        asked, inputs = [first_query, *map(as_query, queries[1:])], []
        padded = self._padding(options, len(pairs))
        for query, index in pairs:
            with at_index(index, len(documents)):
                document = self._inputs.segment(
                    documents[index], names[1], recipe, is_first=False, limit=per_document
                )
                pair = self._inputs.join([asked[query], document], names[1], recipe)
                pair = self._without_padding(padded(pair), names[1])
                inputs.append(self._prepare(pair, names[1], params, priority))
        return PoolingBatch(inputs, [Readout(each.prompt_token_ids, finish) for each in inputs])

    def as_probabilities(self, batch: PoolingBatch) -> PoolingBatch:
        """Has a cross-encoder give sigmoids, whatever its own activation. Similarities stay."""
        if self.task.kind == "embed":
            return batch
        sigmoid, logits = activation_named("Sigmoid"), partial(self._finish, None, False)
        readouts = [replace(each, finish=lambda x: sigmoid(logits(x))) for each in batch.readouts]
        return replace(batch, readouts=readouts)

    def _for_documents(self, params: PoolingParams) -> PoolingParams:
        """The documents' parameters, with the model's prompt for them in place of `query`."""
        if params.prompt_name != "query":
            return params
        return replace(params, prompt_name=self.prompt_for("document", "prompt_name"))

    def _check_kind(self, name: str, kind: str | None) -> None:
        if kind not in (None, *_TASKS):
            raise invalid(name, f"one of {', '.join(_TASKS)}", kind)
        if kind and kind != self.task.name:
            is_akin = kind.endswith(self.task.kind)
            raise self._refusal(kind, f", or start it with --pooler-config.task {kind}" * is_akin)

    def _refusal(self, action: str, other_way: str = "") -> RequestError:
        task = self.task
        uses = _USES["score" if task.name == "classify" and task.width == 1 else task.name]
        return RequestError(
            f"This model cannot {action}: it gives {task.description}. Use {uses}{other_way}.",
            "model",
        )

    def _finisher(self, params: PoolingParams) -> Callable[[Vector], Vector]:
        """What to do with an input's vector."""
        task = self.task
        self._check_kind("task", params.task)
        if params.late_chunking_params and task.name != "token_embed":
            raise RequestError(
                "Late chunking needs a row for each token: start the model with "
                "--pooler-config.task token_embed.",
                "late_chunking_params",
            )
        if params.dimensions and task.kind != "embed":
            raise RequestError("dimensions is for embeddings only; leave it out.", "dimensions")
        if params.dimensions and params.dimensions > task.width:
            raise invalid("dimensions", f"at most this model's {task.width}", params.dimensions)
        activates = task.use_activation if params.use_activation is None else params.use_activation
        if task.cuts_last and params.dimensions is None and params.use_activation is None:
            return lambda vector: self._finish(None, activates, vector)[: task.dimensions]
        return partial(self._finish, params.dimensions or task.dimensions, activates)

    def _finish(self, dimensions: int | None, activates: bool, vector: Vector) -> Vector:
        if self._label_ids:
            logits = vector[self._label_ids]
            vector = np.diff(logits) if len(logits) == 2 else logits
        for layer in self.task.layers:
            vector = apply(layer, vector)
        vector = vector[:dimensions]
        return activation_named(self.task.activation)(vector) if activates else vector.copy()

    def _padding(self, options: TextOptions, num_inputs: int) -> Callable[[Input], Input]:
        """What pads each input, if that is asked for."""
        if options.pad_to is None:
            return lambda given: given
        most = min(self._context, self.max_input_tokens)
        if (length := most if options.pad_to == -1 else options.pad_to) > most:
            raise invalid("max_length", f"at most the context ({most})", length)
        if length * num_inputs > _MOST_PADDED_TOKENS:
            message = f"Padded, the inputs make more than {_MOST_PADDED_TOKENS} tokens; send fewer."
            raise RequestError(message, "padding")
        return partial(self._inputs.padded, length=length)

    def _without_padding(self, given: Input, name: str) -> Input:
        """Drop trailing pad tokens, which change nothing before them under causal attention."""
        tokens, end = given.token_ids, len(given.token_ids)
        while end > 1 and tokens[end - 1] == self.task.pad_token_id:
            end -= 1
        if end < len(tokens) and self._is_bidirectional:
            raise RequestError(
                "An input ends in the config's pad_token_id, which is not supported where "
                "is_causal is false.",
                name,
            )
        return given._replace(token_ids=tokens[:end])

    def _prepare(
        self, given: Input, name: str, params: PoolingParams, priority: int
    ) -> PreparedRequest:
        ids = given.token_ids
        if self.task.unplaced_token_id in ids:
            raise RequestError(
                f"An input holds the pad token (id {self.task.unplaced_token_id}), to which this "
                "model gives no position. That is not supported; take it out.",
                name,
            )
        prompt: Prompt = ids
        if given.media:
            prompt = {"prompt_token_ids": ids, "multi_modal_data": given.media.items}
        asked = GenerationRequest(
            prompt, _NO_SAMPLING, priority=priority, cache_salt=given.cache_salt, score_only=True
        )
        prepared = self._processor.prepare(asked)
        types = [each % self.task.token_types for each in given.token_types]
        inputs = {TOKEN_TYPE_IDS: [(0, types)]} if self._is_bidirectional and any(types) else {}
        [request] = prepared.requests
        request = replace(
            request,
            inputs=inputs,
            reads_cache=not params.skip_reading_prefix_cache,
            pools=True,
            pools_all=self.task.is_per_token,
            is_bidirectional=self._is_bidirectional,
        )
        return replace(prepared, requests=[request])
