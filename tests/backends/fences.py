"""Lets the sanitizers see into the mapped memory. `.ci/sanitize` has every process import this.

To AddressSanitizer a mapping is one object. So this forbids a margin around each region, a gap
after each weight and each row of activations, and every KV page and state slot but those of
the step at hand. `Carver` does the same for scratch. ThreadSanitizer goes by addresses, so ranks
that are threads get one mapping of their mailboxes.
"""

import ctypes
import os
import weakref

from stoker.backends.cpu.activations import Activations
from stoker.backends.cpu.exchanges import Mailboxes
from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import LIBRARY
from stoker.backends.cpu.memory import CACHE_LINE, Arena, Region
from stoker.backends.cpu.runner import CpuRunner
from stoker.contracts.cache import NO_PAGE, NO_SLOT

GAP = 256  # bytes: more than a vector or a strip of floats
MARGIN = 1 << 16  # whole pages of the system's
LARGEST = 256 << 20  # of a region with fences, whose shadow takes an eighth as much memory

runtime = ctypes.CDLL(None)


def forbid(address, size):
    runtime["__asan_poison_memory_region"](ctypes.c_size_t(address), ctypes.c_size_t(size))


def allow(address, size):
    runtime["__asan_unpoison_memory_region"](ctypes.c_size_t(address), ctypes.c_size_t(size))


def around(owner, name):
    """Replaces a method by a function that is handed the original first."""
    original = getattr(owner, name)

    def replace(wrapper):
        setattr(owner, name, lambda *args, **named: wrapper(original, *args, **named))

    return replace


def fence_regions():
    @around(Region, "__init__")
    def _(initialise, region, contents):
        initialise(region, contents)
        if isinstance(contents.base, memoryview) and contents.size <= 2 * LARGEST:
            # The next mapping at this address would inherit the fences.
            weakref.finalize(contents.base.obj, allow, region.address, contents.size).atexit = False

    @around(Region, "zeros")
    def _(zeros, size):
        if size > LARGEST:
            return zeros(size)
        whole = zeros(size + 2 * MARGIN)
        forbid(whole.address, MARGIN)
        forbid(whole.address + MARGIN + size, MARGIN)
        return Region(whole.bytes[MARGIN:-MARGIN])


def fence_buffers():
    @around(Arena, "take")
    def _(take, arena, size):
        start = take(arena, size + GAP)
        if arena.address:  # or it only measures
            forbid(start + size, arena.address + arena.size - start - size)
        return start

    @around(Activations, "buffer")
    def _(give, activations, width, height):
        buffer = give(activations, width + GAP // 4, height)
        if activations.arena.address:
            for row in range(activations.most_rows(height)):
                forbid(buffer.address + 4 * buffer.stride * (row + 1) - GAP, GAP)
        return buffer


def pages_used(span):
    return {page for table in span.page_tables for page in table} - {NO_PAGE}


def slots_used(span):
    return {span.state_slot, *(slot for _, slot in span.state_writes)} - {NO_SLOT}


def fence_caches():
    @around(CpuExecutable, "load")
    def _(load, executable, *args, **named):
        runner = load(executable, *args, **named)
        pools = [
            (runner._regions[2], executable.pages.page_bytes, CACHE_LINE, pages_used),
            (runner._regions[3], executable.pages.slot_bytes, 0, slots_used),
        ]  # a page ends in a skew, which holds nothing
        runner.fenced = [each for each in pools if 0 < len(each[0].bytes) <= LARGEST]
        if runner.head:  # whose cache is one more layer in the same pages
            runner.head.fenced = runner.fenced
        for pool, *_ in runner.fenced:
            forbid(pool.address, len(pool.bytes))
        return runner

    def extents_of(runner, batch):
        return [
            (pool.address + number * size, size - skew)
            for pool, size, skew, used in runner.fenced
            for span in batch
            for number in used(span)
        ]

    @around(CpuRunner, "slices")
    def _(slices, runner, span):
        for extent in extents_of(runner, [span]):
            allow(*extent)
        return slices(runner, span)

    @around(CpuRunner, "submit")
    def _(submit, runner, batch):
        for extent in (extents := extents_of(runner, batch)):
            allow(*extent)
        submit(runner, batch)
        for extent in extents:
            forbid(*extent)


def share_mailboxes():
    regions = weakref.WeakValueDictionary()

    @around(Mailboxes, "__init__")
    def _(initialise, mailboxes, descriptor, *place):
        initialise(mailboxes, descriptor, *place)
        mailboxes.region = regions.setdefault(os.fstat(descriptor).st_ino, mailboxes.region)


assert b"san_" in LIBRARY.read_bytes(), f"{LIBRARY} was built without a sanitizer."
if hasattr(runtime, "__asan_init"):
    fence_regions()
    fence_buffers()
    fence_caches()
share_mailboxes()
