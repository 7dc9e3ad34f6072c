"""An LLM inference engine and server."""

import sys
from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would delay the command's handling of Ctrl-C
if TYPE_CHECKING:
    from stoker.config.engine import EngineArgs
    from stoker.config.engine import EngineArgs as AsyncEngineArgs
    from stoker.errors import EngineError, RequestError, StartError, StokerError
    from stoker.llm.async_llm import AsyncLLM
    from stoker.llm.async_llm import AsyncLLM as AsyncLLMEngine
    from stoker.llm.llm import LLM
    from stoker.llm.llm_engine import LLMEngine
    from stoker.llm.prompts import Prompt as PromptType
    from stoker.llm.prompts import TextPrompt, TokensPrompt
    from stoker.lora.request import LoRARequest
    from stoker.outputs import (
        ClassificationOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingOutput,
        EmbeddingRequestOutput,
        Logprob,
        PoolingOutput,
        PoolingRequestOutput,
        RequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from stoker.pooling_params import PoolingParams
    from stoker.sampling_params import RequestOutputKind, SamplingParams
    from stoker.version import __version__ as __version__

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StartError",
    "StokerError",
    "TextPrompt",
    "TokensPrompt",
]

# Each name is imported on first use, so that the command line pays only for what it runs.
_MODULES = {
    "errors": ("EngineError", "RequestError", "StartError", "StokerError"),
    "llm.async_llm": ("AsyncLLM",),
    "llm.llm": ("LLM",),
    "llm.llm_engine": ("LLMEngine",),
    "llm.prompts": ("Prompt", "TextPrompt", "TokensPrompt"),
    "lora.request": ("LoRARequest",),
    "outputs": (
        *("CompletionOutput", "Logprob", "RequestOutput", "PoolingRequestOutput"),
        *("ClassificationRequestOutput", "EmbeddingRequestOutput", "ScoringRequestOutput"),
        *("ClassificationOutput", "EmbeddingOutput", "PoolingOutput", "ScoringOutput"),
    ),
    "pooling_params": ("PoolingParams",),
    "sampling_params": ("RequestOutputKind", "SamplingParams"),
    "config.engine": ("EngineArgs",),
    "version": ("__version__",),
}
_ALIASES = {"AsyncEngineArgs": "EngineArgs", "AsyncLLMEngine": "AsyncLLM", "PromptType": "Prompt"}

if not TYPE_CHECKING:  # a type checker would take every misspelt name as defined

    def __getattr__(name: str) -> object:
        original = _ALIASES.get(name, name)
        for module, names in _MODULES.items():
            if original in names:
                return getattr(import_module(f"stoker.{module}"), original)
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")

    class _VllmPaths:
        """Finds the modules of `entrypoints/paths.py`. It is asked last, so no start pays."""

        @staticmethod
        def find_spec(name: str, *_: object) -> object:
            if name.startswith("stoker."):
                return import_module("stoker.entrypoints.paths").find_spec(name)
            return None

    sys.meta_path.append(_VllmPaths)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
