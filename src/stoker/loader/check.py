"""The first step of a start: holds the config of each model against its files.

No weight is downloaded, and none is read but a tied head. Every check runs unless an earlier one
has left it nothing to look at, so that all problems are reported at once.
"""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.checkpoint.base import Checkpoint, StoredWeights
from stoker.checkpoint.config import GGUF, MMPROJ_ARCHITECTURES, Config
from stoker.checkpoint.copies import is_copy
from stoker.checkpoint.hf import GENERATION_CONFIG
from stoker.checkpoint.layouts import open_checkpoint, open_tokenizer
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.config import types
from stoker.config.engine import EngineArgs
from stoker.errors import Problems, StartError
from stoker.graph.ops import Graph
from stoker.graph.roles import tied_table
from stoker.graph.select import select_outputs
from stoker.loader.model import CheckedModel, ModelSource, Role
from stoker.loader.pooling.kind import pooling_kind
from stoker.models import build_graph, check_direction, text_config
from stoker.models.overrides import idle_overrides, overridden
from stoker.records import Record
from stoker.weights.binding import Binding, bind
from stoker.weights.ties import stored_tie, tied_to_head, untied

if TYPE_CHECKING:
    from stoker.loader.pooling.task import Task
    from stoker.loader.routing import RoutingLayout
    from stoker.multimodal.vision import Vision

log = logging.getLogger("stoker")


class CheckedStart(Record):
    """The models that the settings name, and what the decoder's files say about its requests."""

    decoder: CheckedModel
    encoder: CheckedModel | None
    draft: CheckedModel | None
    tokenizer: Checkpoint | None  # None under --skip-tokenizer-init
    generation_config: dict[str, Any]
    eos_token_ids: frozenset[int]  # from config.json and generation_config.json
    task: Task | None  # None if it generates
    vision: Vision | None  # None unless there is an encoder
    is_config_alone: bool  # so that it can be planned, but not served
    routing: RoutingLayout | None = None  # None unless routed experts are returned

    @property
    def models(self) -> list[CheckedModel]:
        return [model for model in (self.decoder, self.encoder, self.draft) if model]


def check_models(
    args: EngineArgs, problems: Problems, *, config_suffices: bool = False
) -> CheckedStart | None:
    """Check all the models of a start. With `config_suffices`, a config needs no other file.

    Damaged files leave a model that can still be planned. A config that cannot work gives None.
    """
    checked = None
    with problems.gathering():
        checked = _check_decoder(args, _Checker(_source(args), problems, config_suffices))
    config = args.speculation
    if checked and config and (config.model or config.method == "mtp"):
        found = Problems()
        with found.gathering():
            checked = _with_drafts(args, checked, found, config_suffices)
        problems += (f"The draft model: {problem}" for problem in found)
    if checked and args.aux_output.enable_return_routed_experts:
        from stoker.loader.routing import routing_layout

        plain, checked = checked, None
        with problems.gathering():
            checked = replace(plain, routing=routing_layout(args, plain.decoder))
    return checked


def check_context(context: int, graph: Graph) -> None:
    """Raises `StartError` if --max-model-len asks for more than the model was made for."""
    if context <= graph.max_context:
        return
    problem = f"--max-model-len {context} is more than this model's {graph.max_context} tokens"
    if graph.has_position_table:
        raise StartError(f"{problem}, and it has weights for no further position: lower it.")
    if os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() not in ("1", "true"):
        raise StartError(f"{problem}: lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1.")
    log.warning(f"{problem}: expect poor answers beyond that.")


def head_guess_was_wrong(model: CheckedModel) -> bool:
    """Whether the model must be checked again. Downloads the weights if only they can tell."""
    if not (model.head_is_guess and model.weights):
        return False
    resolved = _resolve_head(model.graph, model.weights, model.source, may_download=True)
    return resolved.graph is not model.graph


