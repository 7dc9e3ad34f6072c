import os
import shlex
import subprocess
from pathlib import Path

import pytest

from stoker.backends.cpu import library
from tests.support.running import EMULATED

KERNELS = Path(__file__).parent.parent / "src/stoker/backends/cpu/kernels"
EMULATION = Path(__file__).parent / "backends/emulated_avx512"


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    """The AVX-512 kernels, with their tile shapes and rounding, in plain instructions."""
    path = tmp_path_factory.mktemp("emulated") / "libstoker.so"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    try:
        probe = [*compiler, "-std=c++20", "-fsyntax-only", "-w", "-x", "c++"]
        subprocess.run([*probe, EMULATION / "immintrin.h"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("emulating AVX-512 needs a C++20 compiler with _Float16")
    flags = "-std=c++20 -O1 -march=native -ffp-contract=off -fPIC -w -Wno-psabi"
    flags += " -DSTOKER_AVX512_BF16 -DSTOKER_KERNELS=portable"
    program = path.with_name("program.o")
    compile_program = [f"-I{EMULATION}", "-c", KERNELS / "program.cpp", "-o", program]
    subprocess.run([*compiler, *flags.split(), *compile_program], check=True)
    rest = [KERNELS / "team.cpp", KERNELS / "library.cpp", EMULATION / "others.cpp"]
    link = [f"-I{KERNELS}", "-shared", program, *rest, "-o", path]
    subprocess.run([*compiler, *flags.split(), *link], check=True)
    return path


@pytest.fixture
def kernels(request, monkeypatch):
    """The settings that select a set of kernels. Parametrise it indirectly."""
    if request.param == "torch":
        return {"backend": "torch"}
    if request.param == EMULATED:
        monkeypatch.setattr(library, "LIBRARY", request.getfixturevalue("emulated_library"))
        return {"isa": "portable"}
    return {"isa": request.param}
