"""Every format of tool calls and reasoning. The first two bytes choose the form and the pieces."""

import json
from dataclasses import replace
from itertools import product

from stoker.text.chat.table import CALL_FORMATS, REASONING_FORMATS
from stoker.text.parsers.parser import Phase, ReplyParser
from tests.text.families import FAMILIES, TOOLS
from tests.text.stand_in import model_of, parse

TRACER = "é"  # is in no markup, so each one must come out again
ODD = {"set": {"properties": {"a:b>c": {"type": ["string", "array", "null"]}}}}


def _forms():
    for name, with_tokens in product(FAMILIES, (True, False)):
        form = model_of(name, with_tokens).form(TOOLS | ODD)
        forms = [form, replace(form, structured=True), replace(form, phase=Phase.ANSWER)]
        if name == "hermes":
            implied = REASONING_FORMATS["deepseek_r1"]
            forms.append(replace(form, reasoning=implied, phase=Phase.THINKING))
        for usual, *others in CALL_FORMATS.values():
            forms += (replace(form, calls=each) for each in others if form.calls is usual)
        if form.reasoning is not None:
            forms.append(replace(form, tools=replace(form.tools, schemas={})))
        yield from ((name, each) for each in forms)


FORMS = [*_forms()]
SEEDS = [
    bytes([number, 3]) + FAMILIES[name].reply.replace("o", TRACER, 3).encode()
    for number, (name, _) in enumerate(FORMS)
]
WORDS = [
    each.encode()
    for each in dict.fromkeys(
        [
            *(token for family in FAMILIES.values() for token in family.tokens),
            *("<function=", "</function>", "<parameter=", "\n</parameter>", "call:", "to="),
            *('"name"', '"arguments"', "functions.", "analysis", "final", "thought\n", "null"),
            *("True", "None", "'", "\\x", "\\U", "[CALL_ID]", '"id"'),
            *("get", "set", "a:b>c", TRACER, "\n", " ", "\\", *'"{}[],:;()='),
        ]
    )
]
ROUNDS = 600


def run(data):
    choice, size = data[:2].ljust(2, b"\0")
    name, form = FORMS[choice % len(FORMS)]
    text = form.marks.mark(data[2:].decode(errors="ignore"))
    pieces = [text[at : at + size + 1] for at in range(0, len(text), size + 1)]
    for is_cut in (True, False):
        whole = parse(form, [text], is_cut)
        assert parse(form, pieces, is_cut) == whole
    assert parse(form, text) == whole
    assert all(tool in form.tools.schemas for tool, _ in whole[2])
    shown = json.dumps(whole, ensure_ascii=False).encode().decode()  # no mark is left
    # Harmony's headers are not shown, nor is a bare key with no value, which the grammars forbid.
    # Nor is Mistral's id, and a whole value in Python's spelling comes out with escapes.
    drops_text = name == "harmony" or (name in ("gemma", "lfm2") and whole[2])
    drops_text = (
        drops_text or "[CALL_ID]" in form.marks.spell(text) or '"id"' in text or "u00e9" in shown
    )
    if not drops_text and not _ends_in_a_call(form, text):
        assert shown.count(TRACER) == text.count(TRACER)


def _ends_in_a_call(form, text):
    reader = ReplyParser(form)
    reader.push(text)
    return reader.in_call or (reader.phase is Phase.CALLS and reader.cursor.record is not None)
