"""A whole start, in order: check the model, plan its kernels and memory, and load it."""