def _source(args: EngineArgs) -> ModelSource:
    return ModelSource(
        args.model,
        args.revision,
        args.download_dir,
        args.dtype,
        args.quantization,
        is_dummy=args.load_format == "dummy",
        seed=args.seed,
        weight_cache_bytes=args.weight_cache_bytes,
        hf_overrides=args.hf_overrides,
        load_format=args.load_format,
        hf_token=args.hf_token,
    )


def _draft_source(args: EngineArgs, decoder: CheckedModel) -> ModelSource:
    config = args.speculation
    assert config
    kind = types.or_none(types.QUANTIZATION, "none", "auto")
    quantization = config.quantization and kind.read("quantization", config.quantization)
    source = replace(decoder.source, dtype=decoder.dtype, quantization=quantization)
    if config.model is None:  # the model's own head
        return source
    return replace(
        source, name=config.model, revision=config.revision, hf_overrides={}, load_format="auto"
    )


def _check_decoder(args: EngineArgs, checker: _Checker) -> CheckedStart | None:
    """The served model, with its tokenizer and with the encoder that its checkpoint holds."""
    problems, files, config = checker.problems, checker.files, checker.config
    task = None
    with problems.gathering():
        graph = checker.build_graph(args.max_model_len)
        if pooling := pooling_kind(args, files, config, graph):
            from stoker.loader.pooling.task import read_task

            task = read_task(args, files, config, graph, *pooling)
        checker.take_graph(task.graph if task else graph)

    tokenizer = None if args.skip_tokenizer_init else files
    own_tokenizer = tokenizer is not None and args.tokenizer in (None, args.model)
    lacks_files = checker.find_weights(needs_tokenizer=own_tokenizer)
    with problems.gathering():
        if tokenizer and not own_tokenizer:
            tokenizer = open_tokenizer(str(args.tokenizer), args.download_dir, args.hf_token)
        if tokenizer and not (own_tokenizer and checker.is_config_alone):
            tokenizer.check_tokenizer()
    if (decoder := checker.finish("decoder", takes_adapters=args.enable_lora)) is None:
        return None

    encoder = vision = None
    may_have_mmproj = config.section(GGUF).text("architecture", "") in MMPROJ_ARCHITECTURES
    may_see = config.has("vision_config") or may_have_mmproj or args.mmproj
    if may_see and not args.language_model_only:
        from stoker.loader.vision import check_encoder

        with problems.gathering():
            found = check_encoder(args, decoder, config_alone=checker.is_config_alone)
            # A span that must be whole is marked as one bidirectional range, as such a tile is.
            if found and found[2].tower.bidirectional and task and task.needs_whole_spans:
                log.warning("This family takes pictures only if it pools by its last token.")
            elif found:
                decoder, encoder, vision = found

    if args.watermarking and task:
        log.warning("--watermark-config has no effect: this model generates no text.")
    if args.enable_prompt_embeds and task is None:
        from stoker.models.multimodal import with_prompt_embeds

        with problems.gathering():
            decoder = replace(decoder, graph=with_prompt_embeds(decoder.graph, config))

    generation, eos_token_ids = checker.generation_config, []
    for source in (text_config(config), Config(generation, GENERATION_CONFIG)):
        with problems.gathering():
            eos_token_ids += source.token_ids("eos_token_id")
    eos = frozenset(token for token in eos_token_ids if 0 <= token < decoder.graph.vocab_size)
    return CheckedStart(
        decoder, encoder, None, tokenizer, generation, eos, task, vision, lacks_files
    )


