"""A detector of the Gumbel watermark, in numpy."""

import numpy as np

WORD = 0xFFFFFFFF


def philox(counter, key):
    """Philox4x32-10 of four words, or of four arrays of them."""
    a, b, c, d = (np.asarray(word, np.int64).astype(object) for word in counter)
    for step in range(10):
        low, high = key + step * 0x9E3779B9 & WORD, (key >> 32) + step * 0xBB67AE85 & WORD
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second & WORD, first >> 32 ^ d ^ high, first & WORD
    return [a, b, c, d]


def detector_numbers(key, context, tokens):
    """For each of an array of tokens after `context`, a number between 0 and 1."""
    state = [int.from_bytes(b"WMCX", "big"), len(context), 0, 0]
    for at in range(0, len(context), 4):
        block = context[at : at + 4]
        block += [WORD - place for place in range(len(block), 4)]
        state = philox([x ^ y for x, y in zip(state, block, strict=True)], key ^ at)
    key ^= int.from_bytes(b"WMTK", "big") << 32 | state[3]
    words = np.array(philox([tokens // 4, *state[:3]], key), np.int64)
    return ((words[tokens % 4, np.arange(len(tokens))] >> 8) + 1) / (2**24 + 1)


def z_score(key, tokens, width=4):
    """By how many standard deviations the text's score is above that of an unmarked one."""
    after = {}
    for at in range(width, len(tokens)):
        after.setdefault(tuple(tokens[at - width : at]), tokens[at])
    numbers = [detector_numbers(key, list(x), np.array([token])) for x, token in after.items()]
    return (-np.log1p(-np.array(numbers)) - 1).sum() / len(after) ** 0.5
