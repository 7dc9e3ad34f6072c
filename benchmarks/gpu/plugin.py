"""A plugin of pytest that notes each test's outcome, and lets none spoil the ones after it.

A worker ends if its test hangs or leaves the CUDA context broken, and xdist starts another.
"""

import faulthandler
import os
import sys

import pytest

from benchmarks.gpu.harness import note

TEST_SECONDS = 240
_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[_STDERR] = os.dup(sys.__stderr__.fileno())  # which a test's capture replaces


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    faulthandler.dump_traceback_later(TEST_SECONDS, exit=True, file=item.config.stash[_STDERR])
    result = yield
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # for the other workers
        except RuntimeError:
            os._exit(1)
    faulthandler.cancel_dump_traceback_later()
    return result


def pytest_runtest_logreport(report):
    """With its cause at once, as pytest's own summary is lost if the part runs out of time."""
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        cause = {"cause": report.longreprtext[-3000:]} if report.failed else {}
        note(test=report.nodeid, outcome=report.outcome, took=round(report.duration, 2), **cause)
