"""Chooses a replica for a prompt: by what it has cached, and then by its load."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import takewhile

from stoker.engine.messages import Request

_STRIDE = 64  # tokens
_SLACK = 2  # a cached prefix is worth this many more sequences, and a quarter, than the least


class Router:
    """The prefix-aware choice of a replica.

    It goes by what it has sent each one, since a burst is routed before any of it is cached.
    """

    def __init__(self, num_replicas: int, cache_tokens: int) -> None:
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(num_replicas)]
        self._capacity = cache_tokens // _STRIDE
        self._turn = 0

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """`loads` has the number of sequences on each replica that works."""
        prefixes = list(_prefixes(request)) if self._capacity else []
        least = min(loads.values())

        def preference(replica: int) -> tuple[int, int, int]:
            hit = sum(1 for _ in takewhile(self._sent[replica].__contains__, prefixes))
            # Or one system prompt would pull every request to one replica.
            counts = 2 * hit >= len(prefixes) and loads[replica] <= 1.25 * least + _SLACK
            return -hit if counts else 0, loads[replica], (replica - self._turn) % len(self._sent)

        chosen = min(loads, key=preference)
        self._turn = chosen + 1
        sent = self._sent[chosen]
        for prefix in reversed(prefixes):  # so that tails are forgotten first
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > self._capacity:
            sent.popitem(last=False)
        return chosen

    def forget(self) -> None:
        for sent in self._sent:
            sent.clear()


def _prefixes(request: Request) -> Iterator[int]:
    """A weak hash will do: a collision only sends a request to the second best replica."""
    if request.is_bidirectional:
        return
    tokens = request.prompt_token_ids
    prefix = hash((request.cache_salt, request.adapter and request.adapter.key))
    # All pictures have the same tokens.
    media = {item.start // _STRIDE: item.key for item in request.media}
    for start in range(0, len(tokens) - _STRIDE + 1, _STRIDE):
        prefix = hash((prefix, media.get(start // _STRIDE), *tokens[start : start + _STRIDE]))
        yield prefix
