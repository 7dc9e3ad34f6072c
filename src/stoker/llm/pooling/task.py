"""Works out from a model's files and the flags whether it generates, embeds or classifies."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from typing import Literal, cast

from stoker.checkpoint.config import Config
from stoker.checkpoint.files import ModelFiles
from stoker.checkpoint.sentence_modules import MODULES, SentenceModules, list_modules, read_modules
from stoker.contracts.runner import StepLimits
from stoker.errors import StartError
from stoker.graph.ops import Graph
from stoker.llm.pooling.activations import activation_named
from stoker.models.pooling import Method, is_encoder, needs_whole_spans, pooled
from stoker.settings.engine import EngineArgs

Kind = Literal["embed", "classify"]

FOR_EACH_TOKEN = re.compile(r"For(TokenClassification|QuestionAnswering|MultipleChoice)$")
WITHOUT_HEAD = re.compile(r"(?<!Head)(?<!Heads)Model$")
MAX_LABELS = 2**20


@dataclass(frozen=True)
class Task:
    kind: Kind
    method: Method
    graph: Graph
    modules: SentenceModules
    width: int  # of a result, before `dimensions` applies
    activation: str  # see `activations.py`
    use_activation: bool
    dimensions: int | None = None
    labels: tuple[str, ...] = ()
    # A reranker that is a language model: its score is the second token's logit less the first's.
    verdicts: tuple[str, ...] = ()
    token_types: int = 1

    @property
    def description(self) -> str:
        if self.kind == "embed":
            method = "cls" if self.method == "first" else self.method
            return f"embeddings of {self.dimensions or self.width} values, by {method} pooling"
        return "scores" if self.width == 1 else f"classification into {self.width} labels"

    def fitted(self, limits: StepLimits, args: EngineArgs) -> StepLimits:
        context = args.max_model_len or min(limits.max_context, self.modules.max_tokens)
        tokens = max(limits.max_tokens, context if needs_whole_spans(self.graph) else 0)
        if args.max_num_batched_tokens and tokens > args.max_num_batched_tokens:
            logging.getLogger("stoker").warning(
                "This model takes each input in one step, so --max-num-batched-tokens is "
                f"{tokens}, as its context is. For smaller steps, lower --max-model-len."
            )
        return replace(limits, max_tokens=tokens, max_context=context)


def find_task(args: EngineArgs, files: ModelFiles, config: Config, graph: Graph) -> Task | None:
    """`graph` is the family's own. None means that the model generates."""
    if args.runner == "generate" and is_encoder(config):
        raise StartError("This encoder cannot generate text: drop --runner or --task.")
    generates = args.runner == "generate" or (
        _kind(args, config, pools=False) is None and _was_cached_to_generate(files, graph)
    )
    modules, kind = [], None
    if not generates:
        modules = list_modules(files)
        kind = _kind(args, config, pools=any(name == "Pooling" for name, _ in modules))
    if kind is None:
        if args.pooler_config or args.convert in ("embed", "classify"):
            flag = "--pooler-config" if args.pooler_config else f"--convert {args.convert}"
            raise StartError(f"{flag} is not for generating: drop it, or give --runner pooling.")
        return None
    if args.speculation:
        raise StartError("This model generates no tokens to draft: drop --speculative-config.")

    found = read_modules(files, modules)
    asked = "first" if args.pooler.pooling_type == "cls" else args.pooler.pooling_type
    method = cast(Method, asked or found.method or ("first" if is_encoder(config) else "last"))
    task = (_embedder if kind == "embed" else _classifier)(config, graph, found, method)
    dimensions = args.pooler.dimensions or (found.dimensions if kind == "embed" else None)
    if dimensions and (kind != "embed" or dimensions > task.width):
        raise StartError(
            f"This model gives {task.description}, which cannot be cut to {dimensions} dimensions: "
            "change --pooler-config."
        )
    if args.pooler.use_activation is not None:
        task = replace(task, use_activation=args.pooler.use_activation)
    token_types = config.count("type_vocab_size", 2) if is_encoder(config) else 1
    return replace(task, dimensions=dimensions, token_types=token_types)


def _kind(args: EngineArgs, config: Config, *, pools: bool) -> Kind | None:
    if args.convert in ("embed", "classify"):
        return args.convert
    names = config.values.get("architectures")
    architecture = str(names[0]) if names and isinstance(names, list) else ""
    if architecture.endswith("ForSequenceClassification"):
        return "classify"
    if FOR_EACH_TOKEN.search(architecture):
        raise StartError(
            f"The head of {architecture:.100} is not supported, since stoker gives one result for "
            "each input: choose an embedding model or a sequence classifier."
        )
    embeds = args.runner == "pooling" or pools or WITHOUT_HEAD.search(architecture)
    return "embed" if embeds or is_encoder(config) else None


def _was_cached_to_generate(files: ModelFiles, graph: Graph) -> bool:
    """Such a model starts without the hub, although only that could tell that it has no modules.

    An embedder may name its architecture as if it generated, but is saved under other names.
    """
    if not files.was_cached_without(MODULES):
        return False
    return any(name.startswith(graph.prefixes) for name in files.weights.tensors or ())


def _embedder(config: Config, graph: Graph, modules: SentenceModules, method: Method) -> Task:
    graph = pooled(graph, config, method, None)
    width = graph.logits.width
    for layer in modules.dense:
        activation_named(layer.activation)
        if layer.matrix.shape[1] != width:
            raise StartError(
                f"A Dense module takes {layer.matrix.shape[1]} values, but gets {width}: check "
                "that modules.json belongs to this model."
            )
        width = len(layer.matrix)
    return Task("embed", method, graph, modules, width, "Normalize", modules.normalises)


def _classifier(config: Config, graph: Graph, modules: SentenceModules, method: Method) -> Task:
    modules, verdicts = replace(modules, dense=()), _verdicts(config, graph)
    if verdicts:
        graph, labels = replace(graph, ends_in_vectors=True), verdicts[1:]
        if method != "last":
            raise config.invalid("classifier_from_token", "absent, unless pooling is by last token")
    else:
        labels = _labels(config)
        graph = pooled(graph, config, method, len(labels))

    problem = config.text("problem_type", "")
    activation = "Softmax"
    if len(labels) == 1 or problem == "multi_label_classification":
        activation = "Sigmoid"
    named = (
        modules.activation
        or config.section("sentence_transformers").text("activation_fn", "")
        or config.text("sbert_ce_default_activation_function", "")
    )
    if named and len(labels) == 1:
        activation_named(activation := named)
    elif problem == "regression" and len(labels) > 1:
        activation = "Identity"
    return Task(
        "classify", method, graph, modules, len(labels), activation, True, None, labels, verdicts
    )


def _labels(config: Config) -> tuple[str, ...]:
    names = {str(key): str(name) for key, name in config.section("id2label").values.items()}
    count = config.count("num_labels", len(names) or 2, maximum=MAX_LABELS)
    return tuple(names.get(str(i), f"LABEL_{i}") for i in range(count))


def _verdicts(config: Config, graph: Graph) -> tuple[str, ...]:
    tokens = config.values.get("classifier_from_token")
    if tokens is None:
        return ()
    if graph.ends_in_vectors or not isinstance(tokens, list) or len(tokens) != 2:
        raise config.invalid("classifier_from_token", 'two tokens of a decoder, as ["no", "yes"]')
    return tuple(map(str, tokens))
