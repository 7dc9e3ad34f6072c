"""`stoker doctor MODEL`: the checks and the plan of `stoker serve`, and nothing after them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from stoker.cli.doctor.report import Report
from stoker.cli.flag_table import Flags
from stoker.config.engine import EngineArgs
from stoker.config.server import ServerArgs
from stoker.errors import StartError
from stoker.machine import describe_bytes
from stoker.server.http.listener import Listener

if TYPE_CHECKING:
    from stoker.llm.listing import Listing
    from stoker.loader.component import Component
    from stoker.loader.plan import ModelPlan

# The keys of --json. Each is null where there is no plan.
_FACTS: dict[str, Callable[[Component], Any]] = {
    "model_type": lambda part: part.model.model_type,
    "parameters": lambda part: part.parameters,
    "dtype": lambda part: part.model.dtype,
    "quantization": lambda part: part.model.binding.description or None,
    "kv_cache_dtype": lambda part: part.spec.cache_dtype,
    "kernels": lambda part: part.kernels,
    "ranks": lambda part: part.ranks,
    "weight_bytes_per_rank": lambda part: part.footprint.weight_bytes,
    "expert_bytes_on_disk": lambda part: part.offload.disk_bytes if part.offload else 0,
    "workspace_bytes_per_rank": lambda part: part.footprint.workspace_bytes,
    "kv_cache_bytes_per_rank": lambda part: part.cache_bytes,
    "kv_cache_tokens": lambda part: part.cache_tokens,
    "state_bytes_per_rank": lambda part: part.state_bytes,
    "state_slots": lambda part: part.cache.num_slots,
    "max_num_seqs": lambda part: part.limits.max_sequences,
    "max_model_len": lambda part: part.limits.max_context,
    "requests_at_full_context": lambda part: round(part.requests_at_full_context, 2),
    "tensors_checked": lambda part: _count_tensors(part),
    "download_bytes": lambda part: _download_bytes(part),
}
# Flags that are sound alone can still be wrong in these fields, which are checked as a whole.
_COMPOUND = (
    *("load_format", "pooler_config", "speculative_config", "structured_outputs_config"),
    *("watermark_config", "aux_output_config"),
)


def check_start(
    server_flags: Flags, engine_flags: Flags, engine_args: Callable[[Flags], EngineArgs]
) -> Report:
    """Checks and plans a start. It makes the settings too, so their errors are findings."""
    report, plan, listener = Report(), None, None
    with _notices() as notices:
        with report.problems.gathering():
            listener = Listener(ServerArgs(**server_flags))
            listener.close()
        with report.problems.gathering():
            try:
                engine = engine_args(engine_flags)
            except StartError as error:  # the model is checked all the same
                report.problems += error.problems
                engine = engine_args(_without_compounds(engine_flags))
            from stoker.loader.start import preflight

            problems, plan = preflight(engine, config_suffices=True)
            report.problems += problems
            files = plan and plan.checked.tokenizer
            tokenizer = files and files.tokenizer_if_here()
            if tokenizer and engine.chat_template is None:
                from stoker.text.templates.rendering import warn_if_broken

                warn_if_broken(tokenizer.templates())
    report.facts = {"notices": notices, "api_keys": listener and len(listener.args.api_key)}
    report.facts |= _facts(plan)
    if plan:
        report.rows = _rows(plan) | ({"access": listener.access} if listener else {})
        if plan.checked.is_config_alone:
            report.all_clear = "No problem was found in the config, which is all that is there."
    return report


def check_models(server_flags: Flags, listing_of: Callable[[ServerArgs], Listing]) -> Report:
    """Checks and plans the start of a server whose models come and go."""
    report, listing = Report(), None
    with _notices() as notices, report.problems.gathering():
        args = ServerArgs(**server_flags)
        with report.problems.gathering():
            Listener(args).close()
        listing = listing_of(args)
    report.facts = {"notices": notices, "models": None, "budget_bytes": None}
    if listing:
        report.rows = listing.summary
        report.facts["budget_bytes"] = listing.budgets
        report.facts["models"] = [
            {"names": x.names, "max_model_len": x.card.max_model_len, "memory_bytes": x.num_bytes}
            for x in listing.models
        ]
    return report


def _without_compounds(flags: Flags) -> Flags:
    values, _ = EngineArgs.read(flags)
    return {name: value for name, value in values.items() if name not in _COMPOUND}


def _facts(plan: ModelPlan | None) -> dict[str, Any]:
    def facts_of(part: Component | None, encoder: Component | None = None) -> dict[str, Any]:
        facts = {key: part and read(part) for key, read in _FACTS.items()}
        return facts | {
            "vision_tower_bytes": encoder and encoder.footprint.weight_bytes,
            "draft": None,
        }

    if plan is None:
        return facts_of(None)
    return facts_of(plan.decoder, plan.encoder) | {"draft": plan.draft and facts_of(plan.draft)}


def _rows(plan: ModelPlan) -> dict[str, str]:
    part = plan.decoder
    summary, executable, machine = plan.summary, part.footprint, plan.memory
    tensors, download = _count_tensors(part), _download_bytes(part)
    ranks = f"the largest of {part.ranks} ranks" if part.ranks > 1 else "one rank"
    holder = "GPU" if machine.dedicated else "machine"
    rows = {
        "model": summary["model"],
        "file": summary.get("file", ""),
        "commit": summary.get("commit", ""),
        "tensors": f"{tensors:,} checked" if tensors else "none checked",
        "download": describe_bytes(download) if download else "",
        "kernels": part.kernels,
        "weights": f"{describe_bytes(executable.weight_bytes)} on {ranks}",
        "experts": part.offload_description,
        "workspace": describe_bytes(executable.workspace_bytes),
        "KV cache": f"{describe_bytes(part.cache_bytes)} of {part.spec.cache_dtype}, "
        f"for {part.cache_tokens:,} tokens",
        "state": part.state_description and f"{part.state_description}, for {part.concurrency}",
        "context": f"{part.limits.max_context:,} tokens; the cache holds "
        f"{part.requests_at_full_context:,.2f} requests of that length",
        "task": summary.get("task", ""),
        "draft": summary.get("draft", ""),
        "vision": summary.get("vision", ""),
        "lora": summary.get("lora", ""),
        holder: f"{describe_bytes(machine.available)} available, "
        f"of {describe_bytes(machine.total)}",
    }
    return {label: text for label, text in rows.items() if text}


def _count_tensors(part: Component) -> int:
    return len(part.model.weights.tensors or ()) if part.model.weights else 0


def _download_bytes(part: Component) -> int:
    return part.model.weights.download_bytes if part.model.weights else 0


@contextmanager
def _notices() -> Iterator[list[str]]:
    """A copy of the warnings that are logged meanwhile."""
    notices: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            notices.append(record.getMessage())
        return True

    logger = logging.getLogger("stoker")
    logger.addFilter(keep)
    try:
        yield notices
    finally:
        logger.removeFilter(keep)
