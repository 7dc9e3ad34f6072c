"""What the engine and a backend agree on: the cache, the batch of a step, and the runner."""
