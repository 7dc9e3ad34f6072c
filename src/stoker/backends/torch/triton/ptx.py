"""The three instructions of NVIDIA's GPUs that decoding needs, and Triton has no word for.

`interpreter.py` runs the same text. Without `PTX`, as on AMD's GPUs, Triton's own words do.
"""

import functools

import triton
import triton.language as tl

from stoker.backends.torch.triton.launching import INTERPRETED


@functools.cache
def is_spoken() -> bool:
    """Whether the kernels are to be given `PTX`."""
    return INTERPRETED or bool(triton.runtime.driver.active.get_current_target().backend == "cuda")


@triton.jit
def fma(a, b, c, PTX: tl.constexpr):
    """`a * b + c` in the type of all three. One instruction does two of 16 bits."""
    if PTX and a.dtype != tl.float32:
        KIND: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
        TEXT: tl.constexpr = "fma.rn." + KIND + " $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    else:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(a.dtype)
    return result


@triton.jit
def insert(bits, MASK: tl.constexpr, others, PTX: tl.constexpr):
    """`bits & MASK ^ others`. The compiler would take an instruction for each constant."""
    if PTX:
        result = _on_words("lop3.b32 $0, $1, $2, $3, 0x6a;", bits, MASK, others)
    else:
        result = bits & MASK ^ others
    return result


@triton.jit
def permute(low, high, selectors):
    """Four of the eight bytes of two words, by the four lowest nibbles of `selectors`.

    A nibble of 8 or more gives eight copies of the sign of its byte.
    """
    return _on_words("prmt.b32 $0, $1, $2, $3;", low, high, selectors)


@triton.jit
def _on_words(TEXT: tl.constexpr, a, b, c):
    none = tl.zeros_like(a)  # which makes a tensor of a constant
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, none + b, none + c], tl.uint32, True, 1)
