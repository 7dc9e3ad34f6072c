"""Builds the kernel library with the wheel. `python hatch_build.py` rebuilds it in place.

The library has a C interface and needs only libc, so one wheel serves every Python. `CXX` picks
the compiler, `CXXFLAGS` adds flags, and where no compiler is fit for the job, ziglang is fetched.
`python hatch_build.py aarch64-linux-gnu.2.17` builds for another target, named as zig names it.
`STOKER_WHEEL_PLATFORM` asks for a wheel to publish, which zig builds on any machine.
"""

from __future__ import annotations

import os
import platform
import runpy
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
ABI = BACKEND / "abi.py"  # generated, and committed so that a tree imports before it is built
ZIGLANG = "ziglang==0.17.1"
# A wheel's platform tag, and the zig target that keeps its promise.
PUBLISHED = {
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "macosx_12_0_arm64": "aarch64-macos.12.0",
}

FLAGS = [
    *("-std=c++20", "-O2", "-g0", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
    *("-fno-exceptions", "-fno-rtti"),  # so that the C++ runtime is not needed
    "-ffp-contract=off",  # the same bits wherever a function is inlined
    "-fno-math-errno",
]
AVX2 = "-mavx2 -mfma -mf16c -mprfchw"
AVX512 = f"{AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -DSTOKER_AVX512"
DOTPROD = "-DSTOKER_NEON -DSTOKER_DOTPROD -march=armv8.2-a+dotprod"
INSTRUCTION_SETS = {
    "x86_64": {
        "avx2": f"{AVX2} -DSTOKER_AVX2",
        "avx_vnni": f"{AVX2} -mavxvnni -DSTOKER_AVX2 -DSTOKER_VNNI",
        "avx512": AVX512,
        "avx512_vnni": f"{AVX512} -mavx512vnni -DSTOKER_VNNI",
        "avx512_bf16": f"{AVX512} -mavx512vnni -mavx512bf16 -DSTOKER_VNNI -DSTOKER_BF16",
    },
    "aarch64": {
        "neon": "-DSTOKER_NEON",
        "neon_dotprod": DOTPROD,
        "neon_bf16": f"{DOTPROD}+i8mm+bf16 -DSTOKER_I8MM -DSTOKER_BF16",
    },
}


def own_target() -> str:
    machine = platform.machine().replace("arm64", "aarch64")
    system = "linux-gnu.2.17" if platform.libc_ver()[0] == "glibc" else "linux-musl"
    return f"{machine}-{'macos.12.0' if sys.platform == 'darwin' else system}"


def kernel_flags(target: str) -> list[list[str]]:
    """For each instruction set, the most demanding last."""
    sets = {"portable": "", **INSTRUCTION_SETS.get(target.partition("-")[0], {})}
    return [[*flags.split(), f"-DSTOKER_KERNELS={name}"] for name, flags in sets.items()]


def system_compiler(root: Path, target: str) -> list[str] | None:
    """The system's compiler, if it exists and understands the most demanding of our sources."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    source = root / BACKEND / "kernels/program.cpp"
    *others, last = kernel_flags(target)
    features = [flag for flags in others for flag in flags if flag.startswith("-m")]
    try:
        run([*compiler, *FLAGS, *features, *last, "-fsyntax-only", source])
    except (OSError, RuntimeError):
        return None
    return compiler


def zig(language: str, target: str) -> list[str]:
    """Without a target, zig would build for this very processor."""
    return [sys.executable, "-m", "ziglang", language, "-target", target]


def spelled_for_zig(flags: list[str]) -> list[str]:
    return [flag.replace("-march=armv8.2-a", "-mcpu=generic+v8_2a") for flag in flags]


def run(command: list[Any]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{result.stderr}")
    sys.stderr.write(result.stderr)


def write_abi(root: Path) -> str:
    """Brings `abi.py` in line with `abi.h`, and returns C++ that checks its layouts."""
    generator = runpy.run_path(str(root / "hatch_abi.py"))  # hatch does not put it on the path
    source = generator["python_source"]((root / BACKEND / "kernels/abi.h").read_text())
    if source != (root / ABI).read_text():
        (root / ABI).write_text(source)
    return str(generator["layout_checks"](source))


def build(root: Path, target: str, system: list[str] | None, library: Path) -> None:
    """With the `system` compiler, or else with zig."""
    compiler = system or zig("c++", target)
    linker = system or zig("cc", target)
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    units = [("program.cpp", f if system else spelled_for_zig(f)) for f in kernel_flags(target)]
    units += [("thread_pool.cpp", []), ("library.cpp", [])]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        (checks := Path(folder, "layout.cpp")).write_text(write_abi(root))
        units.append((str(checks), [f"-I{root / BACKEND / 'kernels'}"]))
        objects = [Path(folder, f"{number}.o") for number in range(len(units))]
        commands = [
            [*compiler, *FLAGS, *flags, *extra, "-c", root / BACKEND / "kernels" / name, "-o", out]
            for (name, flags), out in zip(units, objects, strict=True)
        ]
        list(pool.map(run, commands))
        # A running server has the old file mapped: replace it, never write into it.
        fresh = library.with_name(f"{os.getpid()}.so")
        run([*linker, "-shared", *extra, *objects, "-lm", "-lpthread", "-o", fresh])
        fresh.replace(library)


class KernelHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        _tag, _target, system = self._plan()
        return [] if system else [ZIGLANG]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        tag, target, system = self._plan()
        library = Path(self.root) / LIBRARY
        if version != "editable":  # a wheel may be for another machine, so leave the tree alone
            self._scratch = tempfile.TemporaryDirectory()
            library = Path(self._scratch.name, LIBRARY.name)
            build_data["force_include"][str(library)] = LIBRARY.relative_to("src").as_posix()
        build(Path(self.root), target, system, library)
        build_data.update(pure_python=False, tag=f"py3-none-{tag}")

    def _plan(self) -> tuple[str, str, list[str] | None]:
        """The wheel's platform tag, zig's target, and the system's compiler if it is to be used."""
        tag = os.environ.get("STOKER_WHEEL_PLATFORM")
        if not tag:
            tag = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            return tag, own_target(), system_compiler(Path(self.root), own_target())
        if tag not in PUBLISHED:
            raise ValueError(f"STOKER_WHEEL_PLATFORM must be one of {', '.join(PUBLISHED)}.")
        return tag, PUBLISHED[tag], None


def main() -> None:
    root, target = Path(__file__).parent, sys.argv[1] if sys.argv[1:] else own_target()
    build(root, target, system_compiler(root, target), root / LIBRARY)


if __name__ == "__main__":
    main()
