"""What Ollama's requests share: the model's name, `keep_alive` and `options`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

import msgspec

from stoker.errors import RequestError
from stoker.server.api.common import Json
from stoker.server.api.common.sampling import StopStrings
from stoker.server.errors import notice, quoted
from stoker.server.http.body import Body, Label
from stoker.server.served import ServedModel
from stoker.server.service import Service

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNIT_SECONDS)}|$)")
_NEUTRAL = {"mirostat": 0, "typical_p": 1, "tfs_z": 1}  # samplers that are not served
_MAX_NOTICES = 8

# Ours, and Ollama's.
OPTION_NAMES: Mapping[str, str] = {
    "max_tokens": "num_predict",
    "repetition_penalty": "repeat_penalty",
}


class Options(msgspec.Struct, rename=OPTION_NAMES):
    """Those of `options` that are fields of a completion."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: StopStrings | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class OllamaBody(Body, kw_only=True):
    """A request that runs a model."""

    options: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    keep_alive: float | Label | None = None

    def sampling(self) -> Json:
        """The options by our names. A negative seed or length means none."""
        for name, neutral in _NEUTRAL.items():
            if self.options.get(name, neutral) != neutral:
                raise RequestError(f"options.{name} is not supported; leave it out.", "options")
        known = {*Options.__struct_encode_fields__, *_NEUTRAL}
        for name in [each for each in self.options if each not in known][:_MAX_NOTICES]:
            notice(f"The option {quoted(name)} of a request has no effect: flags set up a model.")
        try:
            fields = msgspec.structs.asdict(msgspec.convert(self.options, Options, strict=False))
        except msgspec.ValidationError as error:
            raise RequestError(f"options is invalid: {error}.", "options") from None
        return fields | {x: None for x in ("seed", "max_tokens") if (fields[x] or 0) < 0}

    @property
    def keep_seconds(self) -> float | None:
        """A number of seconds, or a duration such as `1h30m`. A negative one is for ever."""
        given = self.keep_alive
        if isinstance(given, str):
            text = given.lstrip("+-")
            if not text or _DURATION_PART.sub("", text):
                message = "keep_alive must be a number of seconds, or a duration such as 5m."
                raise RequestError(message, "keep_alive")
            parts = _DURATION_PART.findall(text)
            seconds = sum(float(count) * _UNIT_SECONDS[unit or "s"] for count, unit in parts)
            given = -seconds if given.startswith("-") else seconds
        return math.inf if given is not None and given < 0 else given


def find_model(service: Service, body: Body) -> ServedModel:
    """Also takes off the tag `:latest`, which clients add to a name that has none."""
    if body.model and body.model.endswith(":latest") and not service.serves(body.model):
        body.model = body.model.removesuffix(":latest")
    return service.find(body.model)


def choose_model(service: Service, body: OllamaBody) -> ServedModel:
    """The request's model, which from now on stays as long as the request says."""
    served, seconds = find_model(service, body), body.keep_seconds
    if seconds is not None and service.residency:
        service.residency.residents[served].keep_alive = seconds
    elif seconds is not None and seconds < math.inf:
        notice(
            "keep_alive has no effect: a server's only model stays, without --model-idle-timeout."
        )
    return served


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


def nanoseconds(began: float | None, ended: float | None) -> int:
    return 0 if began is None or ended is None else round((ended - began) * 1e9)
