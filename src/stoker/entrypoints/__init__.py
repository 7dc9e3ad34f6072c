"""The module paths by which vLLM is launched and imported."""
