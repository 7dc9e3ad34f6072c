"""The thread pool, in a process that forks, runs out of threads or loses its cores."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stoker.backends.cpu import executable
from stoker.backends.cpu.library import Kernels, ThreadPool, new_program, supported_instruction_sets
from tests.backends import comparison
from tests.server.harness import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PREAMBLE = """
import os, resource, signal, warnings
from stoker.backends.cpu.library import Kernels, ThreadPool, new_program
from stoker.errors import StokerError

warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
kernels, program = Kernels("portable"), new_program([])
"""


def run_script(script):
    command = [sys.executable, "-u", "-c", PREAMBLE + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_its_threads_leave_signals_to_python_but_take_their_own_faults():
    script = """
first = ThreadPool(kernels, 2)  # beside which ThreadSanitizer starts a thread of its own
before = set(os.listdir("/proc/self/task"))
thread_pool = ThreadPool(kernels, 2)
thread_pool.run(program)
[thread] = set(os.listdir("/proc/self/task")) - before
with open(f"/proc/self/task/{thread}/status") as status:
    blocked = int(status.read().split("SigBlk:")[1].split()[0], 16)
for name in "SIGINT SIGTERM SIGBUS SIGSEGV SIGILL SIGFPE".split():
    if blocked >> (getattr(signal, name) - 1) & 1:
        print(name)
"""
    assert run_script(script) == ["SIGINT", "SIGTERM"]


def test_a_fork_neither_waits_for_its_parents_threads_nor_harms_them():
    script = """
thread_pool = ThreadPool(kernels, 3)
thread_pool.run(program)
if os.fork() == 0:
    signal.alarm(100)
    del thread_pool
    os._exit(0)
print(os.wait()[1])
thread_pool.run(program)
thread_pool.close()
"""
    assert run_script(script) == ["0"]


def test_threads_that_cannot_all_start_are_all_given_back():
    """Each thread's stack takes a GiB of address space, and there is room for three."""
    script = """
import ctypes
libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 30))
libc.pthread_setattr_default_np(attributes)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, [used + (7 << 29)] * 2)
try:
    ThreadPool(kernels, 8)
except StokerError as error:
    print(error)
ThreadPool(kernels, 4).run(program)
print("ran")
"""
    assert run_script(script) == ["The system refused to start 8 threads: lower --threads.", "ran"]


@pytest.mark.parametrize("threads", [3, 7])
def test_threads_that_are_moved_onto_one_core_give_the_same_bits(threads, monkeypatch):
    """Seven are more than a thread has neighbours to help."""
    cpus, isa = os.sched_getaffinity(0), supported_instruction_sets()[0]
    expected, _ = comparison.outputs(isa, "bfloat16", (comparison.TOKENS,), 1)
    moved = []

    def crowded_pool(kernels, size, is_shared):
        before = set(Path("/proc/self/task").iterdir())
        thread_pool = ThreadPool(kernels, size)
        moved.extend(set(Path("/proc/self/task").iterdir()) - before)
        for thread in [0, *(int(task.name) for task in moved)]:
            os.sched_setaffinity(thread, {min(cpus)})
        return thread_pool

    monkeypatch.setattr(executable, "ThreadPool", crowded_pool)
    try:
        logprobs, _ = comparison.outputs(isa, "bfloat16", (90, 1), threads)
    finally:
        os.sched_setaffinity(0, cpus)
    assert len(moved) >= threads - 1
    assert logprobs.tobytes() == expected.tobytes()


def test_shared_pools_have_one_set_of_threads_until_the_last_is_closed():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    before, kernels = threads(), Kernels("portable")
    first, second = (ThreadPool(kernels, 5, is_shared=True) for _ in range(2))
    started = threads() - before
    assert len(started) == 4
    first.close()
    second.run(new_program([]))
    second.close()
    until(lambda: not started & threads())
