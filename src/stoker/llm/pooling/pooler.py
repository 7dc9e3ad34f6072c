"""From inputs and `PoolingParams` to checked work for the engine."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from stoker.errors import RequestError, StartError
from stoker.llm.indexing import at_index
from stoker.llm.jobs import Job
from stoker.llm.pooling.activations import Vector, activation_named
from stoker.llm.pooling.inputs import InputEncoder, Piece
from stoker.llm.pooling.task import Task
from stoker.llm.pooling.work import Work
from stoker.models.pooling import needs_whole_spans
from stoker.pooling_params import PoolingParams
from stoker.sampling_params import RequestOutputKind, SamplingParams, invalid
from stoker.text.tokenizer import Tokenizer

_NO_DRAWS = SamplingParams(
    temperature=0, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
)
_USES = {
    "embed": "/v1/embeddings, /score or /rerank (in Python, embed or score)",
    "classify": "/classify (in Python, classify)",
    "score": "/score, /rerank or /classify (in Python, score or classify)",
}


class Pooler:
    """Safe on any thread. Its methods raise `RequestError`, and start nothing."""

    def __init__(
        self, task: Task, context: int, tokenizer: Tokenizer, prepare: Callable[..., Job]
    ) -> None:
        self.task, self._prepare = task, prepare
        self._vocab_size, self._is_bidirectional = (
            task.graph.vocab_size,
            needs_whole_spans(task.graph),
        )
        self._inputs = InputEncoder(tokenizer, self._vocab_size, context, task.modules.lower_case)
        self._verdicts: list[int] = tokenizer.convert_tokens_to_ids(task.verdicts)
        if not all(token in range(self._vocab_size) for token in self._verdicts):
            raise StartError(
                f"classifier_from_token is {list(task.verdicts)!r:.100}, but each must be one "
                "token, spelled as in tokenizer.json."
            )

    def refuse_to_generate(self, *_: Any, **__: Any) -> NoReturn:
        raise self._refusal("generate text")

    def pool(
        self,
        kind: str | None,  # None is the model's own
        prompts: Sequence[object],
        params: Sequence[PoolingParams],
        *,
        name: str = "prompt",
        add_special_tokens: bool = True,
        priority: int = 0,
    ) -> Work:
        self._check_kind("pooling_task", kind)
        jobs, finishes = [], []
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            finish, keep = self._read(own)
            with at_index(index, len(prompts)):
                piece = self._inputs.piece(prompt, name, keep)
                framed = add_special_tokens and piece.is_text
                jobs.append(self._job([piece], name, keep, framed, priority))
            finishes.append(finish)
        return Work(jobs, finishes)

    def score(
        self,
        queries: Sequence[object],
        documents: Sequence[object],
        params: PoolingParams,
        *,
        names: tuple[str, str] = ("queries", "documents"),
        priority: int = 0,
        most_repeated: float = math.inf,  # tokens of a single query, over all the documents
    ) -> Work:
        """One query with every document, or each with its own. An embedder gives cosines."""
        if self.task.kind == "classify" and self.task.width != 1:
            raise self._refusal("score pairs")
        for name, given in zip(names, (queries, documents), strict=True):
            if not given:
                raise RequestError(f"{name} must not be empty.", name)
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"{names[0]} has {len(queries)} entries and {names[1]} has {len(documents)}: give "
                f"{names[0]} one, or as many.",
                names[0],
            )
        pairs = [(index % len(queries), index) for index in range(len(documents))]
        finish, keep = self._read(params)
        first_query = self._inputs.piece(queries[0], names[0], keep)
        if len(queries) == 1 and len(first_query.token_ids[:keep]) * len(documents) > most_repeated:
            raise RequestError(
                f"Repeated for each document, the query makes more than {most_repeated} tokens; "
                "split the request.",
                names[1],
            )
        if self.task.kind == "embed":
            unit = replace(params, use_activation=True)
            first, second = (
                self.pool("embed", texts, [unit] * len(texts), name=name, priority=priority)
                for name, texts in zip(names, (queries, documents), strict=True)
            )
            pairs = [(query, len(queries) + document) for query, document in pairs]
            return Work(first.jobs + second.jobs, first.finishes + second.finishes, pairs)

        asked = [first_query, *(self._inputs.piece(each, names[0], keep) for each in queries[1:])]
        jobs = []
        for query, index in pairs:
            with at_index(index, len(documents)):
                pieces = asked[query], self._inputs.piece(documents[index], names[1], keep)
                jobs.append(self._job(pieces, names[1], keep, True, priority))
        return Work(jobs, [finish] * len(jobs))

    def _check_kind(self, name: str, kind: str | None) -> None:
        if kind not in (None, "embed", "classify"):
            raise invalid(name, "'embed' or 'classify'", kind)
        if kind and kind != self.task.kind:
            raise self._refusal(kind)

    def _refusal(self, wish: str) -> RequestError:
        task = self.task
        uses = _USES["score" if task.kind == "classify" and task.width == 1 else task.kind]
        return RequestError(
            f"This model cannot {wish}: it gives {task.description}. Use {uses}.", "model"
        )

    def _read(self, params: PoolingParams) -> tuple[Callable[[Vector], Vector], int | None]:
        """What to do with an input's vector, and how many tokens to cut the input to."""
        task = self.task
        self._check_kind("task", params.task)
        if params.dimensions and task.kind != "embed":
            raise RequestError("dimensions is for embeddings only; leave it out.", "dimensions")
        if params.dimensions and params.dimensions > task.width:
            raise invalid("dimensions", f"at most this model's {task.width}", params.dimensions)
        activates = task.use_activation if params.use_activation is None else params.use_activation
        finish = partial(self._finish, params.dimensions or task.dimensions, activates)
        return finish, self._inputs.length_to_keep(params.truncate_prompt_tokens)

    def _finish(self, dimensions: int | None, activates: bool, vector: Vector) -> Vector:
        if self._verdicts:
            vector = np.diff(vector[self._verdicts])
        for matrix, bias, name in self.task.modules.dense:  # BLAS would start threads of its own
            vector = activation_named(name)(np.einsum("oi,i->o", matrix, vector) + bias)
        vector = vector[:dimensions]
        return activation_named(self.task.activation)(vector) if activates else vector.copy()

    def _job(
        self, pieces: Sequence[Piece], name: str, keep: int | None, framed: bool, priority: int
    ) -> Job:
        given = self._inputs.join(pieces, name, keep, framed=framed)
        prompt = {"prompt_token_ids": given.token_ids, "cache_salt": given.cache_salt}
        job = self._prepare(prompt, _NO_DRAWS, priority=priority, score_only=True)
        tokens = job.prompt_token_ids
        if self.task.token_types > 1 and any(given.token_types):  # see `bert.encoder`
            typed = zip(tokens, given.token_types, strict=True)
            tokens = [token + self._vocab_size * token_type for token, token_type in typed]
        [request] = job.requests
        request = replace(
            request, prompt_token_ids=tokens, pools=True, is_bidirectional=self._is_bidirectional
        )
        return replace(job, requests=[request])