def _with_drafts(
    args: EngineArgs, checked: CheckedStart, problems: Problems, config_suffices: bool
) -> CheckedStart:
    """With the draft model or the head that `--speculative-config` names."""
    from stoker.loader.heads import bind_head
    from stoker.models.heads import kind_of_head

    decoder, config = checked.decoder, args.speculation
    assert config
    source = _draft_source(args, decoder)
    if config.model is None:
        files, settings, weights = decoder.files, decoder.config, decoder.weights
        kind: str | None = "mtp"
    else:
        checker = _Checker(source, problems, config_suffices)
        if (kind := kind_of_head(checker.config, config.method)) is None:
            return replace(checked, draft=_check_draft(args, decoder, checker))
        checker.find_weights(needs_tokenizer=False)
        files, settings, weights = checker.files, checker.config, checker.weights
    if args.pipeline_parallel_size > 1:
        raise StartError(
            "A draft head needs both ends of the model, so it does not work with "
            "--pipeline-parallel-size: use --tensor-parallel-size, or the method ngram."
        )
    assert kind
    binding = bind_head(kind, settings, weights, decoder, source.quantization)
    graph = binding.graph
    head = CheckedModel("head", source, files, settings, graph, decoder.dtype, binding, weights)
    return replace(checked, decoder=replace(decoder, draft_head=head))


def _check_draft(args: EngineArgs, decoder: CheckedModel, checker: _Checker) -> CheckedModel | None:
    """A draft model reads the decoder's tokens, so it needs no tokenizer and no encoder."""
    with checker.problems.gathering():
        graph = checker.build_graph(args.max_model_len)
        if not graph.logits:
            raise StartError("This encoder cannot generate text: choose a model that does.")
        checker.take_graph(graph)
    checker.find_weights(needs_tokenizer=False)
    draft = checker.finish("draft", takes_adapters=False)
    if draft and draft.graph.vocab_size != decoder.graph.vocab_size:
        checker.problems.append(
            f"Its vocabulary has {draft.graph.vocab_size:,} tokens and the model's has "
            f"{decoder.graph.vocab_size:,}: choose one of the model's own family."
        )
    return draft


class _Checker:
    """The checks that every checkpoint goes through, as steps in the order of their use."""

    def __init__(self, source: ModelSource, problems: Problems, config_suffices: bool) -> None:
        """Reads the configs. Raises `StartError`."""
        if source.quantization == "gguf":  # which may hold nothing but floats
            source = replace(source, quantization=None, load_format="gguf")
        self._source, self.problems = source, problems
        self.files = open_checkpoint(
            source.name, source.revision, source.download_dir, source.load_format, source.hf_token
        )
        self._stored_config, self.generation_config = self.files.configs()
        if source.revision and not self.files.commit:
            log.warning(f"A revision has no effect on {source.name}, which is not on the hub.")
        self.config = Config(overridden(self._stored_config, source.hf_overrides))
        self.is_config_alone = config_suffices and self.files.is_config_alone
        self._graph: Graph | None = None
        self.weights: StoredWeights | None = None

    def build_graph(self, context: int | None) -> Graph:
        """The family's own graph. Raises `StartError`."""
        self._dtype = _choose_dtype(self._source.dtype, text_config(self.config))
        return build_graph(self.config, self._dtype, context)

    def take_graph(self, graph: Graph) -> None:
        """Settle on the graph that is to run. Raises `StartError`."""
        self._graph = select_outputs(graph)
        check_direction(self._graph, self.config)
        for key in idle_overrides(self._stored_config, self._source.hf_overrides):
            log.warning(f"Overriding {key!r} has no effect: this model is the same without it.")

    def find_weights(self, *, needs_tokenizer: bool) -> bool:
        """Read the weights' headers. Returns whether this is a config that lacks needed files."""
        needs = {"its weights": not self._source.is_dummy, "a tokenizer": needs_tokenizer}
        lacking = " and ".join(part for part, needed in needs.items() if needed)
        if self.is_config_alone and lacking:
            log.warning(f"{self._source.name} is a config alone: to be served it needs {lacking}.")
            return True
        if not self._source.is_dummy:
            with self.problems.gathering():
                self.weights = self.files.weights
                self.problems += self.weights.problems
        return False

    def finish(self, role: Role, *, takes_adapters: bool) -> CheckedModel | None:
        """Bind the graph, if there is one, to the tensors. Raises `StartError`."""
        source, graph, weights, is_guess = self._source, self._graph, self.weights, False
        if graph is None:
            return None
        if not takes_adapters and os.path.lexists(Path(source.name, "adapter_config.json")):
            log.warning(  # it may be merged already, and transformers would then apply it twice
                f"{source.name} also holds an adapter, which is not applied: unless it is merged "
                f"into the weights, add --lora-modules NAME={source.name}."
            )
        if weights:
            with self.problems.gathering():
                graph, is_guess = _resolve_head(graph, weights, source, may_download=False)
        binding = self._bind(graph)
        return CheckedModel(
            role, source, self.files, self.config, graph, self._dtype, binding, weights, is_guess
        )

    def _bind(self, graph: Graph) -> Binding:
        """Where the tensors or --quantization are at fault, the plan goes by the config.

        A GGUF file's config names no types, so even its dummy weights go by the tensors.
        """
        config, wanted, problems = self.config, self._source.quantization, self.problems
        is_gguf = bool(self.files.gguf_parts)
        weights = self.files.weights if is_gguf else self.weights
        tensors = weights.tensors if weights else None
        binding = bind(graph, config, tensors, wanted)
        if binding.problems:
            problems += binding.problems
            tensors = tensors if is_gguf else None
            binding = bind(graph, config, tensors, wanted)
            if binding.problems and wanted:
                problems += [problem for problem in binding.problems if problem not in problems]
                binding = bind(graph, config, tensors, None)
            if binding.problems:
                raise StartError(*binding.problems)
        for notice in (*graph.notices, *binding.notices):
            log.warning(notice)
        return binding


