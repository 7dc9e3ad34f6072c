"""The one way from a running model to its insides. No test names a private field of an LLM."""


def inside(llm):
    """The `Model` under an LLM or AsyncLLM."""
    return llm._model


def plan_of(llm):
    """What the start decided: limits, cache, parameters."""
    return inside(llm).plan


def stats_of(llm):
    """The scheduler's latest counts."""
    return inside(llm).stats
