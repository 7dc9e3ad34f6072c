"""What an embedder or a classifier computes, from its files and the flags."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import GGUF, Config
from stoker.checkpoint.module_list import MODULES, Module
from stoker.checkpoint.sentence_inputs import MessageFormat
from stoker.checkpoint.sentence_modules import (
    Dense,
    Layer,
    Normalize,
    SentenceModules,
    read_modules,
)
from stoker.config.engine import EngineArgs
from stoker.contracts.batch import HIDDEN_STATES, LOGITS, POOLED
from stoker.contracts.runner import StepLimits
from stoker.errors import StartError
from stoker.graph.ops import Graph, Pool
from stoker.loader.pooling.head import activation_named, checked_width
from stoker.loader.pooling.kind import COLBERT, Kind
from stoker.models import text_config
from stoker.models.layers.common import linear
from stoker.models.pooling import Method, is_encoder, pooled, unplaced_token_id, usual_method

MAX_LABELS = 2**20
USUAL_COLBERT_WIDTH = 128
USUAL_CHUNKS = 32  # contexts in the longest input, unless max_embed_len says otherwise


@dataclass(frozen=True)
class Task:
    """What a model that does not generate gives for an input, and how its vectors become that."""

    kind: Literal["embed", "classify"]
    method: Method
    graph: Graph
    modules: SentenceModules
    width: int  # of a result, before `dimensions` applies
    activation: str  # see `activations.py`
    use_activation: bool
    layers: tuple[Layer, ...] = ()  # between the pooling and that activation
    dimensions: int | None = None
    cuts_last: bool = False  # to `dimensions`, after the activation, unless a request names either
    labels: tuple[str, ...] = ()
    # A reranker that is a language model: its score is the last token's logit, less the other's.
    label_tokens: tuple[str | int, ...] = ()
    token_types: int = 1
    pad_token_id: int | None = None  # a decoder classifies by its last token that is not this
    unplaced_token_id: int | None = None  # no input may hold it
    pair_format: MessageFormat | None = None  # of --chat-template, should that take pairs
    splits_inputs: bool = False  # one that is longer than the context is the mean of its chunks
    max_embed_len: int | None = None

    @property
    def is_per_token(self) -> bool:
        return self.method == "all"

    @property
    def name(self) -> str:
        """As `Kind` has it."""
        return "token_" * self.is_per_token + self.kind

    @property
    def needs_whole_spans(self) -> bool:
        """Whether a prompt must run in one step.

        Otherwise its vector is the last token's, so a prompt may come in chunks, or from a cache.
        """
        return self.is_per_token or self.graph.whole_spans or bool(self.graph.of_type(Pool))

    @property
    def takes_prompts(self) -> bool:
        """Whether inputs may have a prompt. One that the pooling must leave out is unsupported."""
        modules = self.modules
        return (
            modules.pools_prompt or self.method in ("last", "all") or bool(modules.inputs.messages)
        )

    @property
    def description(self) -> str:
        if self.is_per_token:
            values = "values" if self.kind == "embed" else "labels"
            return f"a row of {self.dimensions or self.width} {values} for each token"
        if self.kind == "embed":
            method = "cls" if self.method == "first" else self.method
            return f"embeddings of {self.dimensions or self.width} values, by {method} pooling"
        return "scores" if self.width == 1 else f"classification into {self.width} labels"

    def max_input_tokens(self, context: int) -> int:
        return (self.max_embed_len or USUAL_CHUNKS * context) if self.splits_inputs else context

    def fitted(self, limits: StepLimits, args: EngineArgs) -> StepLimits:
        """The step limits with this task's context, raised where an input must fit in one step."""
        context = args.max_model_len or min(limits.max_context, self.modules.inputs.max_tokens)
        tokens = max(limits.max_tokens, context if self.needs_whole_spans else 0)
        if args.max_num_batched_tokens and tokens > args.max_num_batched_tokens:
            logging.getLogger("stoker").warning(
                "This model takes each input in one step, so --max-num-batched-tokens is "
                f"{tokens}, as its context is. For smaller steps, lower --max-model-len."
            )
        outputs = max(limits.max_outputs, tokens if self.is_per_token else 0)
        return replace(limits, max_tokens=tokens, max_outputs=outputs, max_context=context)


