"""The methods of `LLM` that trainers call."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from stoker.engine.core import PauseMode
from stoker.llm.control.state import Weights
from stoker.llm.model import Model


class Controls:
    """Sleep, pause and weight updates. Each returns once it has taken effect."""

    _model: Model

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Stop (level 0), also give back the memory (1), and also drop the weights (2)."""
        self._model.control.sleep(level, mode)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Wake "weights", "kv_cache" or both. Requests run again once both are awake."""
        self._model.control.wake(tags)

    def is_sleeping(self) -> bool:
        return bool(self._model.control.asleep)

    def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Running requests end now ("abort"), finish first ("wait") or stand still ("keep")."""
        self._model.control.pause(mode, clear_cache)

    def resume_generation(self) -> None:
        self._model.control.resume()

    def is_paused(self) -> bool:
        return self._model.control.is_paused

    def update_weights(
        self,
        weights: Weights,
        *,
        version: str | int | None = None,
        mode: Literal["wait", "abort"] = "wait",
    ) -> str:
        """Replace all the weights, from (name, tensor) pairs or a folder. Returns the version."""
        return self._model.control.update(weights, version, mode)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """vLLM's way to ask for an update. The only method is "reload_weights"."""
        return self._model.control.call(method, args, kwargs)

    def get_weight_version(self) -> str:
        return self._model.control.version

    def reset_prefix_cache(self) -> bool:
        self._model.reset_prefix_cache()
        return True

    def reset_encoder_cache(self) -> None:
        """Forget the vision tower's outputs."""
        self._model.control.reset_encoder_cache()

    def reset_mm_cache(self) -> None:
        """Forget those, and the media that are kept by their uuids."""
        self._model.control.reset_mm_cache()
