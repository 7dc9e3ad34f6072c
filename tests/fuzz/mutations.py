"""The fuzzer's inputs without the fuzzer: seeded, and blind to coverage."""

import re
from pathlib import Path

TARGETS = sorted(path.stem for path in Path(__file__).with_name("targets").glob("*.py"))
ATOM = re.compile(rb'"[^"]*"|[\w.-]+')  # swapping one of these tends to leave the syntax whole


def mutated(random, seeds, words):
    data = bytearray(random.choice(seeds))
    for _ in range(random.randint(1, 3)):
        start = random.randint(0, len(data))
        end = start + random.choice([0, 1, 1, 4, 16, 256])
        other = random.choice(seeds)
        match random.randrange(6):
            case 0:
                del data[start:end]
            case 1:
                data[start:end] = random.randbytes(random.randint(1, 4))
            case 2:
                data[start:end] = other[random.randint(0, len(other)) :][:64]
            case 3:
                data[start:start] = random.choice(words)
            case _:
                spans = [found.span() for found in ATOM.finditer(data)] or [(start, end)]
                data[slice(*random.choice(spans))] = random.choice(words)
    return bytes(data)
