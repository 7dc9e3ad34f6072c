"""What a user can set. One table serves the command line, `LLM`'s keywords and the docs."""

from stoker.config.nested import PoolerConfig, StructuredOutputsConfig

__all__ = ["PoolerConfig", "StructuredOutputsConfig"]  # at vLLM's import path
