"""What a model's generation_config.json, and the flags about it, mean for requests."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from stoker.checkpoint.reading import read_json
from stoker.config.engine import EngineArgs
from stoker.errors import RequestError, StartError
from stoker.loader.checked_plan import Plan
from stoker.records import Record
from stoker.sampling_params import SamplingParams, checked_token_ids

_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "skip_special_tokens",
    "max_new_tokens",
)


class Defaults(Record):
    """What a request gets unless it says otherwise."""

    sampling: dict[str, Any]  # fields of SamplingParams
    max_tokens_cap: int  # no request gets more
    eos_token_ids: frozenset[int]


def read_defaults(args: EngineArgs, plan: Plan) -> Defaults:
    """Merge the flags into the model's generation config. Raises `StartError`.

    --override-generation-config beats a folder given as --generation-config, or else the model's.
    """
    chosen: dict[str, Any] = {}  # by the operator, rather than by the model's author
    if args.generation_config not in ("auto", "vllm"):
        chosen = read_json(Path(args.generation_config).expanduser() / "generation_config.json")
    chosen |= args.override_generation_config
    config = (plan.generation_config if args.generation_config == "auto" else {}) | chosen
    if unused := sorted(args.override_generation_config.keys() - {*_KEYS, "eos_token_id"}):
        logging.getLogger("stoker").warning("override_generation_config: %r has no effect.", unused)

    sampling = {key: config[key] for key in _KEYS if config.get(key) is not None}
    if "max_new_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_new_tokens")
    eos = chosen.get("eos_token_id")
    try:
        SamplingParams(**sampling)
        eos_ids = [] if eos is None else [eos] if isinstance(eos, int) else eos
        eos_ids = checked_token_ids("eos_token_id", eos_ids, plan.vocab_size)
    except RequestError as error:
        raise StartError(
            f"The generation config is invalid (--override-generation-config can mend it): {error}"
        ) from None

    cap = plan.limits.max_context
    if "max_tokens" in sampling:
        sampling["max_tokens"] = min(sampling["max_tokens"], cap)
        if "max_new_tokens" in chosen:
            cap = sampling["max_tokens"]
    return Defaults(sampling, cap, plan.eos_token_ids.union(eos_ids))
