"""Stop strings against a search of the whole text."""

import random

import pytest

from stoker.text.detokenizer import StopStrings


def word(rng, shortest, longest):
    return "".join(rng.choices("aab😀", k=rng.randint(shortest, longest)))


def first_match(text, stops, after):
    ends = range(after + 1, len(text) + 1)
    found = [(end, end - len(s), s) for end in ends for s in stops if text[:end].endswith(s)]
    return min(found, default=None)


def open_end(text, stops):
    """Where the longest end of the text starts that a stop string goes on from."""
    beginnings = {stop[:length] for stop in stops for length in range(len(stop))}
    return next(start for start in range(len(text) + 1) if text[start:] in beginnings)


@pytest.mark.parametrize("keep", [False, True])
def test_all_is_released_at_once_but_what_may_begin_a_stop_string(keep):
    rng = random.Random(0)
    for _ in range(2000):
        stops = [word(rng, 1, 7) for _ in range(rng.randint(1, 5))]
        scanner, text, released = StopStrings(stops, keep_match=keep), "", ""
        first_armed = rng.randint(0, 4)
        for number in range(12):
            seen, piece = len(text), word(rng, 0, 4)
            text += piece
            new, match = scanner.push(piece, armed=number >= first_armed)
            released += new
            if number >= first_armed and (found := first_match(text, stops, seen)):
                end, start, stop = found
                assert (released, match) == (text[: end if keep else start], stop)
                break
            assert (released, match) == (text if keep else text[: open_end(text, stops)], None)
        else:
            assert released + scanner.flush() == text


def test_a_character_is_compared_with_few_of_many_long_stop_strings():
    looks = []

    class Counted(str):
        def __gt__(self, other):
            looks.append(self)
            return str.__gt__(self, other)

    scanner = StopStrings([Counted(f"{'a' * 500}{n}a") for n in range(4096)], keep_match=False)
    looks.clear()
    assert "".join(scanner.push("aaaa")[0] for _ in range(250)) == "a" * 500
    assert 1000 < len(looks) < 1000 * 2 * 13
    assert scanner.push("4095a!") == ("", f"{'a' * 500}4095a")
