"""Reads the results: each part's figures, and the goals with a verdict beside each."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.gpu import harness
from benchmarks.gpu.stages import STAGES

RATE = "tokens_per_second"


class Goal(NamedTuple):
    title: str
    value: Callable  # from the records, by part and figure
    bound: float
    is_floor: bool = True
    form: str = "{:.0%}"


def _figure(part, figure, field):
    return lambda records: records[part, figure][field]


def _cost_of_invariance(records):
    """In the worst of three workloads."""
    return max(
        1 - records["rates-8b-invariant", x][RATE] / records["rates-8b", x][RATE]
        for x in ("decode", "batch", "prefill 2k")
    )


GOALS = [
    Goal("8B decode, of bandwidth", _figure("rates-8b", "decode", "of_bandwidth"), 0.8),
    Goal("1B decode, of bandwidth", _figure("rates-1b", "decode", "of_bandwidth"), 0.6),
    Goal("8B prefill of 2k, of cuBLAS", _figure("rates-8b", "prefill 2k", "of_cublas"), 0.85),
    Goal(
        "8B first token, from launch", _figure("start", "start", "seconds"), 10, False, "{:.1f} s"
    ),
    Goal("cost of --batch-invariant", _cost_of_invariance, 0.1, False),
    Goal(
        "256 streams, of the offline rate",
        lambda records: records["streams", "batch"][RATE] / records["rates-8b", "batch"][RATE],
        0.9,
    ),
]


def _records(folder, stage):
    path = folder / f"{stage}.jsonl"
    return harness.read(path) if path.exists() else []


def verdicts(folder, is_rehearsal):
    """Each goal's title, what was found, and "pass", "FAIL" or why there is no verdict."""
    for stage, phases in STAGES.items():
        statuses = [each["status"] for each in _records(folder, stage) if "status" in each]
        passed, count = statuses.count("passed"), sum(len(parts) for _, parts in phases)
        verdict = "FAIL" if passed < len(statuses) else "pass" if passed == count else "not all run"
        yield f"stage {stage}", f"{passed} of {count} parts passed", verdict
    records = {(x["part"], x["figure"]): x for x in _records(folder, "measure") if "figure" in x}
    for title, value, bound, is_floor, form in GOALS:
        wanted = f"{'at least' if is_floor else 'at most'} {form.format(bound)}"
        try:
            found = value(records)
        except KeyError:
            yield title, wanted, "not measured"
            continue
        verdict = "pass" if (found >= bound if is_floor else found <= bound) else "FAIL"
        yield title, f"{form.format(found)}, {wanted}", "rehearsed" if is_rehearsal else verdict


def is_good(folder, is_rehearsal, stages):
    """Whether nothing failed in these stages."""
    return not any(
        verdict == "FAIL" and (title[6:] if title.startswith("stage ") else "measure") in stages
        for title, _, verdict in verdicts(folder, is_rehearsal)
    )


def text(folder, is_rehearsal, stages=STAGES):
    lines = ["A rehearsal on toys and a CPU: no figure says anything of a GPU."] * is_rehearsal
    for stage in stages:
        records = _records(folder, stage)
        for part in dict.fromkeys(each["part"] for each in records):
            lines += _part_lines(part, [each for each in records if each["part"] == part])
    lines += ["", *(f"{a:34}{b:30}{c}" for a, b, c in verdicts(folder, is_rehearsal))]
    return "\n".join(lines) + "\n"


def _part_lines(part, records):
    status = records[-1].get("status", "did not end")
    if part.startswith("warm-") and status == "passed":
        return
    tests = Counter(each["outcome"] for each in records if "test" in each)
    yield f"{part}: {status}" + "".join(f", {n} tests {outcome}" for outcome, n in tests.items())
    for each in records:
        if each.get("outcome") == "failed":
            yield f"    failed: {each['test']}"
        elif "figure" in each:
            fields = [(key, x) for key, x in list(each.items())[2:] if not isinstance(x, list)]
            words = [
                f"{key} {x:.5g}" if isinstance(x, float) else f"{key} {x}" for key, x in fields
            ]
            yield from [f"    {each['figure']}: {', '.join(words)}"] * bool(words)
