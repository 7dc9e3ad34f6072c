"""A model's Prometheus metrics, under vLLM's names.

They are plain numbers that only the event loop touches, so a token costs no lock.
"""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from stoker.contracts.cache import PAGE_TOKENS
from stoker.llm.deltas import Delta
from stoker.llm.model import EngineStats, Model
from stoker.llm.request import PreparedRequest
from stoker.outputs import RequestMetrics

_SECONDS = [step * 10**power / 10000 for power in range(7) for step in (10, 15, 25, 50, 75)]
_GAUGES = ("num_running", "num_waiting", "num_deferred", "kv_cache_usage", "num_snapshots")

Samples = list[tuple[str, dict[str, str], float]]  # the suffix, labels and value of each
Family = tuple[str, str, str, Samples]  # its type, name and meaning


class Histogram:
    """A Prometheus histogram as plain counts."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float] = _SECONDS) -> None:
        self.name = name
        self.meaning = meaning
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times

    def family(self, **labels: str) -> Family:
        limits = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
        buckets = zip(limits, accumulate(self.counts), strict=True)
        samples: Samples = [("_bucket", labels | {"le": x}, count) for x, count in buckets]
        samples += [("_count", labels, sum(self.counts)), ("_sum", labels, self.total)]
        return "histogram", self.name, self.meaning, samples


class Metrics:
    """One model's metrics, which outlast its loads."""

    def __init__(self, model_name: str, max_model_len: int) -> None:
        self._model: Model | None = None
        self._past = EngineStats()  # the totals of the engines that have been unloaded
        self.num_loads = 0
        self.model_name = model_name
        self.on_end: Callable[[RequestMeter], None] | None = None  # hears of each request once
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.adapted: dict[RequestMeter, str] = {}  # the live requests' adapters, by name

        steps = [step * 10**power for power in range(8) for step in (1, 2, 5)]
        tokens = [each for each in steps if each <= max_model_len]
        self.first_token = Histogram("time_to_first_token_seconds", "Arrival to first token.")
        self.gap = Histogram("inter_token_latency_seconds", "From one token to the next.")
        self.mean_gap = Histogram(
            "request_time_per_output_token_seconds", "A request's mean time between tokens."
        )
        self.latency = Histogram("e2e_request_latency_seconds", "Arrival to last token.")
        self.queue = Histogram("request_queue_time_seconds", "Arrival to first step.")
        self.inference = Histogram("request_inference_time_seconds", "First step to last token.")
        self.prefill = Histogram("request_prefill_time_seconds", "First step to first token.")
        self.decode = Histogram("request_decode_time_seconds", "First token to last token.")
        self.prompt_length = Histogram("request_prompt_tokens", "Tokens in a prompt.", tokens)
        self.length = Histogram("request_generation_tokens", "Tokens generated.", tokens)
        self.longest = Histogram(
            "request_max_num_generation_tokens", "Tokens in the longest of n samples.", tokens
        )
        self.max_tokens = Histogram("request_params_max_tokens", "A request's max_tokens.", tokens)
        self.n = Histogram("request_params_n", "A request's n.", steps[:5])
        self.preemptions = Histogram(
            "request_num_preemptions", "Times that a request was preempted.", [0, *steps[:5]]
        )

    def follow(self, model: Model | None) -> None:
        """The model has been loaded, or unloaded."""
        self._past = replace(self.stats, **{name: getattr(EngineStats(), name) for name in _GAUGES})
        self._model = model
        self.num_loads += model is not None

    @property
    def stats(self) -> EngineStats:
        return self._past + self._model.stats if self._model else self._past

    def families(self) -> Iterator[Family]:
        stats, replicas = self.stats, self._model.engines if self._model else ()
        for name, meaning, value in (
            ("num_requests_running", "Sequences being computed.", stats.num_running),
            ("num_requests_waiting", "Sequences in the queue.", stats.num_waiting),
            ("kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1.", stats.kv_cache_usage),
            ("num_replicas_working", "Replicas that are loaded and working.", len(replicas)),
        ):
            yield "gauge", name, meaning, [("", {}, value)]
        deferred = min(stats.num_deferred, stats.num_waiting)  # one may have left since the step
        waiting = {"capacity": stats.num_waiting - deferred, "deferred": deferred}
        meaning = "Sequences that wait for room, or for the cache."
        yield "gauge", "num_requests_waiting_by_reason", meaning, by_label("reason", waiting)
        if self._model:
            yield from self._loaded_families(self._model, stats)

        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens read.", self.prompt_tokens),
            ("generation_tokens", "Tokens generated.", self.generation_tokens),
            ("prefix_cache_queries", "Tokens looked up in the cache.", stats.prefix_cache_queries),
            ("prefix_cache_hits", "Tokens found in the cache.", stats.prefix_cache_hits),
            ("mm_cache_queries", "Tiles of pictures and videos.", stats.mm_cache_queries),
            ("mm_cache_hits", "Tiles that were encoded already.", stats.mm_cache_hits),
            ("external_prefix_cache_hits", "Tokens read from disk.", stats.num_restored_tokens),
            ("num_preemptions", "Sequences sent back to the queue.", stats.num_preemptions),
            ("model_loads", "Times that the model was loaded.", self.num_loads),
            ("spec_decode_num_drafts", "Runs of draft tokens checked.", stats.num_drafts),
            ("spec_decode_num_draft_tokens", "Draft tokens checked.", stats.num_draft_tokens),
            ("spec_decode_num_accepted_tokens", "Draft tokens kept.", stats.num_accepted_tokens),
        ):
            yield "counter", name, meaning, [("_total", {}, value)]
        totals = by_label("finished_reason", self.finished, "_total")
        yield "counter", "request_success", "Sequences that have ended.", totals

        sizes = [2**power for power in range(len(stats.steps_by_size) - 1)]
        steps = Histogram("iteration_tokens_total", "Prompt and output tokens in a step.", sizes)
        steps.counts, steps.total = list(stats.steps_by_size), stats.num_step_tokens
        for each in (steps, *vars(self).values()):
            if isinstance(each, Histogram):
                yield each.family()

    def _loaded_families(self, model: Model, stats: EngineStats) -> Iterator[Family]:
        info, control = model.info, model.control
        longest = model.plan.cache.pages_needed(info.max_model_len, info.max_num_batched_tokens)
        concurrency = info.num_pages / max(1, longest)  # of sequences that fill the context
        cache = {
            "block_size": str(PAGE_TOKENS),
            "num_gpu_blocks": str(info.num_pages),
            "kv_cache_size_tokens": str(int(concurrency * info.max_model_len)),
            "kv_cache_max_concurrency": f"{concurrency:.2f}",
            "enable_prefix_caching": str(info.args.enable_prefix_caching),
        }
        if info.num_slots:
            cache["max_mamba_cache_size"] = str(info.num_slots)
            meaning = "Recurrent states in the prefix cache."
            yield "gauge", "num_state_snapshots", meaning, [("", {}, stats.num_snapshots)]
            meaning, missed = "Tokens with cached pages and no snapshot.", stats.snapshot_misses
            yield "counter", "state_snapshot_misses", meaning, [("_total", {}, missed)]
        yield "gauge", "cache_config_info", "The layout of the KV cache.", [("", cache, 1)]
        adapters = [("", self._adapter_labels(info.max_loras), time.time())]
        yield "gauge", "lora_requests_info", "Adapters in use, and when.", adapters
        is_away = "weights" in control.asleep
        sleep = {
            "awake": not control.asleep,
            "weights_offloaded": is_away and control.has_weights,
            "discard_all": is_away and not control.has_weights,
        }
        yield (
            "gauge",
            "engine_sleep_state",
            "1 for the present state.",
            by_label("sleep_state", sleep),
        )

    def _adapter_labels(self, max_loras: int) -> dict[str, str]:
        """A request counts as running from its first token."""
        labels = {"max_lora": str(max_loras)}
        for state, has_begun in (("running", True), ("waiting", False)):
            names = {name for each, name in self.adapted.items() if any(each.lengths) == has_begun}
            labels[f"{state}_lora_adapters"] = ",".join(sorted(names))
        return labels


