"""A start with no weights and no engine, for a server that only renders requests and replies."""

from __future__ import annotations

from stoker.config.engine import EngineArgs
from stoker.contracts.cache import CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.errors import Problems, StartError
from stoker.loader.budget import Needs
from stoker.loader.check import check_context, check_models
from stoker.loader.checked_plan import Plan
from stoker.loader.placement import with_settings
from stoker.loader.plan import plan_lora
from stoker.loader.start import LoadedModel, load_beside_text


class WeightlessPlan(Plan):
    """The plan of a model that never runs. No memory shortens its context."""

    @property
    def limits(self) -> StepLimits:
        context, count = self.checked.decoder.graph.max_context, self.args.max_num_seqs
        return StepLimits(0, count, 0, self.args.max_model_len or context)

    @property
    def cache(self) -> CacheLayout:
        return CacheLayout(0, ())

    @property
    def has_offload(self) -> bool:
        return False

    @property
    def summary(self) -> dict[str, str]:
        return {
            "model": f"{self.args.model} ({self.contents.model_type}), with no weights",
            "engine": "none, so flags about weights, devices and scheduling have no effect",
            "context": f"{self.limits.max_context:,} tokens",
        }

    @property
    def needs(self) -> Needs:
        return Needs((), 0, 0, 0, 0)


def start_weightless(args: EngineArgs) -> LoadedModel:
    """Check a model's config, and read its tokenizer. Raises `StartError`."""
    # Dummy weights need no files, and float32 brings no notice of rounding.
    bare = with_settings(args, load_format="dummy", dtype="float32", speculation=None)
    checked, lora = check_models(bare, problems := Problems()), None
    if checked:
        lora = plan_lora(args, checked, problems)
        with problems.gathering():
            check_context(args.max_model_len or 0, checked.decoder.graph)
    problems.raise_if_any()
    assert checked is not None
    if checked.task:
        raise StartError("This model generates no text, so it has nothing to render: serve it.")
    plan = WeightlessPlan(args, checked, lora)
    defaults, tokenizer, _ = load_beside_text(plan, lambda: None)
    return LoadedModel(plan, defaults, tokenizer, replicas=())
