"""Our reading of a safetensors file, against the format's own library.

An input is a header, a line break and the data. The length in front is added here.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import safetensors
import safetensors.numpy

from stoker.checkpoint.safetensors import DTYPES, read_header


def seed(**arrays):
    content = safetensors.numpy.save(arrays, {"format": "pt"})
    end = 8 + int.from_bytes(content[:8], "little")
    return content[8:end] + b"\n" + content[end:]


SEEDS = [
    seed(a=np.arange(6, dtype=np.float16).reshape(2, 3), b=np.arange(3, dtype=np.int32)),
    seed(scalar=np.ones((), np.float32), empty=np.ones((0, 4), np.uint8), c=np.ones(4, bool)),
    seed(),
]
WORDS = [
    *(f'"{word}"'.encode() for word in (*DTYPES, "F4", "dtype", "shape", "data_offsets", "a")),
    *b'0 1 2 4 12 24 -1 -0 1.0 1e2 true null NaN [] {} ""'.split(),
    *b'"__metadata__" "\\ud800" [0,0] ,0'.split(),
    *(str(2**bits).encode() for bits in (31, 32, 59, 63, 64)),
]
ROUNDS = 2000


def run(data):
    text, _, values = data.partition(b"\n")
    content = len(text).to_bytes(8, "little") + text + values
    origin = SimpleNamespace(name="it", fix="", peek=lambda count: (content[:count], len(content)))
    header = read_header(Path("it"), origin)
    try:
        theirs = dict(safetensors.deserialize(content))
    except safetensors.SafetensorError:
        theirs = None
    if header.problem:
        assert theirs is None or is_beyond_us(text), header.problem
        return

    ours = {}
    for name, stored in header.tensors.items():
        array = np.frombuffer(content, stored.storage, math.prod(stored.shape), stored.offset)
        ours[name] = stored.dtype, array.reshape(stored.shape).shape, array.tobytes()
    if theirs is None:  # then only for something that says nothing about the tensors
        theirs = dict(safetensors.deserialize(tidied(text) + values))
        ours = {ascii(name): tensor for name, tensor in ours.items()}
    assert ours == {
        name: (DTYPES[tensor["dtype"]][0], tuple(tensor["shape"]), bytes(tensor["data"]))
        for name, tensor in theirs.items()
    }


def is_beyond_us(text):
    """Types and shapes that numpy lacks, and lists that the library takes for objects."""
    return any(
        isinstance(entry, list)
        or str(entry["dtype"]) not in DTYPES
        or len(entry["shape"]) > 32
        or math.prod(filter(None, entry["shape"])) >= 2**60
        for name, entry in json.loads(text).items()
        if name != "__metadata__"
    )


def tidied(text):
    """Without metadata, unknown or repeated keys, and what only Python takes for JSON."""
    entries = {
        ascii(name): {key: entry[key] for key in ("dtype", "shape", "data_offsets")}
        for name, entry in json.loads(text).items()
        if name != "__metadata__"
    }
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text
