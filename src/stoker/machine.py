"""How many cores and how much memory this process may really use, and whether there is a GPU."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # for glibc's `mallopt`


class Memory(NamedTuple):
    """The bytes of a machine or of a GPU."""

    total: int
    available: int
    dedicated: bool = False  # a GPU's own, which no system and no file cache needs a share of


class AddressSpaceLimit(NamedTuple):
    """A limit on address space, which counts from when it is mapped, even if never written."""

    total: int
    available: int
    source: str  # the setting, as a user knows it
    is_shared: bool = False  # by all processes. Otherwise each has as much.


def usable_cores(root: Path = ROOT) -> int:
    """The least of the physical cores in our affinity mask and the cgroup quota, rounded down.

    Threads wait for each other many times a step, so one thread too many slows them all.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    topology = root / "sys/devices/system/cpu"
    cores = {
        _text(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    limits = [len(cores)]
    for folder in _cgroups(root, "cpu"):
        version_1 = [_text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _text(folder / "cpu.max").split() or version_1
        if quota.isdigit():
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


def memory(root: Path = ROOT) -> Memory:
    """The host memory within every cgroup above us. The file cache counts as available."""
    info = _table(root / "proc/meminfo")
    if "MemAvailable:" in info:
        total, available = info["MemTotal:"] * 1024, info["MemAvailable:"] * 1024
    else:
        total = available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroups(root, "memory"):
        limit = _text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")
        if not limit.isdigit():
            continue
        used = _text(folder / "memory.current") or _text(folder / "memory.usage_in_bytes")
        stat = _table(folder / "memory.stat")
        files = sum(
            stat.get(f"total_{name}", stat.get(name, 0))
            for name in ("active_file", "inactive_file")
        )
        total = min(total, int(limit))
        available = min(available, int(limit) - max(0, int(used or 0) - files))
    return Memory(total, max(0, available))


def address_space_limits(root: Path = ROOT) -> list[AddressSpaceLimit]:
    """The limits on this process's address space. Usually there are none."""
    found = []
    for limit, key, source in [
        (resource.RLIMIT_AS, "VmSize:", "`ulimit -v`"),
        (resource.RLIMIT_DATA, "VmData:", "`ulimit -d`"),
    ]:
        if (total := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            used = _table(root / "proc/self/status").get(key, 0) * 1024
            found.append(AddressSpaceLimit(total, max(0, total - used), source))
    if _text(root / "proc/sys/vm/overcommit_memory") == "2":
        info = _table(root / "proc/meminfo")
        total, used = info["CommitLimit:"] * 1024, info["Committed_AS:"] * 1024
        found.append(AddressSpaceLimit(total, max(0, total - used), "vm.overcommit_memory=2", True))
    return found


def is_in_memory(path: Path, root: Path = ROOT) -> bool:
    """Whether a file's bytes would take memory, as on a tmpfs."""
    device = path.stat().st_dev
    mounts = (line.split() for line in _text(root / "proc/self/mountinfo").splitlines())
    number = f"{os.major(device)}:{os.minor(device)}"
    return any(fields[2] == number and fields[-3] in ("tmpfs", "ramfs") for fields in mounts)


def share_heaps() -> None:
    """Has threads share glibc's heaps, or each maps 64 MiB until no stack finds room."""
    import ctypes

    with suppress(AttributeError):  # other C libraries do no such thing
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 2)


def keep_heaps_small() -> None:
    """Or glibc learns to keep up to 64 MiB at the end of each thread's heap, even when trimmed."""
    import ctypes

    with suppress(AttributeError):
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 2 << 20)


def trim_heap(*, collect: bool = True) -> None:
    """Has glibc give what is free back to the system. `collect` first frees the unreachable."""
    import ctypes
    import gc

    if collect:
        gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def has_gpu(root: Path = ROOT) -> bool:
    """Whether there seems to be a GPU from NVIDIA or AMD. Asking torch would take seconds."""
    hidden = (os.environ.get(f"{name}_VISIBLE_DEVICES") for name in ("CUDA", "HIP"))
    if any(value in ("", "-1") for value in hidden):
        return False
    signs = ("dev/nvidiactl", "dev/kfd", "usr/lib/wsl/lib/libcuda.so.1")
    return any((root / sign).exists() for sign in signs)


def describe_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:,.{2 if unit == 'GiB' else 0}f} {unit}"
    return f"{count / 1024:.0f} KiB"


def describe_count(count: int) -> str:
    """Of parameters."""
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our cgroup and of its ancestors, in version 1 and version 2."""
    paths = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _text(root / "proc/self/mountinfo").splitlines():
        fields = line.split()
        subtree, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        ours = paths[kind]
        below = ours.relative_to(subtree) if ours.is_relative_to(subtree) else Path()
        for folder in (below, *below.parents):
            yield root / mount_point.lstrip("/") / folder


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _table(path: Path) -> dict[str, int]:
    rows = map(str.split, _text(path).splitlines())
    return {words[0]: int(words[1]) for words in rows if words[1:] and words[1].isdecimal()}
