"""The native library: its instruction sets and its threads."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Sequence
from ctypes import addressof, byref, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from stoker.backends.cpu import abi, sources
from stoker.errors import StartError

LIBRARY = Path(__file__).with_name("libstoker.so")
_X86 = {
    "avx512_bf16": "AVX-512 BF16",
    "avx512_vnni": "AVX-512 VNNI",
    "avx512": "AVX-512",
    "avx_vnni": "AVX-VNNI",
    "avx2": "AVX2",
}
_ARM = {"neon_bf16": "NEON BF16", "neon_dotprod": "NEON DotProd", "neon": "NEON"}
# Those of this machine's architecture, fastest first.
INSTRUCTION_SETS = {
    **{"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}.get(os.uname().machine, {}),
    "portable": "portable C++",
}

# `Element`, by the names that dtypes and quantised codes have here.
ELEMENTS = abi.ELEMENT | {
    **dict.fromkeys(("4bit", "5bit", "6bit"), abi.ELEMENT["nibble"]),
    "float8_e4m3fn": abi.ELEMENT["e4m3"],
    "float8_e5m2": abi.ELEMENT["e5m2"],
}


def new_program(ops: Sequence[Any]) -> abi.Program:
    """A program without scratch. It keeps its ops alive, but not the memory they point to."""
    table = (abi.Op * len(ops))(*(abi.Op(abi.KIND_OF[type(op)], addressof(op)) for op in ops))
    program = abi.Program(addressof(table), len(ops))
    program.owned = (table, list(ops))
    return program


@functools.cache
def _open() -> ctypes.CDLL:
    is_checkout = sources.SOURCES.is_dir()
    fix = "run `python hatch_build.py` in the checkout" if is_checkout else "reinstall stoker"
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise StartError(f"The kernels cannot be loaded ({error}): {fix}.") from error
    if is_checkout and _built_from(library) != sources.checksum():
        raise StartError(f"{LIBRARY} was built from other sources than those beside it: {fix}.")
    for name, result, arguments in (
        ("stoker_kernels", c_void_p, [c_char_p]),
        ("stoker_start_thread_pool", c_void_p, [c_int]),
        ("stoker_stop_thread_pool", None, [c_void_p]),
        ("stoker_scratch_bytes", None, [c_void_p] * 4),
        ("stoker_run", None, [c_void_p] * 4),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _built_from(library: ctypes.CDLL) -> int | None:
    """The checksum of its sources. With any others, it would misread its arguments and crash."""
    is_stamped = hasattr(library, "stoker_checksum")
    return c_uint64.in_dll(library, "stoker_checksum").value if is_stamped else None


def supported_instruction_sets() -> list[str]:
    """The instruction sets that this processor has kernels for, fastest first."""
    return [name for name in INSTRUCTION_SETS if _open().stoker_kernels(name.encode())]


class Kernels:
    """One instruction set's build of the kernels."""

    def __init__(self, name: str) -> None:
        self.name, self.library = name, _open()
        self.handle = self.library.stoker_kernels(name.encode())
        # Whether bfloat16 weights are read in 12 bits. Narrow vectors would expand them too slowly.
        self.compresses = name.startswith("avx")
        self.has_fixed_point = name in ("avx2", "avx_vnni")  # as a product that outruns floats
        if not self.handle:
            raise StartError(
                f"This processor cannot run the {(_X86 | _ARM)[name]} kernels: "
                f"set --isa to auto, {' or '.join(supported_instruction_sets())}."
            )

    def scratch_bytes(self, program: Any, max_spans: int, max_tokens: int) -> Any:
        largest, result = abi.Step(max_spans, max_tokens), abi.Scratch()
        self.library.stoker_scratch_bytes(
            self.handle, byref(program), byref(largest), byref(result)
        )
        return result


class _Threads:
    """The native threads, which run one program at a time, and end with the last reference."""

    def __init__(self, size: int) -> None:
        self.handle, self.turn = _open().stoker_start_thread_pool(size), threading.Lock()
        if not self.handle:
            raise StartError(f"The system refused to start {size} threads: lower --threads.")
        # Not at exit, when a daemon thread may be in the middle of a step.
        weakref.finalize(self, _stop_threads, self.handle, os.getpid()).atexit = False


_shared: weakref.WeakValueDictionary[tuple[int, int], _Threads] = weakref.WeakValueDictionary()


class ThreadPool:
    """A pool of threads that runs programs. The calling thread is one of them."""

    def __init__(self, kernels: Kernels, size: int, *, is_shared: bool = False) -> None:
        """Pools of one size that are shared have the same threads, and take turns on them."""
        self.kernels, self.size = kernels, size
        key = (os.getpid(), size)
        if is_shared:
            self._threads = _shared.get(key) or _shared.setdefault(key, _Threads(size))
        else:
            self._threads = _Threads(size)

    def run(self, program: Any, step: Any = None) -> None:
        """Without the GIL."""
        threads = self._threads
        with threads.turn:
            self.kernels.library.stoker_run(
                self.kernels.handle, threads.handle, byref(program), byref(step or abi.Step())
            )

    def close(self) -> None:
        vars(self).pop("_threads", None)


def _stop_threads(handle: int, process_id: int) -> None:
    if os.getpid() == process_id:  # a fork would wait for ever for threads that it does not have
        _open().stoker_stop_thread_pool(handle)
