"""`stoker doctor` alone: what a bug report needs to say about the machine."""

from __future__ import annotations

import os
import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from stoker import __version__, machine
from stoker.backends.torch.selftest import fallbacks, suite
from stoker.backends.torch.selftest.child import Outcome
from stoker.backends.torch.selftest.fallbacks import DRIVER, hint
from stoker.checkpoint.hub import default_cache
from stoker.cli.doctor.probes import PROBES, probe
from stoker.cli.doctor.report import Report

_VARIABLES = re.compile(
    r"(STOKER|VLLM|SGLANG|HF|HUGGINGFACE|CUDA|TRITON|OMP|OPENBLAS)_.*|LD_LIBRARY_PATH|LD_PRELOAD"
)
_SECRET = re.compile("TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL|AUTH")


def check_environment() -> Report:
    """Reports on the machine, the packages and the GPU, with what fails to load."""
    with ThreadPoolExecutor(len(PROBES)) as pool:
        outcomes = dict(zip(PROBES, pool.map(probe, PROBES), strict=True))
    memory, cores = machine.memory(), machine.usable_cores()
    rows = {
        "stoker": f"{__version__} in {Path(machine.__file__).parent}",
        "python": f"{platform.python_version()} at {sys.executable}",
        "system": platform.platform(),
        "processor": f"{_processor()}; {cores} usable core{'s' * (cores > 1)}",
        "memory": f"{machine.describe_bytes(memory.available)} available, "
        f"of {machine.describe_bytes(memory.total)}",
        "hub cache": str(default_cache()),
    }
    packages, variables = _packages(), _variables()
    report = Report()
    report.facts = {label.replace(" ", "_"): text for label, text in rows.items()} | {
        "probes": {name: outcome._asdict() for name, outcome in outcomes.items()},
        "packages": packages,
        "variables": variables,
        "gpu": None,
    }
    for name, outcome in outcomes.items():
        rows[name] = outcome.detail
        if outcome.status not in ("works", "absent"):
            rows[name] = f"{outcome.status}: see below"
            report.problems.append(explain(name, outcome, _version(name)))
    if machine.has_gpu() and outcomes["torch"].status in ("works", "absent"):
        _check_gpu(report, rows)
    report.problems += (
        f"stoker needs the package {name}, which is not installed: reinstall stoker."
        for name, version in packages.items()
        if version is None
    )
    report.rows = rows | {
        "packages": ", ".join(f"{name} {found or 'missing'}" for name, found in packages.items()),
        "variables": " ".join(f"{name}={value}" for name, value in variables.items()) or "none",
    }
    return report


def explain(name: str, outcome: Outcome, version: str | None) -> str:
    """The problem and the fix for a failed probe. `version` is the installed package's."""
    if name == "kernels":
        subject, reinstall = "The kernels", "reinstall stoker"
    elif name == "CUDA driver":
        subject, reinstall = "The CUDA driver", DRIVER
    else:
        subject = f"{name} {version}" if version else name
        requirement = f"{name}=={version}" if version else name
        reinstall = f"run `pip install --force-reinstall {requirement}` with the index it came from"
    detail = outcome.detail.rstrip(".")
    aside = "" if name == "kernels" else " stoker's cpu backend works without it."
    return f"{subject} cannot be loaded ({detail}). {hint(outcome, reinstall)}{aside}"


def _check_gpu(report: Report, rows: dict[str, str]) -> None:
    """Runs the self-test afresh, so that the next start does not go by an old result either."""
    suite.forget()
    outcomes = suite.run(suite.Setup("cuda:0"), suite.CHECKS, identify=None)
    failures = {check: each for check, each in outcomes.items() if each.status != "works"}
    report.facts["gpu"] = {check: outcome._asdict() for check, outcome in outcomes.items()}
    rows["GPU"] = "fails: see below"
    if "torch" not in failures:
        passed = f"{len(outcomes) - len(failures)} of {len(suite.CHECKS)} checks passed"
        rows["GPU"] = f"{outcomes['torch'].detail}; {passed}"
    for check, outcome in failures.items():
        report.problems.append("{}. {}".format(*fallbacks.describe([check], outcome)))


def _processor() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _packages() -> dict[str, str | None]:
    """The versions of the packages that stoker needs, and of the installed CUDA wheels."""
    required: list[str] = []
    with suppress(metadata.PackageNotFoundError):
        required = [line for line in metadata.requires("stoker") or () if ";" not in line]
    names = [re.split(r"[^\w.-]", line)[0] for line in required]
    installed = (each.metadata["Name"] or "" for each in metadata.distributions())
    names += sorted(name for name in installed if name.startswith("nvidia"))
    return {name: _version(name) for name in names}


def _variables() -> dict[str, str]:
    """The relevant environment variables, less keys and passwords, as reports get posted."""
    return {
        name: "(hidden)" if _SECRET.search(name) else re.sub(r"(?<=//).*@|(?<=\?).*", "...", value)
        for name, value in sorted(os.environ.items())
        if _VARIABLES.fullmatch(name)
    }
