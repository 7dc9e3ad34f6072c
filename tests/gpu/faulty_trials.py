"""Stands in for the self-test's trials, in the child. The JSON in FAULTS maps checks to faults.

With REAL set, the faults are put into the real kernels, which the real trials must then find.
"""

import json
import os
import signal
import subprocess
import time
from importlib import import_module
from pathlib import Path

FAULTS = json.loads(os.environ.get("FAULTS", "{}"))


def suffer(fault):
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    elif fault == "hang":
        time.sleep(60)
    elif fault == "compile":  # as Triton does it
        if "CC" not in os.environ:
            raise RuntimeError("Failed to find C compiler. Please specify via CC")
        subprocess.check_call([os.environ["CC"], "--version"], stdout=subprocess.DEVNULL)
    elif fault:
        raise RuntimeError(fault)


def attempt(check, *setup):
    with Path(os.environ["ATTEMPTS"]).open("a") as attempts:
        print(check, file=attempts)
    if "REAL" not in os.environ:
        suffer(FAULTS.get(check))
        return os.environ.get("GPU", "a GPU")
    trials = import_module("stoker.backends.torch.trials")
    if check in FAULTS:
        trials.kernel = lambda name: lambda *_, **__: suffer(FAULTS[name])
    return trials.attempt(check, *setup)
