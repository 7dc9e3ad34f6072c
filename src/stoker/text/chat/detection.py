"""Detecting a model's formats of tool calls and of reasoning from its template."""

from __future__ import annotations

import logging

from stoker.records import Record
from stoker.text.chat.harmony_prompt import render_harmony
from stoker.text.chat.probe import TemplateProbe
from stoker.text.chat.table import CALL_FORMATS, REASONING_FORMATS
from stoker.text.parsers.cursor import MarkerTokens, is_marker
from stoker.text.parsers.headers import CHANNEL, CONSTRAIN, END, MESSAGE, START
from stoker.text.parsers.parser import CallFormat, ReasoningFormat
from stoker.text.tokenizer import Tokenizer

_TAUGHT = "hermes"  # to a model whose template has no format that is known
_HARMONY_TOKENS = (START, CHANNEL, MESSAGE, END, CONSTRAIN)

logger = logging.getLogger("stoker")


class DetectedFormats(Record):
    """A model's formats of tool calls and of reasoning."""

    calls: CallFormat
    reasoning: ReasoningFormat | None
    marks: MarkerTokens
    is_gpt_oss: bool  # its template is gpt-oss's own, or it has none


def detect(
    tokenizer: Tokenizer,
    plain: TemplateProbe,
    with_tools: TemplateProbe,
    tool_parser: str,
    reasoning_parser: str,
) -> DetectedFormats:
    """Detects the formats from a model's plain and tool templates, and logs what does not fit."""
    name = _calls_name(tokenizer, with_tools, tool_parser)
    varieties = CALL_FORMATS[name or _TAUGHT]
    calls = max(varieties, key=lambda x: (with_tools.score(x), with_tools.describes(x)))
    if calls.framing is None and reasoning_parser == "auto":
        reasoning = _reasoning(calls, plain, with_tools)
    else:
        reasoning = calls.framing or REASONING_FORMATS.get(reasoning_parser)
    literals = [*calls.syntax.literals, *(reasoning.literals if reasoning else ())]
    marks = MarkerTokens(tokenizer, literals)
    has_token = any(marks.mark(each) != each for each in calls.openers)
    markers = [calls.marker] if name and not has_token else []
    markers += (reasoning.opener, reasoning.closer) if reasoning else ()
    if missing := [x for x in markers if is_marker(x) and marks.mark(x) == x]:
        logger.warning(
            "The tokenizer has no token for %s, so replies are searched for that text.",
            ", ".join(missing),
        )
    is_gpt_oss = name == "openai" and (not plain.source or with_tools.agrees_with(render_harmony))
    return DetectedFormats(calls, reasoning, marks, is_gpt_oss)


def end_tokens(tokenizer: Tokenizer, source: str, tool_parser: str) -> set[str]:
    """The tokens that end a reply, whatever the configs say. A start needs them unrendered."""
    names = {k for k, (x, *_) in CALL_FORMATS.items() if x.signature and x.signature in source}
    if tokenizer.model_type == "gpt_oss":
        names.add("openai")
    chosen = names if tool_parser == "auto" else {tool_parser}
    return {token for name in chosen for token in CALL_FORMATS[name][0].end_tokens}


def _calls_name(tokenizer: Tokenizer, probe: TemplateProbe, tool_parser: str) -> str | None:
    found = _written_by(probe, tokenizer)
    if tool_parser != "auto":
        if probe.writes_calls and found and _score(probe, found) > _score(probe, tool_parser):
            logger.warning(
                "Calls are read as %s, but the chat template writes them as %s; "
                "leave out --tool-call-parser to follow the template.",
                *(tool_parser, found),
            )
        return tool_parser
    if not probe.source and tokenizer.model_type == "gpt_oss":
        found = "openai"
    known = set(tokenizer.added_tokens.values())
    if found == "openai" and (missing := [x for x in _HARMONY_TOKENS if x not in known]):
        logger.warning(
            "The tokenizer has no token for %s, so the harmony format of gpt-oss is not used; "
            "name the model's own tokenizer with --tokenizer.",
            ", ".join(missing),
        )
        return None
    if found is None and probe.reads_tools:
        logger.warning(
            "The chat template has calls in a format that is not known, so the model is shown its "
            "tools as text, and asked for Hermes calls; --tool-call-parser overrides that."
        )
    return found


def _written_by(probe: TemplateProbe, tokenizer: Tokenizer) -> str | None:
    """The format that a template writes calls in, or else the one that it describes."""

    def is_credible(calls: CallFormat) -> bool:
        """A template may have any words, and a distilled model the template of its teacher."""
        if probe.reads_tools and (probe.writes_calls or is_marker(calls.signature)):
            return True
        return not calls.marker or bool(MarkerTokens(tokenizer, [calls.marker]).of)

    def fits(calls: CallFormat) -> float:
        if not probe.writes_calls:
            return probe.describes(calls)
        return probe.score(calls) or probe.miswrites(calls) / 2

    rows = ((name, each) for name, varieties in CALL_FORMATS.items() for each in varieties)
    fitting = [(name, fits(each)) for name, each in rows if fits(each) and is_credible(each)]
    return max(fitting, key=lambda each: each[1])[0] if fitting else None


def _score(probe: TemplateProbe, name: str) -> int:
    return max(map(probe.score, CALL_FORMATS[name]))


def _reasoning(calls: CallFormat, *probes: TemplateProbe) -> ReasoningFormat | None:
    """Detects the format of reasoning.

    A template that drops past reasoning still holds a marker, to cut it out or to open it.
    """
    source = "".join(each.source for each in probes)
    formats = [each for each in REASONING_FORMATS.values() if each.signature in source]
    probe = next((each for each in probes if each.writes_reasoning), None)
    if probe is None:
        return next((x for x in formats if x.closer in source or x.opener in source), None)
    found = next((each for each in formats if probe.reads_back(each, calls)), None)
    if found is None:
        logger.warning(
            "The chat template has reasoning in a format that is not known, so it is left in the "
            "content; --reasoning-parser overrides that."
        )
    return found
