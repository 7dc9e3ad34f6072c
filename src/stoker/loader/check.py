"""Holds a model's config against its files. No weight is downloaded, or read but a tied head."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.checkpoint.config import Config
from stoker.checkpoint.files import GENERATION_CONFIG, ModelFiles, Weights
from stoker.config.engine import EngineArgs
from stoker.errors import Problems, StartError
from stoker.graph.ops import Graph
from stoker.graph.select import select_outputs
from stoker.llm.pooling.task import Task, find_task
from stoker.loader.stored_head import judge_head
from stoker.models import build_graph, check_direction, text_config
from stoker.models.overrides import idle_overrides, overridden
from stoker.weights.binding import Binding, bind

if TYPE_CHECKING:
    from stoker.llm.vision.check import CheckedVision

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class CheckedModel:
    args: EngineArgs
    config: Config  # with the overrides
    is_config_alone: bool  # so that it can be planned, but not served
    graph: Graph
    dtype: str
    binding: Binding
    weights: Weights | None  # None where they are not wanted, or were not found
    tokenizer: ModelFiles
    generation_config: dict[str, Any]
    eos_token_ids: frozenset[int]
    task: Task | None  # None if it generates
    files: ModelFiles
    vision: CheckedVision | None = None
    head_is_guess: bool = False

    @property
    def model_type(self) -> str:
        return self.config.text("model_type")

    @property
    def format(self) -> str:
        return self.binding.description or self.dtype

    def head_was_misjudged(self) -> bool:
        """If so, check the model again. Downloads the weights if only they can tell."""
        if not (self.head_is_guess and self.weights):
            return False
        judged = judge_head(self.graph, self.weights, self.args, may_download=True)
        return judged.graph is not self.graph


def check_model(
    args: EngineArgs,
    problems: Problems,
    *,
    config_suffices: bool = False,
    tokenizer: ModelFiles | None = None,  # one that is checked already
) -> CheckedModel | None:
    """Damaged files leave a model that can still be planned; a config that cannot work does not."""
    config = graph = weights = task = None
    with problems.gathering():
        files = ModelFiles(args.model, args.revision, args.download_dir)
        stored_config, generation_config = files.configs()
        config = Config(overridden(stored_config, args.hf_overrides))
    if config is None:
        return None
    with problems.gathering():
        dtype = _choose_dtype(args.dtype, text_config(config))
        own_graph = build_graph(config, dtype)
        task = find_task(args, files, config, own_graph)
        graph = select_outputs(task.graph if task else own_graph)
        check_direction(graph, config)
        for key in idle_overrides(stored_config, args.hf_overrides):
            log.warning(f"Overriding {key!r} has no effect: this model is the same without it.")

    config_alone = config_suffices and files.is_config_alone
    own_tokenizer = tokenizer is None and args.tokenizer in (None, args.model)
    needs = {"its weights": args.load_format != "dummy", "a tokenizer": own_tokenizer}
    lacking = [part for part, needed in needs.items() if needed and config_alone]
    if lacking:
        log.warning(
            f"{args.model} is a config alone: to be served it needs {' and '.join(lacking)}."
        )
    if args.load_format != "dummy" and not config_alone:
        with problems.gathering():
            weights = files.weights
            problems += weights.problems
    with problems.gathering():
        if tokenizer is None and not own_tokenizer:
            tokenizer = ModelFiles(str(args.tokenizer), None, args.download_dir)
            tokenizer.check_tokenizer()
        elif own_tokenizer and not config_alone:
            files.check_tokenizer()
    if graph is None:
        return None

    if not args.enable_lora and os.path.lexists(Path(args.model, "adapter_config.json")):
        log.warning(  # it may be merged already, and transformers would then apply it twice
            f"{args.model} also holds an adapter, which is not applied: unless it is merged into "
            f"the weights, add --lora-modules NAME={args.model}."
        )
    head_is_guess = False
    if weights:
        with problems.gathering():
            graph, head_is_guess = judge_head(graph, weights, args, may_download=False)

    vision = None
    wants_media = not args.language_model_only and not graph.ends_in_vectors
    if wants_media and config.has("vision_config"):
        from stoker.llm.vision.check import check_vision
        from stoker.models.multimodal import with_tower

        with problems.gathering():
            tensors = weights.tensors if weights else None
            vision = check_vision(args, files, config, tensors, config_alone=config_alone)
            graph = with_tower(graph, vision.tower) if vision else graph

    eos_token_ids = []
    for source in (text_config(config), Config(generation_config, GENERATION_CONFIG)):
        with problems.gathering():
            eos_token_ids += source.token_ids("eos_token_id")
    with problems.gathering():
        return CheckedModel(
            args,
            config,
            bool(lacking),
            graph,
            dtype,
            _bind(graph, config, weights, args.quantization, problems),
            weights,
            tokenizer or files,
            generation_config,
            frozenset(token for token in eos_token_ids if 0 <= token < graph.vocab_size),
            task,
            files,
            vision=vision,
            head_is_guess=head_is_guess,
        )
    return None


def _bind(
    graph: Graph, config: Config, weights: Weights | None, wanted: str | None, problems: Problems
) -> Binding:
    """Where the tensors or the flag are at fault, the plan goes by the config."""
    binding = bind(graph, config, weights.tensors if weights else None, wanted)
    if binding.problems:
        problems += binding.problems
        binding = bind(graph, config, None, wanted)
        if binding.problems and wanted:
            problems += [problem for problem in binding.problems if problem not in problems]
            binding = bind(graph, config, None, None)
        if binding.problems:
            raise StartError(*binding.problems)
    for notice in (*graph.notices, *binding.notices):
        log.warning(notice)
    return binding


def _choose_dtype(wanted: str, config: Config) -> str:
    if wanted != "auto":
        return wanted
    stored = config.text("dtype", config.text("torch_dtype", "bfloat16"))
    if stored == "float32":
        log.warning("This float32 checkpoint runs in bfloat16; --dtype float32 keeps every bit.")
    return "float16" if stored == "float16" else "bfloat16"
