"""Chooses the layout in which a checkpoint is read. Nothing else builds a `Checkpoint`."""

from __future__ import annotations

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.hf import HfCheckpoint


def open_checkpoint(name: str, revision: str | None = None, cache: str | None = None) -> Checkpoint:
    """The checkpoint at a path or under a hub name, with nothing read yet. Raises `StartError`."""
    return HfCheckpoint(name, revision, cache)
