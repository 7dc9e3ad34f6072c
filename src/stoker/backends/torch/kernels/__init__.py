"""Triton kernels. `interface` says what each computes, and is importable without Triton."""
