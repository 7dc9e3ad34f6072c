"""The ops of `ops.py` on residual streams, in plain torch. Results have the streams' type."""

from __future__ import annotations

import torch
from torch import Tensor


def read_streams(
    streams: Tensor,
    gates: Tensor,
    count: int,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """See `ReadStreams`."""
    old, logits = (torch.unflatten(x.float(), 1, (count, -1)) for x in (streams, gates))
    logits = logits if scale is None else logits * scale
    logits = logits if bias is None else logits + bias[:, None]
    return ((logits.sigmoid() + eps) * old).sum(1).to(streams.dtype)


def write_streams(
    streams: Tensor,
    branch: Tensor,
    gates: Tensor,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    rounds: int = 0,
    eps: float = 0.0,
) -> Tensor:
    """See `WriteStreams`."""
    old = torch.unflatten(streams.float(), 1, (-1, branch.shape[1]))
    count, logits = old.shape[1], gates.float()
    if scales is not None:
        logits = torch.cat([logits[:, :count] * scales[0], logits[:, count:] * scales[-1]], dim=1)
    logits = logits if bias is None else logits + bias
    new = 2 * logits[:, :count, None].sigmoid() * branch[:, None]
    if not rounds:
        return (new + old).flatten(1).to(streams.dtype)
    mix = torch.unflatten(logits[:, count:], 1, (count, count)).softmax(2) + eps
    for axis in ([2, 1] * rounds)[1:]:
        mix = mix / (mix.sum(axis, keepdim=True) + eps)
    for stream in range(count):
        new.addcmul_(mix[:, stream, :, None], old[:, stream, None])
    return new.flatten(1).to(streams.dtype)
