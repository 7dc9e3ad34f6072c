"""The names that `--tool-call-parser` and `--reasoning-parser` take, with vLLM's and SGLang's.

The first name of a group is that of its row in `text/chat/table.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stoker.config.types import FlagType, Unsupported, choice

_CALLS = (
    "auto",
    "hermes qwen qwen25 qwen3_json granite4 ernie45 trinity ripple",
    "qwen3_xml qwen3_coder qwen4 granite_toolcall granite_toolcall_parser nanbeige step3p5 step5",
    "llama3_json llama3 llama4_json",
    "pythonic llama4_pythonic",
    *("mistral", "gemma4", "functiongemma", "openai gpt-oss", "lfm2", "olmo3"),
    *("deepseek_v3 deepseekv3", "deepseek_v31 deepseekv31", "deepseek_v32 deepseekv32"),
    *("deepseek_v4 deepseekv4", "deepseek_v41 deepseekv41", "kimi_k2"),
    "glm45 glm glm47 ling3 poolside_v1 spark25 flint",
    *("minimax_m2 minimax-m2", "minimax_m3 minimax-m3", "muse_glimmer muse musespark"),
    *("phi4_mini_json", "granite", "granite-20b-fc", "cohere_command4 cohere_command3"),
    *("nemotron_json", "functionary", "xlam", "mimo", "seed_oss", "zaya zaya_xml zyphra_xml"),
    *("hunyuan_a13b jamba", "hy_v3 hunyuan", "internlm interns1", "apertus apertus2509"),
    *("gigachat3", "gigachat35 gigachat4", "dots", "ergo", "ernie55", "iquest_q1", "k2_horizon"),
    *("longcat", "minicpm5", "plamo3", "step3", "xing4_0"),
)
_REASONING = (
    *("auto", "none"),
    "qwen3 qwen4 nemotron_v3 nemotron_3 nano_v3 super_v3 granite_thinking_parser deepseek_v3 "
    "deepseek-v3 deepseek_v4 deepseek-v4 deepseek_v41 deepseek-v41 glm45 glm47 kimi_k2 minimax "
    "minimax_m2 olmo3 dots flint gigachat4 holo2 interns1 iquest_q1 ling3 mimo minicpmv nanbeige "
    "poolside_v1 ripple step3p5 step5 xing4_0 zaya",
    "deepseek_r1 deepseek-r1 qwen3-thinking gigachat35 step3",
    *("mistral", "gemma4", "openai_gptoss gpt-oss", "muse_glimmer muse musespark"),
    *("minimax_m2_append_think minimax-append-think", "minimax_m3 minimax-m3"),
    *("cohere_command4 cohere_command3", "granite", "kimi", "seed_oss", "ernie45", "ernie55"),
    *("hunyuan_a13b", "hy_v3 hunyuan", "apertus apertus2509", "plamo3", "ergo"),
)
_REFUSED = {
    "hf response_template beam": "stoker finds a format from the chat template, and reads no "
    "response_template",
    "kimi_k3": "its tags are made of the same tokens as its turns, which no request may write",
    "inkling inkling2": "its replies are typed blocks, which stoker does not read",
    "hy_v4": "its markers have a suffix that differs from one checkpoint to the next",
}


def _names(groups: tuple[str, ...], refused: Mapping[str, str]) -> FlagType:
    rows = [group.split() for group in groups]
    known = choice(*(row[0] for row in rows), **{x: row[0] for row in rows for x in row[1:]})

    def convert(value: Any) -> Any:
        for names, why in refused.items():
            if str(value).lower() in names.split():
                raise Unsupported(f"{why}; leave the flag out")
        return known.convert(value)

    return replace(known, convert=convert)


TOOL_CALL_PARSER = _names(_CALLS, _REFUSED)
REASONING_PARSER = _names(
    _REASONING, _REFUSED | {"k2_horizon": "its markers change with each request's effort"}
)
