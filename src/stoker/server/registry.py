"""What /metrics shows. prometheus_client is not imported before the first scrape."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from stoker.server.admission import Admission
from stoker.server.metrics import Family, Metrics, Samples, by_label
from stoker.server.traffic import Traffic

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Registry(NamedTuple):
    """All of a server's metrics, as prometheus_client takes them."""

    models: Sequence[Metrics]
    admission: Admission
    traffic: Traffic

    def render(self) -> bytes:
        from prometheus_client import REGISTRY, generate_latest

        return generate_latest(self) + generate_latest(REGISTRY)  # which describes the process

    def collect(self) -> Iterable[Metric]:
        from prometheus_client import Metric

        owners = [(each.model_name, each.families()) for each in self.models]
        # Several models share the admission, which then goes under no name.
        owners.append((owners[0][0] if len(owners) == 1 else "", self._admission_families()))
        sources = [("vllm:", {"model_name": name, "engine": "0"}, each) for name, each in owners]
        found: dict[str, Metric] = {}
        for prefix, common, families in (*sources, ("", {}, self.traffic.families())):
            for kind, name, meaning, samples in families:
                family = found.setdefault(name, Metric(prefix + name, meaning, kind))
                for suffix, labels, value in samples:
                    family.add_sample(family.name + suffix, common | labels, value)
        return found.values()

    def _admission_families(self) -> Iterator[Family]:
        admitted, refusals = self.admission.num_sequences, self.admission.refusals
        yield "gauge", "num_requests_admitted", "Sequences admitted.", [("", {}, admitted)]
        total: Samples = [("_total", {}, float(sum(refusals.values())))]
        yield "counter", "num_requests_refused", "Requests refused as too many.", total
        by_reason = by_label("reason", refusals, "_total")
        yield "counter", "admission_rejections", "The same, by the bound.", by_reason
