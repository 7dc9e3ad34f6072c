"""The one way from a running model to its insides. No test names a private field of an LLM."""


def inside(llm):
    """What an LLM or AsyncLLM runs on: its tokenizer, adapters and dispatcher."""
    return llm._core


def plan_of(llm):
    """What the start decided: limits, cache, parameters."""
    return inside(llm).planned


def stats_of(llm):
    """The scheduler's latest counts."""
    return inside(llm).stats