def by_label(label: str, values: Mapping[str, float], suffix: str = "") -> Samples:
    return [(suffix, {label: key}, value) for key, value in values.items()]


class RequestMeter:
    """Follows one prompt's deltas. As in vLLM, each of its n samples counts as a request."""

    def __init__(self, metrics: Metrics, prepared: PreparedRequest, request_id: str) -> None:
        n = prepared.params.n
        self.metrics = metrics
        self.prepared = prepared
        self.request_id = request_id
        self.times = RequestMetrics(prepared.arrival_time)
        self.finish_reasons: list[str] = []
        self._has_ended = False
        self._uncounted_prompt_tokens = len(prepared.prompt_token_ids)
        self.lengths = [0] * n
        self._first_times = [0.0] * n
        self._last_times = [0.0] * n
        if prepared.lora_request:
            metrics.adapted[self] = prepared.lora_request.lora_name

    def record(self, deltas: Sequence[Delta]) -> None:
        """Count the deltas that a stream has yielded together."""
        metrics = self.metrics
        self.times = times = deltas[0].state.times
        metrics.prompt_tokens += self._uncounted_prompt_tokens
        self._uncounted_prompt_tokens = 0
        counts: dict[int, int] = {}  # tokens that came together share the time since the last
        for delta in deltas:
            counts[delta.index] = counts.get(delta.index, 0) + len(delta.token_ids)
        for index, count in counts.items():
            if count:
                self._count_tokens(index, count, times)
        for delta in deltas:
            if delta.finish_reason is not None:
                self.finish_reasons.append(delta.finish_reason)
                metrics.finished[delta.finish_reason] += 1
                metrics.preemptions.observe(delta.state.num_preemptions.get(delta.index, 0))
                self._count_sample(delta.index, times)
        if len(self.finish_reasons) == len(self.lengths):
            metrics.longest.observe(max(self.lengths))
            metrics.n.observe(len(self.lengths))

    def end(self, reason: str) -> None:
        """Count the samples that have not finished, and never will. Only the first call counts."""
        if self._has_ended:
            return
        self._has_ended = True
        self.metrics.adapted.pop(self, None)
        unfinished = len(self.lengths) - len(self.finish_reasons)
        self.finish_reasons += [reason] * unfinished
        self.metrics.finished[reason] += unfinished
        if self.metrics.on_end:
            self.metrics.on_end(self)

    def _count_tokens(self, index: int, count: int, times: RequestMetrics) -> None:
        now = times.last_token_time or 0.0
        gaps = count
        if not self.lengths[index]:
            gaps -= 1
            first = (times.first_token_time or now) if gaps else now
            self._first_times[index] = self._last_times[index] = first
            self.metrics.first_token.observe(first - times.arrival_time)
        if gaps:
            self.metrics.gap.observe((now - self._last_times[index]) / gaps, gaps)
        self._last_times[index] = now
        self.lengths[index] += count
        self.metrics.generation_tokens += count

    def _count_sample(self, index: int, times: RequestMetrics) -> None:
        metrics, length = self.metrics, self.lengths[index]
        metrics.prompt_length.observe(len(self.prepared.prompt_token_ids))
        metrics.length.observe(length)
        metrics.max_tokens.observe(self.prepared.requests[index].max_tokens)
        scheduled = times.first_scheduled_time
        if scheduled is None or not length:
            return
        first, last = self._first_times[index], self._last_times[index]
        metrics.latency.observe(last - times.arrival_time)
        metrics.queue.observe(scheduled - times.arrival_time)
        metrics.inference.observe(last - scheduled)
        metrics.prefill.observe(first - scheduled)
        metrics.decode.observe(last - first)
        if length > 1:
            metrics.mean_gap.observe((last - first) / (length - 1))
