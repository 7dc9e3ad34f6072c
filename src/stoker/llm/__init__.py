"""Requests to a running model: `Model`, and `LLM` and `AsyncLLM` over it."""
