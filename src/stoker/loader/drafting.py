"""From `speculative_config` to the part of the engine that drafts."""

from __future__ import annotations

from stoker.config.engine import EngineArgs
from stoker.engine.spec_decode.draft_model import ModelDrafter
from stoker.engine.spec_decode.lookup import LookupDrafter
from stoker.engine.spec_decode.speculator import Drafter, Speculator
from stoker.loader.plan import PlannedModel

_DRAFT_OVERHEAD = 0.03  # what a step costs even with no weights, as a share of the model's


def load_speculator(args: EngineArgs, planned: PlannedModel) -> Speculator | None:
    """Reads the draft model's weights, if there is one."""
    if (config := args.speculation) is None:
        return None
    drafter: Drafter
    if config.model is not None and (draft := planned.draft) is not None:
        share = draft.weight_bytes_per_token / planned.weight_bytes_per_token
        drafter = ModelDrafter(
            draft.load(),
            draft.cache,
            draft.limits,
            step_cost=share + _DRAFT_OVERHEAD,
            prefix_caching=args.enable_prefix_caching,
        )
    else:
        drafter = LookupDrafter(config.prompt_lookup_min, config.prompt_lookup_max)
    return Speculator(drafter, config.num_speculative_tokens)
