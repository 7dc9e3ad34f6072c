"""What every backend works out from a span."""

from __future__ import annotations

from stoker.graph.runner import Span


def horizons(span: Span) -> list[int]:
    """For each row, the last position that it sees in a layer that sees blocks."""
    last = list(range(span.start, span.end))
    for start, end in span.blocks:
        first = max(start, span.start)
        if first < end:
            last[first - span.start : end - span.start] = [end - 1] * (end - first)
    return last
