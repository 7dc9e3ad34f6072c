"""Rotary position embeddings. Every kind of scaling is only another set of frequencies."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import MAX_COUNT, MAX_NUMBER, Config
from stoker.graph.ops import RopeTable

Frequencies = NDArray[np.floating[Any]]

TRAINED_CONTEXT = "original_max_position_embeddings"  # at the top of a config, it wins
SERVED_CONTEXT = "--max-model-len"  # no checkpoint's key: `build_graph` adds it
PLAIN = Config({"rope_type": "default"})


def rope_parameters(config: Config) -> Config:
    """One object, whether the file has `rope_parameters` or `rope_theta` and `rope_scaling`."""
    values: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": config.number("rope_theta", 10_000),
        "partial_rotary_factor": config.number("partial_rotary_factor", 1),
        TRAINED_CONTEXT: config.count("max_position_embeddings"),
    }
    newer, older = (_section(config, key) for key in ("rope_parameters", "rope_scaling"))
    if "rope_type" in older:  # it replaces the scaling. transformers would lose theta with that.
        newer = {key: value for key, value in newer.items() if key == "rope_theta"}
    values |= newer | older
    if values["rope_type"] in ("llama3", "yarn", "longrope") and config.has(TRAINED_CONTEXT):
        values[TRAINED_CONTEXT] = config.count(TRAINED_CONTEXT)
    values[SERVED_CONTEXT] = config.count(SERVED_CONTEXT, config.count("max_position_embeddings"))
    rope = Config(values, f"the RoPE settings of {config.source}")
    if values["rope_type"] not in ("yarn", "longrope"):
        return rope
    growth = config.count("max_position_embeddings") / rope.count(TRAINED_CONTEXT)
    return rope if growth == 1 else rope.with_defaults(factor=growth)  # 1 would scale nothing


def _section(config: Config, key: str) -> dict[str, Any]:
    section = dict(config.section(key).values)
    if any(isinstance(value, dict) for value in section.values()):
        raise config.invalid(key, "one object for all layers, in this family")
    if "truncate" in section and section["truncate"] is None:  # elsewhere, null is the default
        section["truncate"] = False
    if section.setdefault("rope_type", section.get("type")) == "mrope":  # which scales nothing
        section["rope_type"] = "default"
    return {name: value for name, value in section.items() if value is not None}


def rope_table(rope: Config, head_size: int, *, partial: bool = False) -> RopeTable:
    """The RoPE table for heads of this size, from the result of `rope_parameters`.

    `partial` is for a family that can turn only the first dimensions of a head.
    """
    kind = rope.text("rope_type")
    if kind not in SCALINGS:
        raise rope.invalid("rope_type", f"one of {', '.join(SCALINGS)}")
    share = 1 if kind == "proportional" else rope.number("partial_rotary_factor")
    if share != 1 and not partial:
        raise rope.invalid("partial_rotary_factor", "1")
    if not 1 <= (turning := int(head_size * share)) <= head_size:
        raise rope.invalid("partial_rotary_factor", f"from 1/{head_size} to 1")
    plain = rope.number("rope_theta") ** -(np.arange(0, turning, 2) / turning)
    magnitude = MAGNITUDES[kind](rope) if kind in MAGNITUDES else 1.0
    return RopeTable(tuple(_divided(SCALINGS[kind](plain, rope), rope).tolist()), magnitude)


def max_context(config: Config, rope: Config) -> int:
    """The longest sequence that the model was made for.

    Configs that scale linearly or by YaRN often leave `max_position_embeddings` as it was.
    """
    stated = config.count("max_position_embeddings")
    if rope.text("rope_type") not in ("linear", "yarn"):
        return stated
    scaled = int(rope.count(TRAINED_CONTEXT) * rope.number("factor"))
    return max(stated, min(scaled, MAX_COUNT))


def notices(rope: Config) -> tuple[str, ...]:
    if rope.text("rope_type") != "longrope" or not _is_long(rope):
        return ()
    trained = rope.count(TRAINED_CONTEXT)
    return (
        f"Every request gets LongRoPE's factors for more than {trained:,} tokens, which answer "
        f"short prompts a little worse: --max-model-len {trained} takes those for short ones.",
    )


def _divided(frequencies: Frequencies, rope: Config) -> Frequencies:
    """By `frequency_divisors`, which can spell out any scaling. The largest stops its pair."""
    if not rope.has("frequency_divisors"):
        return frequencies
    divisors = _for_each_pair(rope, "frequency_divisors", len(frequencies))
    return np.where(divisors < MAX_NUMBER, frequencies / divisors, 0)


def _for_each_pair(rope: Config, key: str, count: int) -> Frequencies:
    match rope.values.get(key):
        case list(numbers) if len(numbers) == count and all(
            (type(each) is float or (type(each) is int and each < MAX_COUNT))
            and each >= 1 / MAX_NUMBER
            for each in numbers
        ):
            return np.array(numbers, np.float64)
    raise rope.invalid(key, f"{count} positive floats")


def _llama3(plain: Frequencies, rope: Config) -> Frequencies:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.count(TRAINED_CONTEXT) * plain / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return plain * (kept + (1 - kept) / rope.number("factor"))


def _yarn(plain: Frequencies, rope: Config) -> Frequencies:
    context, theta = rope.count(TRAINED_CONTEXT), rope.number("rope_theta")
    if theta <= 1:
        raise rope.invalid("rope_theta", "above 1")

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(context / (2 * math.pi * times)) / math.log(theta)

    low = pair_that_turns(rope.number("beta_fast", 32))
    high = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    scaled: Frequencies = np.clip((np.arange(len(plain)) - low) / ((high - low) or 1e-3), 0, 1)
    return plain * (1 - scaled + scaled / rope.number("factor"))


def _yarn_magnitude(rope: Config) -> float:
    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(1, rope.number("factor")))

    usual = growth(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        usual = growth(rope.number("mscale")) / growth(rope.number("mscale_all_dim"))
    return rope.number("attention_factor", usual)


def _is_long(rope: Config) -> bool:
    """Decided once, as in vLLM. transformers goes by each length, which no cache survives."""
    return rope.count(SERVED_CONTEXT) > rope.count(TRAINED_CONTEXT)


def _longrope(plain: Frequencies, rope: Config) -> Frequencies:
    key = "long_factor" if _is_long(rope) else "short_factor"
    return plain / _for_each_pair(rope, key, len(plain))


def _longrope_magnitude(rope: Config) -> float:
    for key in filter(rope.has, ("short_mscale", "long_mscale")):  # which transformers ignores
        raise rope.invalid(key, "absent")
    growth, trained = max(1, rope.number("factor", 1)), rope.count(TRAINED_CONTEXT, minimum=2)
    return rope.number("attention_factor", math.sqrt(1 + math.log(growth, trained)))


def _proportional(plain: Frequencies, rope: Config) -> Frequencies:
    turning = np.arange(len(plain)) < int(rope.number("partial_rotary_factor") * len(plain))
    return np.where(turning, plain / rope.number("factor", 1), 0)


SCALINGS: dict[str, Callable[[Frequencies, Config], Frequencies]] = {
    "default": lambda plain, rope: plain,
    "linear": lambda plain, rope: plain / rope.number("factor"),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
MAGNITUDES = {"yarn": _yarn_magnitude, "longrope": _longrope_magnitude}
