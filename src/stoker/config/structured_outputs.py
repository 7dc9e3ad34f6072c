"""The keys of `--structured-outputs-config`."""

from __future__ import annotations

from stoker.config import kinds
from stoker.config.engine_kinds import REASONING_PARSER
from stoker.config.flags import NoEffect, Refused, Settings, option
from stoker.config.foreign_engine import NO_PLUGINS, ONE_GRAMMAR_BACKEND, OUR_GRAMMAR_BACKEND
from stoker.config.kinds import ANY, SWITCH


class StructuredOutputs(Settings):
    """They hold for every request, whatever the request itself says."""

    foreign = (
        NoEffect("backend", ANY, ONE_GRAMMAR_BACKEND, neutral=OUR_GRAMMAR_BACKEND),
        NoEffect("disable_fallback", SWITCH, ONE_GRAMMAR_BACKEND, neutral="true false"),
        Refused("reasoning_parser_plugin", ANY, NO_PLUGINS),
    )

    enable_in_reasoning: bool = option(SWITCH, False, "A structure holds from the first token.")
    reasoning_parser: str = option(REASONING_PARSER, "auto", "The same as --reasoning-parser.")
    disable_any_whitespace: bool = option(SWITCH, False, "JSON has no optional white space.")
    disable_additional_properties: bool = option(
        SWITCH, False, "An object has only the properties that its schema names."
    )
    whitespace_pattern: str | None = option(
        kinds.TEXT, None, "A regex for the white space in JSON, unless a request has its own."
    )
