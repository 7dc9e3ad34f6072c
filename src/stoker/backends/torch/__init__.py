"""The PyTorch backend: one runner over Triton kernels, or over the same ops in plain torch."""
