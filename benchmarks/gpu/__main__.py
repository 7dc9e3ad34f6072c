"""Checks and measures stoker on a GPU, offline, from a checkout in which nothing has been built.

    python -m benchmarks.gpu prepare            # where there is a network: fetches a few wheels
    python -m benchmarks.gpu check measure tune

Each stage ends within eight minutes. Run them in this order on one machine, as they share what
Triton has compiled. `--rehearse` runs every part on the CPU at toy sizes, to show that it works.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import harness, report, stages, wheels

ROOT = Path(__file__).resolve().parents[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="+", choices=["prepare", *stages.STAGES])
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-results", help="for the results")
    parser.add_argument("--only", default="", help="a regular expression for the names of parts")
    parser.add_argument("--seconds", type=float, default=465, help="for each stage")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--python-version", default="3.12", help="of the GPU's machine, to prepare")
    args = parser.parse_args()
    if "prepare" in args.stages:
        wheels.download(ROOT, args.python_version)
    names, folder = [name for name in args.stages if name != "prepare"], args.out.resolve()
    if not names:
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts are ended too
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        paths = [ROOT / "src", ROOT, *wheels.unpack(ROOT, scratch), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
        os.environ.update(HF_HUB_OFFLINE="1", STOKER_NO_UPDATE_CHECK="1", TMPDIR=scratch)
        os.environ.pop("TRITON_INTERPRET", None)
        if args.rehearse:
            os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        for name in names:
            stage = harness.Stage(name, folder, args.seconds)
            for at_once, parts in stages.phases(name, args.rehearse):
                stage.run([part for part in parts if re.search(args.only, part.name)], at_once)
            (folder / "report.txt").write_text(report.text(folder, args.rehearse))
    print(report.text(folder, args.rehearse, names))
    return not report.is_good(folder, args.rehearse, names)


if __name__ == "__main__":
    sys.exit(main())
