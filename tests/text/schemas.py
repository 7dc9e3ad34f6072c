"""Asking what the grammar of a schema allows, as a response format or as a tool."""

import json
import re

import jsonschema

from stoker.sampling_params import StructuredOutputsParams
from tests.server.parrot import EOS
from tests.text.random_schemas import walk
from tests.text.stand_in import allowed, model_of, parse

INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
TEXT = {"type": "string"}
NOTATIONS = ["hermes", "qwen_xml", "gemma", "lfm2"]


def compiled(schema=None, **structure):
    structure = structure or {"json": json.dumps(schema)}
    return model_of("hermes").compiler.compile(StructuredOutputsParams(**structure))


def takes(start, text):
    follower, ids = start.follow(()), list(text.encode())
    if not follower.accepts(ids):
        return False
    follower.advance(ids)
    return bool(allowed(follower, EOS))


def takes_value(start, value):
    return takes(start, json.dumps(value, ensure_ascii=False))


def outputs(start, rng, number):
    walks = (walk(start.follow(()), rng, EOS, []) for _ in range(number))
    return [bytes(ids).decode() for ids in walks if ids is not None]


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool_form(model, schema, strict=False):
    strict = frozenset(["f"] if strict else [])
    return model.form({"f": schema}, required=True, parallel=False, strict=strict)


def may_call(name, schema, arguments, strict=False):
    """Whether the grammar allows the call. If it does, the call is read as it was meant."""
    model = model_of(name)
    form = tool_form(model, schema, strict)
    ids = model.ids(model.family.thinking + model.formats.calls.syntax.write([("f", arguments)]))
    if not model.allows(model.follow(form), [*ids, EOS]):
        return False
    assert json.loads(parse(form, [model.marked(ids)])[2][0][1]) == arguments
    return True


def is_valid(schema, value):
    """`jsonschema` has Python's classes of characters and its `$`, which differ only on these."""
    is_disputed = re.search(r'\\u|\\n"', json.dumps(value)) and "pattern" in json.dumps(schema)
    return None if is_disputed else jsonschema.Draft202012Validator(schema).is_valid(value)


def pattern(source):
    return {"type": "string", "pattern": source}
