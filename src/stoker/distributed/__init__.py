"""A runner made of several runners, in processes or in Ray actors."""

import gc


def cleanup_dist_env_and_memory() -> None:
    """What scripts call after `del llm`. It frees a model that only a cycle still refers to."""
    gc.collect()