class _ResolvedHead(NamedTuple):
    """The graph with the head that the checkpoint means."""

    graph: Graph
    is_guess: bool = False  # the head is taken for a copy, since it is not downloaded yet


def _resolve_head(
    graph: Graph, weights: StoredWeights, source: ModelSource, *, may_download: bool
) -> _ResolvedHead:
    """Tie or untie the graph's head. It may have to compare the two stored tensors.

    As in transformers, a stored head that differs from the table of tokens wins over a config that
    ties them. Merged fine-tunes have those. Far more hold a mere copy, which is never loaded.
    """
    tensors = weights.tensors or {}
    table, head = stored_tie(graph, tensors)
    if head is None:
        return _ResolvedHead(graph)
    if table is None:
        return _ResolvedHead(tied_to_head(graph))
    if source.hf_overrides.get("tie_word_embeddings") is True:
        return _ResolvedHead(graph)
    matrix = tied_table(graph)
    assert matrix is not None
    ends = tensors[table], tensors[head]
    if all(end.dtype in FLOAT_BYTES and end.shape == matrix.shape for end in ends):
        if weights.problems:
            return _ResolvedHead(graph)
        if weights.download_bytes and not may_download:
            return _ResolvedHead(graph, is_guess=True)
        if is_copy(weights.open(), head, table, remember=bool(source.weight_cache_bytes)):
            return _ResolvedHead(graph)
    notice = (
        f"config.json sets tie_word_embeddings, but the stored {head} differs from the embeddings, "
        "so it is used, as in transformers."
    )
    return _ResolvedHead(replace(untied(graph), notices=(*graph.notices, notice)))


def _choose_dtype(wanted: str, config: Config) -> str:
    if wanted != "auto":
        return wanted
    stored = config.text("dtype", config.text("torch_dtype", "bfloat16"))
    if stored == "float32":
        log.warning("This float32 checkpoint runs in bfloat16; --dtype float32 keeps every bit.")
    if rounded := config.section(GGUF).text("rounded", ""):
        log.warning(
            f"This file's {rounded} matrices are rounded to {stored}; --dtype float32 keeps every "
            "bit."
        )
    return "float16" if stored == "float16" else "bfloat16"
