"""The modules that scripts import from vLLM, where stoker has no file of that name.

Each holds a few names that are defined elsewhere. As files, they would put imports of the top
layers into the lowest. `stoker/__init__.py` asks here once no file has been found.
"""

from __future__ import annotations

from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_HELPERS = "stoker.entrypoints.helpers"
_CLEANUP = "stoker.distributed:cleanup_dist_env_and_memory"

# For each module, its names. Each is in a module, under the same name or that after the colon.
PATHS: dict[str, dict[str, str]] = {
    "stoker.benchmarks": {},
    "stoker.benchmarks.lib": {},
    "stoker.benchmarks.lib.endpoint_request_func": dict.fromkeys(
        ("DECISIONS_QUESTIONS", "SYSTEMONE_QUESTIONS"), "stoker.cli.bench.client"
    ),
    "stoker.benchmarks.serve": dict.fromkeys(
        ("add_cli_args", "main"), "stoker.entrypoints.bench_serve"
    ),
    "stoker.distributed.parallel_state": {
        "cleanup_dist_env_and_memory": _CLEANUP,
        "destroy_distributed_environment": _CLEANUP,
        "destroy_model_parallel": _CLEANUP,
    },
    "stoker.engine.arg_utils": {"AsyncEngineArgs": "stoker", "EngineArgs": "stoker"},
    "stoker.engine.async_llm_engine": {"AsyncLLMEngine": "stoker"},
    "stoker.engine.llm_engine": {"LLMEngine": "stoker"},
    "stoker.entrypoints.llm": {"LLM": "stoker"},
    "stoker.exceptions": {"VLLMValidationError": "stoker:RequestError"},
    "stoker.inputs": {
        **dict.fromkeys(("PromptType", "TextPrompt", "TokensPrompt"), "stoker"),
        "EmbedsPrompt": "stoker.llm.prompts",
    },
    "stoker.logprobs": {"Logprob": "stoker"},
    "stoker.renderers": {},
    "stoker.renderers.chat_utils": {"ChatTemplateConfig": "stoker.llm.llm"},
    "stoker.utils": {"FlexibleArgumentParser": _HELPERS, "random_uuid": _HELPERS},
    "stoker.utils.argparse_utils": {"FlexibleArgumentParser": _HELPERS},
    "stoker.utils.print_utils": {"print_embeddings": _HELPERS},
    "stoker.v1": {},
    "stoker.v1.engine": {},
    "stoker.v1.engine.async_llm": {"AsyncLLM": "stoker"},
    "stoker.v1.engine.exceptions": {"EngineDeadError": "stoker:EngineError"},
    "stoker.v1.metrics": {},
    "stoker.v1.metrics.reader": dict.fromkeys(
        ("Counter", "Gauge", "Histogram", "Metric", "Vector"), "stoker.llm.metrics"
    ),
}


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        for name, origin in PATHS[module.__name__].items():
            source, _, other_name = origin.partition(":")
            setattr(module, name, getattr(import_module(source), other_name or name))


def find_spec(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _Loader(), is_package=True) if name in PATHS else None
