"""Chat templates for models whose publishers give Python in place of one.

A file of `templates/` has the prompt's structure. The instructions that the model was trained on
are read from the publisher's file as string constants, and none of its code runs.
"""
# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.checkpoint.reading import read_template, read_text
from stoker.errors import StartError

# By `model_type`, the file that says how it is prompted. Qwen4's is a whole template.
PROMPT_FILES = {
    "deepseek_v32": "encoding/encoding_dsv32.py",
    "deepseek_v4": "encoding/encoding_dsv4.py",
    **dict.fromkeys(["qwen4", "qwen4_moe", "qwen4_exp"], "tokenizer-compat/chat_template.jinja"),
}
MAX_ENCODER_BYTES = 256 << 10  # the published ones have up to 40 kB

_TOOLS_NAMES = ("TOOLS_SYSTEM_TEMPLATE", "TOOLS_TEMPLATE")  # V3.2's, and V4's
_FIELDS = {
    "{dsml_token}": "｜DSML｜",
    "{thinking_start_token}": "<think>",
    "{thinking_end_token}": "</think>",
}
_SCHEMAS = "{tool_schemas}"

logger = logging.getLogger("stoker")


def own_template(name: str, **settings: object) -> str:
    """One of `templates/`, with these variables set before it. JSON's literals are Jinja's too."""
    given = (f"{{% set {k} = {json.dumps(x, ensure_ascii=False)} %}}" for k, x in settings.items())
    return "".join(given) + read_template(Path(__file__).parent / "templates" / f"{name}.jinja")


def stand_in(folder: Path, model_type: str) -> str:
    """The template of a model in `PROMPT_FILES` that has none in the usual places."""
    path = folder / PROMPT_FILES[model_type]
    is_encoder = path.suffix == ".py"
    if not os.path.lexists(path):
        problem = f"The model has no chat template and no {PROMPT_FILES[model_type]}."
    elif not is_encoder:
        return read_template(path)
    else:
        try:
            return own_template(model_type, **_instructions(path))
        except StartError as error:
            problem = str(error)
    logger.warning(
        "%s Its instructions are in stoker's words, and not those that it was trained on: add the "
        "publisher's file, or give --chat-template.",
        problem,
    )
    return own_template(model_type if is_encoder else "qwen4")


def _instructions(path: Path) -> dict[str, object]:
    """What DeepSeek's encoder says of tools, and of each effort of reasoning."""
    found = _constants(path)
    tools = next((found[name] for name in _TOOLS_NAMES if name in found), None)
    # V4's first release has words only for the highest effort.
    efforts = found.get("REASONING_EFFORT_PROMPTS", {"max": found.get("REASONING_EFFORT_MAX", "")})
    usual = found.get("DEFAULT_REASONING_EFFORT", "low")
    texts = [tools, usual, *efforts, *efforts.values()] if isinstance(efforts, Mapping) else [None]
    if not all(isinstance(each, str) for each in texts) or str(tools).count(_SCHEMAS) != 1:
        raise StartError(f"{path} does not hold its instructions as the published encoders do.")
    tools = str(tools)
    for field, token in _FIELDS.items():
        tools = tools.replace(field, token)
    return {"around_tools": tools.split(_SCHEMAS), "efforts": efforts, "usual_effort": usual}


def _constants(path: Path) -> dict[str, Any]:
    """The literals that a Python file assigns to names at its top level."""
    import ast

    source = read_text(path, MAX_ENCODER_BYTES)
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise StartError(f"{path} is not valid Python.") from None
    found = {}
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(name)], value=value)
                | ast.AnnAssign(target=ast.Name(name), value=ast.expr() as value)
            ):
                with suppress(ValueError, TypeError, OverflowError, RecursionError):
                    found[name] = ast.literal_eval(value)
    return found
