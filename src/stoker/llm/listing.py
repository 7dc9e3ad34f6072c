"""Models that are checked and sized together, and loaded only when they are wanted."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from stoker.config.engine import EngineArgs
from stoker.errors import Problems, StartError
from stoker.llm.model import Model, ModelCard, plan_only
from stoker.loader.budget import cache_sizes, device_budgets
from stoker.loader.checked_plan import Plan
from stoker.loader.defaults import read_defaults
from stoker.loader.placement import with_settings
from stoker.loader.ranks import at_checked_commits
from stoker.machine import describe_bytes
from stoker.records import Record
from stoker.text.templates.rendering import read_template_flag

log = logging.getLogger("stoker")


class Entry(NamedTuple):
    """A model as the operator lists it."""

    names: Sequence[str]
    args: EngineArgs
    is_required: bool = True  # one that was only found in a folder is left out if it cannot start


class ListedModel(Record, kw_only=True):
    """A model whose files are here, and whose start has passed its checks."""

    names: Sequence[str]
    card: ModelCard
    args: EngineArgs  # with its commit and its share of the memory
    devices: Sequence[str]
    num_bytes: int  # the most that it holds on each of them
    notices: set[str]  # which the log has had

    def load(self) -> Model:
        """Raises `StartError`."""
        with _about(self.names[0], self.notices):
            return Model(self.args, is_served=True)


class Listing(NamedTuple):
    """The models of one server, and the bytes that they may hold on each device."""

    models: Sequence[ListedModel]
    budgets: Mapping[str, int]

    @property
    def summary(self) -> dict[str, str]:
        """The lines that describe the start, by their labels."""
        lines = {
            f"model {number}": f"{each.names[0]} ({each.card.contents}): "
            f"{each.card.max_model_len:,} tokens of context, in {describe_bytes(each.num_bytes)}"
            for number, each in enumerate(self.models, 1)
        }
        parts = []
        for device, size in self.budgets.items():
            wanted = sum(each.num_bytes for each in self.models if device in each.devices)
            verdict = "all fit together" if wanted <= size else "they take turns"
            parts.append(f"{describe_bytes(size)} on {device}, where {verdict}")
        return lines | {"memory": "; ".join(parts)}


def check_listing(entries: Sequence[Entry], limit: int | None, *, fetches: bool = True) -> Listing:
    """Plans every model, and then downloads them. Raises one `StartError` with all problems."""
    problems = Problems()
    planned: list[tuple[Entry, Plan, set[str]]] = []
    for entry in entries:
        notices: set[str] = set()
        try:
            with _about(entry.names[0], notices):
                planned.append((entry, _plan(entry.args), notices))
        except StartError as error:
            if entry.is_required:
                problems += error.problems
            else:
                log.warning(f"Left out {' '.join(error.problems)}")
    problems += _clashes([entry for entry, _, _ in planned])
    if not (planned or problems):
        problems.append("None of the models in --models-dir can start.")
    problems.raise_if_any()

    needs = [plan.needs for _, plan, _ in planned]
    budgets, models = device_budgets(needs, limit), []
    for (entry, plan, notices), own, cache_bytes in zip(
        planned, needs, cache_sizes(needs, budgets), strict=True
    ):
        if fetches:
            with _about(entry.names[0], notices):
                plan.download()
                plan.pin_commits()
        args = at_checked_commits(plan.args, plan.checked.decoder)
        models.append(
            ListedModel(
                names=entry.names,
                card=ModelCard.of(plan),
                args=with_settings(args, kv_cache_memory_bytes=cache_bytes or None),
                devices=own.devices,
                num_bytes=own.fixed_bytes + cache_bytes,
                notices=notices,
            )
        )
    return Listing(models, budgets)


def _plan(args: EngineArgs) -> Plan:
    if args.distributed_executor_backend == "ray":
        raise StartError("A model on Ray needs a server of its own, as Ray deals out the memory.")
    plan = plan_only(args)
    read_defaults(args, plan)
    if args.chat_template is not None:
        read_template_flag(args.chat_template)
    return plan


def _clashes(entries: Sequence[Entry]) -> Iterator[str]:
    owners: dict[str, Entry] = {}
    for entry in entries:
        for name in (*entry.names, *(each.name for each in entry.args.lora_modules)):
            if (other := owners.setdefault(name, entry)) is not entry:
                yield (
                    f"The name {name!r} is taken by both {other.args.model} and "
                    f"{entry.args.model}: give one a served-model-name in a --config file."
                )


@contextmanager
def _about(name: str, notices: set[str]) -> Iterator[None]:
    """Puts a model's name before this thread's errors and notices, and drops repeated notices."""
    thread = threading.get_ident()

    def rewrite(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        text = record.getMessage()
        record.msg, record.args = f"{name}: {text}", ()
        is_new = text not in notices
        notices.add(text)
        return is_new

    log.addFilter(rewrite)
    try:
        yield
    except StartError as error:
        raise StartError(*(f"{name}: {problem}" for problem in error.problems)) from error
    finally:
        log.removeFilter(rewrite)
