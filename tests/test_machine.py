import os
import subprocess
import sys

import pytest

from stoker.machine import Memory, address_space_limits, is_in_memory, memory, usable_cores
from tests.support.checkpoints import random_model, save

GIB = 1 << 30
MEMINFO = f"MemTotal: {64 << 20} kB\nMemAvailable: {48 << 20} kB\n"
VERSION_2 = {
    "proc/meminfo": MEMINFO,
    "proc/self/cgroup": "0::/pod/box\n",
    "proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/box/memory.max": "max",
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        return tmp_path

    return write


def test_no_limits(root):
    assert usable_cores(root(VERSION_2)) == 8
    assert memory(root(VERSION_2)) == Memory(64 * GIB, 48 * GIB)


def test_two_hardware_threads_are_one_core(root):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    assert usable_cores(root({name.format(i): f"{i % 4},{i % 4 + 4}" for i in range(8)})) == 4


@pytest.mark.parametrize(("quota", "cores"), [(350_000, 3), (50_000, 1), (2_000_000, 8)])
def test_an_ancestors_quota_is_rounded_down(root, quota, cores):
    assert usable_cores(root(VERSION_2 | {"sys/fs/cgroup/pod/cpu.max": f"{quota} 100000"})) == cores


def test_an_ancestors_memory_limit_counts_file_cache_as_free(root):
    limits = {
        "sys/fs/cgroup/pod/memory.max": 8 * GIB,
        "sys/fs/cgroup/pod/memory.current": 5 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
    }
    assert memory(root(VERSION_2 | limits)) == Memory(8 * GIB, 6 * GIB)


def test_version_1_in_a_container_that_sees_only_its_own_group(root):
    files = {
        "proc/meminfo": MEMINFO,
        "proc/self/cgroup": "4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab\n",
        "proc/self/mountinfo": "1 0 0:1 /docker/ab /cg/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 /docker/ab /cg/memory ro - cgroup cgroup rw,memory\n",
        "cg/cpu/cpu.cfs_quota_us": 200_000,
        "cg/cpu/cpu.cfs_period_us": 100_000,
        "cg/memory/memory.limit_in_bytes": 4 * GIB,
        "cg/memory/memory.usage_in_bytes": GIB,
    }
    assert usable_cores(root(files)) == 2
    assert memory(root(files)) == Memory(4 * GIB, 3 * GIB)


def test_a_system_that_never_overcommits(root):
    files = {"proc/meminfo": f"CommitLimit: {8 << 20} kB\nCommitted_AS: {3 << 20} kB\n"}
    assert not any(each.is_shared for each in address_space_limits(root(files)))
    *_, found = address_space_limits(root({"proc/sys/vm/overcommit_memory": "2\n"}))
    assert found == (8 * GIB, 5 * GIB, "vm.overcommit_memory=2", True)


@pytest.mark.parametrize("flag", ["-v", pytest.param("-d", marks=pytest.mark.slow)])
def test_the_default_cache_fits_in_a_ulimit(tmp_path, flag):
    save(random_model("llama", max_position_embeddings=1 << 17), tmp_path)
    script = (
        "import sys, stoker; llm = stoker.LLM(sys.argv[1], dtype='float32', threads=1);"
        "print(len(llm.generate('a', stoker.SamplingParams(max_tokens=1))))"
    )
    limited = ["sh", "-c", f'ulimit {flag} {1 << 20} && exec "$@"', "sh", sys.executable]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each of which maps its own buffers
    run = subprocess.run(
        [*limited, "-c", script, tmp_path], env=env, capture_output=True, text=True
    )
    assert run.stdout == "1\n" and f"`ulimit {flag}` leaves" in run.stderr, run.stderr


@pytest.mark.parametrize(("kind", "expected"), [("tmpfs", True), ("ext4", False)])
def test_a_tmpfs_is_no_disk(root, tmp_path, kind, expected):
    device = tmp_path.stat().st_dev
    mounts = f"1 0 {os.major(device)}:{os.minor(device)} / / rw - {kind} none rw\n"
    mounts += "2 1 999:9 / /dev/shm rw - tmpfs none rw\n"
    assert is_in_memory(tmp_path, root({"proc/self/mountinfo": mounts})) == expected