def read_task(
    args: EngineArgs,
    files: Checkpoint,
    config: Config,
    graph: Graph,
    kind: Kind,
    modules: list[Module],
) -> Task:
    """The task of a model that does not generate. `graph` is the family's own."""
    found = read_modules(files, modules)
    if (found.scores or found.label_tokens) and args.convert != "embed" and not args.pooler.task:
        kind = "classify"
    build = _embedder if kind.endswith("embed") else _classifier
    is_colbert = is_encoder(config) and config.values.get("architectures") == [COLBERT]
    if is_colbert:
        graph = _with_projection(graph, files, args)
    task = build(config, graph, found, _method(args, config, found, kind))
    task = replace(task, use_activation=task.use_activation or is_colbert)
    if kind == "classify" and config.section(GGUF).has("rerank_template"):
        task = _yes_against_no(task, config.section(GGUF).text("rerank_template"))
    if found.inputs.default_prompt and not task.takes_prompts:
        raise StartError(
            "This model leaves its default prompt out of the pooling (include_prompt is false), "
            "which is not supported: choose another model."
        )
    token_types = config.count("type_vocab_size", 2) if is_encoder(config) else 1
    task = replace(task, token_types=token_types, unplaced_token_id=unplaced_token_id(config))
    return _with_flags(task, args)


def _with_projection(graph: Graph, files: Checkpoint, args: EngineArgs) -> Graph:
    """ColBERT's. Only the tensor has its width."""
    logging.getLogger("stoker").warning(
        "As in vLLM, ColBERT reads texts without its markers for queries and documents, and with "
        "no [MASK] padding, so the scores differ from those of its own library."
    )
    has_weights = args.load_format != "dummy" and not files.is_config_alone
    stored = (files.weights.tensors or {}).get("linear.weight") if has_weights else None
    width = stored.shape[0] if stored and stored.shape else USUAL_COLBERT_WIDTH
    x = linear(graph.outputs[HIDDEN_STATES], "linear", width)
    return replace(graph, outputs={HIDDEN_STATES: x})


def _method(args: EngineArgs, config: Config, modules: SentenceModules, kind: Kind) -> Method:
    asked = "first" if args.pooler.pooling_type == "cls" else args.pooler.pooling_type
    if kind.startswith("token_") or asked == "all":
        return "all"
    usual = config.section(GGUF).text("pooling", usual_method(config, classifies=kind != "embed"))
    return cast(Method, asked or modules.method or usual)


def _yes_against_no(task: Task, template: str) -> Task:
    """A GGUF reranker that was a language model. Its head is the rows of `yes` and of `no`."""
    difference = Dense(np.array([[1, -1]], np.float32), np.zeros(1, np.float32), "Identity")
    for number, place in enumerate(("{query}", "{document}"), -2):
        template = template.replace(place, f"{{{{ messages[{number}].content }}}}")
    pair_format = MessageFormat(has_parts=False, template=template + "{{ '' }}")  # keeps a last \n
    task = replace(task, layers=(difference,), width=1, labels=("yes",), activation="Sigmoid")
    return replace(task, pair_format=pair_format)


def _with_flags(task: Task, args: EngineArgs) -> Task:
    if dimensions := args.pooler.dimensions:
        if task.kind != "embed" or dimensions > task.width:
            raise StartError(
                f"This model gives {task.description}, which cannot be cut to {dimensions} "
                "dimensions: change --pooler-config."
            )
        task = replace(task, dimensions=dimensions, cuts_last=False)
    if args.pooler.use_activation is not None:
        task = replace(task, use_activation=args.pooler.use_activation, cuts_last=False)
    if args.pooler.enable_chunked_processing:
        if task.name != "embed":
            raise StartError(
                f"This model gives {task.description}, and enable_chunked_processing is for one "
                "embedding of each input: change --pooler-config."
            )
        task = replace(task, splits_inputs=True, max_embed_len=args.pooler.max_embed_len)
    elif args.pooler.max_embed_len:
        raise StartError(
            "In --pooler-config, max_embed_len needs enable_chunked_processing; to limit an "
            "input without it, use --max-model-len."
        )
    inputs, variables = task.modules.inputs, args.default_chat_template_kwargs
    if inputs.messages:
        messages = replace(
            inputs.messages,
            template=None if args.chat_template else inputs.messages.template,
            variables={**inputs.messages.variables, **variables},
        )
        return replace(
            task, modules=replace(task.modules, inputs=replace(inputs, messages=messages))
        )
    if args.chat_template and task.kind == "classify":
        return replace(task, pair_format=MessageFormat(variables=variables))
    return task


