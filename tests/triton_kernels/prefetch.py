"""Reads from a compiled attention kernel how far ahead it fetches keys and values."""

import re


def blocks_ahead(compiled):
    """In its worst loop: how many later blocks are on their way while it multiplies one."""
    code = compiled.asm["ttgir"]
    loops = re.findall(r"^( +)\S[^\n]* scf\.for (.*?)^\1\}", code, re.DOTALL | re.MULTILINE)
    return min(_ahead(body, code) for _, body in loops)


def _ahead(loop, code):
    if "async_commit_group" in loop:  # a wait leaves so many of the latest copies under way
        pending = map(int, re.findall(r"async_wait .*num = (\d+)", loop))
        return min(pending) // loop.count("async_commit_group")
    # AMD's loads go through registers, into a ring of buffers from which later turns multiply.
    rings = re.findall(r"local_alloc +: \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x", code)
    return min(map(int, rings), default=1) - 1 if "local_store" in loop else 0
