"""Seeded schemas and values over a few names and numbers, so that they often meet, and walks."""

import itertools

from tests.text.stand_in import allowed

NAMES = ["a", "b", "ab", "x1"]
NUMBERS = [0, 1, 2, -3, 10, 0.5, -1.25, 0.001, 2**53 + 1, 2**63 - 1, -(2**63), 10**30 + 1]
STRINGS = ["", "a", "b", "ab", "abc", "12", "0", 'q"\\\n', "null", "[1]"]
PATTERNS = [
    "^a",
    "b",
    r"^(?!0)\d{1,3}$",
    r"^[a-c]{1,2}$",
    r"^(?=.*a)(?=.*\d)\w{2,4}$",
    r"(?<!a)b",
    r'^["\\]+?$',
    r"\bab\b",
]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.randrange(5 if depth else 3)
    if kind < 3:
        return rng.choice([[None, True, False], NUMBERS, STRINGS][kind])
    values = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return values if kind == 3 else dict(zip(rng.sample(NAMES, len(values)), values, strict=True))


def random_schema(rng, depth=2, kind=None):
    """It refers to the root only from within an array or an object, where that has a meaning."""

    def inner():
        if rng.random() < 0.08:
            return rng.choice([True, False, {"$ref": "#"}])
        return random_schema(rng, depth - 1, None)

    def beside():
        return random_schema(rng, depth - 1, rng.choice([kind, kind, None]))

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(NAMES, rng.randint(1, 3))

    def size():
        return rng.randrange(4)

    kind = kind or rng.choice(TYPES[: 7 if depth > 0 else 5] + TYPES[5:] * (depth > 0))
    bounds = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    numeric = dict.fromkeys(bounds, lambda: rng.choice(NUMBERS))
    makers = {
        "integer": numeric | {"multipleOf": lambda: rng.choice([2, 3, 10])},
        "number": numeric,
        "string": {
            "minLength": size,
            "maxLength": size,
            "pattern": lambda: rng.choice(PATTERNS),
            "format": lambda: "path",
        },
        "array": {
            "items": inner,
            "prefixItems": lambda: some(inner),
            "minItems": size,
            "maxItems": size,
            "uniqueItems": lambda: True,
            "unevaluatedItems": inner,
        },
        "object": {
            "properties": lambda: {name: inner() for name in names()},
            "required": names,
            "additionalProperties": lambda: rng.choice([False, inner()]),
            "patternProperties": lambda: {rng.choice(PATTERNS): inner() for _ in range(2)},
            "propertyNames": lambda: random_schema(rng, 0, "string"),
            "minProperties": lambda: rng.randrange(2),
            "maxProperties": size,
            "dependentRequired": lambda: {rng.choice(NAMES): names()},
            "unevaluatedProperties": lambda: False,
        },
    }.get(kind, {})
    chosen = [
        key for key in makers if rng.random() < (0.8 if key in ("items", "properties") else 0.25)
    ]
    schema = {key: makers[key]() for key in chosen}
    if rng.random() < 0.85:
        schema["type"] = rng.choice([kind, kind, kind, list({kind: 0, rng.choice(TYPES): 0})])
    if kind != "object" and rng.random() < 0.15:
        schema = {"enum": [random_value(rng, 1) for _ in range(4)]}
    if depth > 0 and rng.random() < 0.4:
        key = rng.choice(["anyOf", "oneOf", "allOf", "not", "if"])
        if key.endswith("Of"):
            schema[key] = some(beside)
        else:
            schema |= {
                each: beside() for each in ([key] if key == "not" else [key, "then", "else"])
            }
    return schema


def orders(value):
    """The value, with the keys of its objects in every order."""
    if isinstance(value, list):
        return [list(each) for each in itertools.product(*map(orders, value))]
    if not isinstance(value, dict):
        return [value]
    return [
        dict(zip(keys, each, strict=True))
        for keys in itertools.permutations(value)
        for each in orders([value[key] for key in keys])
    ]


def walk(follower, rng, end, markers):
    """Random tokens, which more and more often close something. None if that does not end."""
    ids, everything = [], [*range(255), *markers, end]
    likely = [*b'"\\{}[],:-.e01259abcx \n', *markers]
    for step in range(300):
        if allowed(follower, end) and rng.random() < 0.5:
            return ids
        if step % 12 == 11:  # only a line of its own ends a bare value
            closer = list(b"\n</parameter>")
            if follower.look_ahead(closer)[len(closer) - 1 :]:
                ids += closer
                follower.advance(closer)
                continue
        pool = [*b'"}]/', *markers] if rng.random() < step / 100 else likely
        pool = everything if rng.random() < 0.05 else pool
        options = [each for each in pool if allowed(follower, each) and each != end]
        options = options or [each for each in everything if allowed(follower, each)]
        if (token := rng.choice(options)) == end:
            return ids
        ids.append(token)
        follower.advance([token])
    return None
