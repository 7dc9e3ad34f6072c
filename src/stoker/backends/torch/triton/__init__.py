"""Triton kernels. Each computes what the function of its name in `ops.py` does."""

# Every kernel, and the module that has it. This imports neither torch nor Triton.
MODULES = {
    "norm": "norm",
    "activate": "activate",
    "linear": "matmul",
    "routed_linear": "matmul",
    "route": "routing",
    "group": "routing",
    "combine": "routing",
    "rope_table": "rotary",
    "rotate_and_cache": "rotary",
    "attend": "attention",
    "sample": "sampling",
}
