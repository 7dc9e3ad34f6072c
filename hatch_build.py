"""Builds the kernel library with the wheel. `python hatch_build.py` rebuilds it in place.

The library has a C interface and needs only libc, so one wheel serves every Python. `CXX` picks
the compiler, `CXXFLAGS` adds flags, and where no compiler is fit for the job, ziglang is fetched.
"""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BACKEND = Path("src/stoker/backends/cpu")
LIBRARY = BACKEND / "libstoker.so"
ZIGLANG = "ziglang==0.17.1"

FLAGS = [
    *("-std=c++20", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
    *("-fno-exceptions", "-fno-rtti"),  # so that the C++ runtime is not needed
    "-ffp-contract=off",  # the same bits wherever a function is inlined
    "-fno-math-errno",
]
INSTRUCTION_SETS: dict[str, str] = {"portable": ""}
if platform.machine() == "x86_64":
    AVX2 = "-mavx2 -mfma -mf16c -mprfchw"
    AVX512 = f"{AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -DSTOKER_AVX512"
    INSTRUCTION_SETS |= {
        "avx2": f"{AVX2} -DSTOKER_AVX2",
        "avx_vnni": f"{AVX2} -mavxvnni -DSTOKER_AVX2 -DSTOKER_VNNI",
        "avx512": AVX512,
        "avx512_vnni": f"{AVX512} -mavx512vnni -DSTOKER_VNNI",
        "avx512_bf16": f"{AVX512} -mavx512vnni -mavx512bf16 -DSTOKER_VNNI -DSTOKER_BF16",
    }


def system_compiler(root: Path) -> list[str] | None:
    """The system's compiler, if it exists and understands the most demanding of our sources."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    source = root / BACKEND / "kernels/program.cpp"
    flags = kernel_flags(list(INSTRUCTION_SETS)[-1])
    flags += [flag for line in INSTRUCTION_SETS.values() for flag in line.split() if "-m" in flag]
    try:
        run([*compiler, *FLAGS, *flags, "-fsyntax-only", source])
    except (OSError, RuntimeError):
        return None
    return compiler


def zig(language: str) -> list[str]:
    """Without a target, zig would build for this very processor."""
    machine = platform.machine().replace("arm64", "aarch64")
    system = "linux-gnu.2.17" if platform.libc_ver()[0] == "glibc" else "linux-musl"
    target = f"{machine}-{'macos.12.0' if sys.platform == 'darwin' else system}"
    return [sys.executable, "-m", "ziglang", language, "-target", target]


def kernel_flags(name: str) -> list[str]:
    return [*INSTRUCTION_SETS[name].split(), f"-DSTOKER_KERNELS={name}"]


def run(command: list[Any]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{result.stderr}")
    sys.stderr.write(result.stderr)


def build(root: Path) -> None:
    system = system_compiler(root)
    compiler = system or zig("c++")
    linker = system or zig("cc")
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    units = [("program.cpp", kernel_flags(name)) for name in INSTRUCTION_SETS]
    units += [("team.cpp", []), ("library.cpp", [])]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [Path(folder, f"{number}.o") for number in range(len(units))]
        commands = [
            [*compiler, *FLAGS, *flags, *extra, "-c", root / BACKEND / "kernels" / name, "-o", out]
            for (name, flags), out in zip(units, objects, strict=True)
        ]
        list(pool.map(run, commands))
        # A running server has the old file mapped: replace it, never write into it.
        fresh = root / LIBRARY.with_name(f"{os.getpid()}.so")
        run([*linker, "-shared", *extra, *objects, "-lm", "-lpthread", "-o", fresh])
        fresh.replace(root / LIBRARY)


class KernelHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        return [] if system_compiler(Path(self.root)) else [ZIGLANG]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build(Path(self.root))
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(LIBRARY.as_posix())
        build_data.update(pure_python=False, tag=f"py3-none-{system}")


if __name__ == "__main__":
    build(Path(__file__).parent)