def _embedder(config: Config, graph: Graph, modules: SentenceModules, method: Method) -> Task:
    graph, (layers, num_before_pooling) = pooled(graph, config, method, None), modules.embedding
    width = checked_width(modules.embedding, method, graph.outputs[POOLED].width)
    normalises = layers[num_before_pooling:][-1:] == (Normalize(),)
    task = Task("embed", method, graph, modules, width, "Normalize", normalises)
    return replace(
        task,
        layers=layers[:-1] if normalises else layers,
        dimensions=modules.dimensions and min(modules.dimensions, width),
        cuts_last=True,
    )


def _classifier(config: Config, graph: Graph, modules: SentenceModules, method: Method) -> Task:
    label_tokens, pads = _label_tokens(config, graph, modules), []
    layers: tuple[Layer, ...] = ()
    if label_tokens:
        graph = replace(graph, outputs={POOLED: graph.outputs[LOGITS]})
        true = label_tokens[-1]
        labels: tuple[str, ...] = (true if isinstance(true, str) else "LABEL_0",)
        if method != "last":
            raise StartError("This model scores by its last token: drop pooling_type.")
    elif modules.scores:
        graph, layers = pooled(graph, config, method, None), modules.scores.layers
        width = checked_width(modules.scores, method, graph.outputs[POOLED].width)
        labels = tuple(f"LABEL_{index}" for index in range(width))
    else:
        labels = _labels(config)
        graph = pooled(graph, config, method, len(labels))
        if method == "last" and not is_encoder(config):
            pads = text_config(config).token_ids("pad_token_id")
    task = Task("classify", method, graph, modules, len(labels), "Softmax", True, layers)
    return replace(
        task,
        activation=_activation(config, modules, len(labels)),
        labels=labels,
        label_tokens=label_tokens,
        pad_token_id=next(iter(pads), None),
    )


def _activation(config: Config, modules: SentenceModules, num_labels: int) -> str:
    named = (
        modules.activation
        or config.section("sentence_transformers").text("activation_fn", "")
        or config.text("sbert_ce_default_activation_function", "")
    )
    # Over several labels, sentence-transformers saves Identity where nothing was chosen.
    if named and (num_labels == 1 or not named.endswith("Identity")):
        activation_named(named)
        return named
    problem = config.text("problem_type", "")
    if num_labels == 1 or problem == "multi_label_classification":
        return "Sigmoid"
    return "Identity" if problem == "regression" else "Softmax"


def _labels(config: Config) -> tuple[str, ...]:
    names = {str(key): str(name) for key, name in config.section("id2label").values.items()}
    count = config.count("num_labels", len(names) or 2, maximum=MAX_LABELS)
    return tuple(names.get(str(i), f"LABEL_{i}") for i in range(count))


def _label_tokens(config: Config, graph: Graph, modules: SentenceModules) -> tuple[str | int, ...]:
    """The tokens by whose logits a language model reranks, if it is one that does."""
    tokens = config.values.get("classifier_from_token")
    if tokens is None:
        if graph.logits is None and modules.label_tokens:
            raise StartError(f"{MODULES} lists LogitScore, which needs a language model.")
        if max(modules.label_tokens, default=0) >= graph.vocab_size:
            raise StartError(
                f"LogitScore names token {max(modules.label_tokens)}, past the vocabulary."
            )
        return modules.label_tokens
    if graph.logits is None or not isinstance(tokens, list) or len(tokens) != 2:
        raise config.invalid("classifier_from_token", 'two tokens of a decoder, as ["no", "yes"]')
    return tuple(map(str, tokens))
