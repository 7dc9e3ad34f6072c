"""Works out from a model's files and the flags whether it generates, embeds or classifies."""

from __future__ import annotations

import re
from typing import Literal

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import Config
from stoker.checkpoint.module_list import MODULES, Module, list_modules
from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.graph.ops import Graph

Kind = Literal["embed", "classify", "token_embed", "token_classify"]

COLBERT = "HF_ColBERT"  # an encoder with a projection of each token's row
OTHER_HEADS = re.compile(r"For(QuestionAnswering|MultipleChoice)$")
WITHOUT_HEAD = re.compile(r"(?<!Head)(?<!Heads)Model$")


def pooling_kind(
    args: EngineArgs, files: Checkpoint, config: Config, graph: Graph
) -> tuple[Kind, list[Module]] | None:
    """What the model does and the modules that it lists, or None if it generates."""
    if args.runner == "generate" and not graph.logits:
        raise StartError("This encoder cannot generate text: drop --runner or --task.")
    generates = args.runner == "generate" or (
        _kind(args, config, graph, pools=False) is None and _was_cached_to_generate(files, graph)
    )
    modules, kind = [], None
    if not generates:
        modules = list_modules(files)
        pools = any(name.endswith(("Pooling", "LogitScore")) for name, _ in modules)
        kind = _kind(args, config, graph, pools=pools)
    if kind is None:
        if args.pooler_config or args.convert in ("embed", "classify"):
            flag = "--pooler-config" if args.pooler_config else f"--convert {args.convert}"
            raise StartError(f"{flag} is not for generating: drop it, or give --runner pooling.")
        return None
    if args.speculation and args.speculation.method != "none":
        raise StartError("This model generates no tokens to draft: drop --speculative-config.")
    return kind, modules


def _kind(args: EngineArgs, config: Config, graph: Graph, *, pools: bool) -> Kind | None:
    names = config.values.get("architectures")
    architecture = str(names[0]) if names and isinstance(names, list) else ""
    if asked := args.pooler.task:
        if args.convert in ("embed", "classify") and not asked.endswith(args.convert):
            raise StartError(f"--convert {args.convert} is not the task {asked}: drop one.")
        return asked
    if architecture.endswith("ForTokenClassification") and args.convert != "embed":
        return "token_classify"
    if args.convert in ("embed", "classify"):
        return args.convert
    if architecture == COLBERT:
        return "token_embed"
    if pools:
        return "embed"
    if architecture.endswith("ForSequenceClassification"):
        return "classify"
    if OTHER_HEADS.search(architecture):
        raise StartError(
            f"The head of {architecture:.100} is not supported: choose an embedding model, or a "
            "classifier of sequences or of tokens."
        )
    embeds = args.runner == "pooling" or WITHOUT_HEAD.search(architecture)
    return "embed" if embeds or not graph.logits else None


def _was_cached_to_generate(files: Checkpoint, graph: Graph) -> bool:
    """Whether the hub cache holds it as a generating model, so that it starts without the hub.

    Only the hub could tell that it has no modules. But an embedder whose architecture is named as
    if it generated is saved under other names.
    """
    if not files.was_cached_without(MODULES):
        return False
    return any(name.startswith(graph.prefixes) for name in files.weights.tensors or ())
